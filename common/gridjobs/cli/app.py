"""Puts the commands together, and turns whatever ends one into an exit code."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import os
import sys
import typing
from collections.abc import Callable, Coroutine, Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer

from gridjobs.cli import capacity, doctor, existing, many, profiles, starting, usage
from gridjobs.cli.exits import INTERRUPTED, OUR_ERROR, until_signalled
from gridjobs.cli.terminal import Terminal
from gridjobs.model.errors import GridError

Command = Callable[..., Coroutine[Any, Any, int]]
_COMMANDS: dict[str, Command] = {
    "run": starting.run,
    "submit": starting.submit,
    "status": existing.status,
    "wait": existing.wait,
    "logs": existing.logs,
    "cancel": many.cancel,
    "list": many.listing,
    "capacity": capacity.capacity,
    "usage": usage.usage,
    "render": starting.render,
    "place": starting.place,
    "doctor": doctor.doctor,
}
_CLUSTER_COMMANDS: dict[str, Command] = {
    "add": profiles.add,
    "list": profiles.listing,
    "show": profiles.show,
    "remove": profiles.remove,
}


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    hints = typing.get_type_hints(function, include_extras=True)
    return {
        name: parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in inspect.signature(function).parameters.items()
    }


def _for_typer(command: Command, terminal: Terminal, after_dashes: Sequence[str]) -> Callable[..., int]:
    """Spread out the parameters that are groups of flags, so that commands can share them."""
    own = _parameters(command)
    del own["terminal"]
    groups = {name: own.pop(name).annotation for name in list(own) if dataclasses.is_dataclass(own[name].annotation)}
    members = {name: _parameters(group) for name, group in groups.items()}
    flat = own | {name: parameter for group in members.values() for name, parameter in group.items()}
    flat.pop("after_dashes", None)

    def call(**values: Any) -> int:
        values["after_dashes"] = after_dashes
        arguments = {name: groups[name](**{field: values[field] for field in members[name]}) for name in groups}
        return asyncio.run(until_signalled(command(terminal, **arguments, **{name: values[name] for name in own})))

    call.__signature__ = inspect.Signature(list(flat.values()))  # type: ignore[attr-defined]
    call.__annotations__ = {name: parameter.annotation for name, parameter in flat.items()}
    call.__doc__ = command.__doc__
    return call


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gridjobs {version('gridjobs')}")
        raise typer.Exit


def _top(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run jobs on this machine or on a cluster.

    Try: gridjobs run -- echo hello
    """


def _dispatch(arguments: list[str], terminal: Terminal) -> int:
    # The parser would drop the dashes, and only they tell a command from a script.
    after_dashes: list[str] = []
    if "--" in arguments and arguments[0] in ("run", "submit", "render", "place"):
        cut = arguments.index("--")
        arguments, after_dashes = arguments[:cut], arguments[cut + 1 :]
    app = typer.Typer(context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_top)
    for name, command in _COMMANDS.items():
        app.command(name)(_for_typer(command, terminal, after_dashes))
    cluster = typer.Typer(help="Keep profiles: clusters by name, with their settings.")
    for name, command in _CLUSTER_COMMANDS.items():
        cluster.command(name)(_for_typer(command, terminal, ()))
    app.add_typer(cluster, name="cluster")
    return int(typer.main.get_command(app).main(arguments or ["--help"], "gridjobs", standalone_mode=False) or 0)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code."""
    with Terminal() as terminal:
        try:
            return _dispatch(list(sys.argv[1:] if arguments is None else arguments), terminal)
        except (KeyboardInterrupt, typer.Abort):
            return INTERRUPTED
        except Exception as error:
            if os.environ.get("GRIDJOBS_DEBUG"):
                raise
            terminal.error(" ".join([_in_words(error), *getattr(error, "__notes__", ())]))
            return OUR_ERROR


def _in_words(error: Exception) -> str:
    if isinstance(error, GridError):
        return str(error)
    # The parser's errors, whose class depends on typer's release.
    if hasattr(error, "format_message"):
        return f"{error.format_message()} (see --help)"
    return f"Unexpected {type(error).__name__}: {error} (set GRIDJOBS_DEBUG=1 for the traceback)"
