"""From flags to a spec."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer

from gridjobs.cli import function
from gridjobs.cli.clusters import read_secret
from gridjobs.cli.files import read_text
from gridjobs.cli.flags import Words, flag
from gridjobs.cli.pairs import nested, pairs
from gridjobs.model import MAX_SCRIPT_BYTES, JobSpec, parse_indices
from gridjobs.model.errors import InvalidSpec
from gridjobs.sheets.reading import read_sheet

_AS_THEY_ARE = (
    *("setup", "name", "workdir", "image", "cpus", "memory", "gpus", "gpu_type", "disk", "tasks", "nodes"),
    *("time_limit", "partition", "account", "spot", "max_parallel", "code"),
)
_flag = partial(flag, panel="Job")
_resource = partial(flag, panel="Resources")
_python = partial(flag, panel="Python function")


@dataclass(frozen=True)
class JobFlags:
    words: Annotated[
        Words,
        typer.Argument(metavar="[SCRIPT [ARG]...] [-- COMMAND...]", help="A script on this machine, or a command."),
    ] = None
    after_dashes: Sequence[str] = ()
    command: Annotated[str | None, _flag("--command -c", "LINE", "A shell line to run.")] = None
    script_path: Annotated[str | None, _flag("--script-path", "PATH", "A script that is on the cluster.")] = None
    function: Annotated[str | None, _python("--function", "FILE:NAME", "A function to call with the ARGs.")] = None
    kwargs: Annotated[Words, _python("--kwarg", "NAME=VALUE", "One of its keyword arguments.")] = None
    items: Annotated[str | None, _python("--items", "LIST", "Call it for each item, as one array job.")] = None
    python: Annotated[str | None, _python("--python", "PATH", "The interpreter on the node.")] = None
    setup: Annotated[Words, _flag("--setup", "LINE", "A shell line that runs first.")] = None
    name: Annotated[str | None, _flag("--name", "NAME", "By default the script's or the program's.")] = None
    labels: Annotated[Words, _flag("--label", "NAME=VALUE", "A label.")] = None
    workdir: Annotated[str | None, _flag("--workdir", "PATH", "Where the job runs.")] = None
    image: Annotated[str | None, _flag("--image", "IMAGE", "A container image.")] = None
    env: Annotated[Words, _flag("--env -e", "NAME[=VALUE]", "A variable; by default with its value here.")] = None
    secrets: Annotated[Words, _flag("--secret", "NAME[=@FILE]", "A secret variable, from here or a file.")] = None
    array: Annotated[str | None, _flag("--array", "INDICES", "Such as 0-9 or 1-99:2,200.")] = None
    sheet: Annotated[str | None, _flag("--sheet", "FILE", "CSV, TSV, xlsx or ods: an element for each row.")] = None
    max_parallel: Annotated[int | None, _flag("--max-parallel", "N", "Elements that run at a time.")] = None
    inputs: Annotated[Words, _flag("--input", "[NAME=]PATH", "A file to copy to the job first.")] = None
    outputs: Annotated[Words, _flag("--output", "[NAME=]PATH", "A file or pattern to copy back to PATH.")] = None
    code: Annotated[Words, _flag("--code", "PATH", "A folder or file to send, less what git ignores.")] = None
    requirements: Annotated[Words, _flag("--requirements", "FILE|PACKAGE", "Such as uv.lock, or numpy.")] = None
    options: Annotated[Words, _flag("--option", "BACKEND.KEY=VALUE", "A native option: slurm.qos=high.")] = None
    cpus: Annotated[int | None, _resource("--cpus", "N", "CPUs for each task.")] = None
    memory: Annotated[str | None, _resource("--memory", "SIZE", "Memory for each task, such as 8G.")] = None
    gpus: Annotated[int | None, _resource("--gpus", "N", "GPUs for each task.")] = None
    gpu_type: Annotated[str | None, _resource("--gpu-type", "CARD", "Such as a100.")] = None
    disk: Annotated[str | None, _resource("--disk", "SIZE", "Scratch space for each task.")] = None
    tasks: Annotated[int | None, _resource("--tasks", "N", "Cooperating ranks in all.")] = None
    nodes: Annotated[int | None, _resource("--nodes", "N", "Machines that they span.")] = None
    time_limit: Annotated[str | None, _resource("--time-limit", "DURATION", "Such as 90m or 1-12:00:00.")] = None
    partition: Annotated[str | None, _resource("--partition", "NAME", "The partition or pool.")] = None
    account: Annotated[str | None, _resource("--account", "NAME", "Who pays.")] = None
    spot: Annotated[bool | None, _resource("--spot/--no-spot", None, "Use preemptible capacity.")] = None

    def spec(self) -> JobSpec:
        options = nested("--option", self.options)
        if not all(isinstance(value, dict) for value in options.values()):
            raise InvalidSpec("--option starts with the backend's name, as in --option slurm.qos=high")
        fields = dict(
            **{name: getattr(self, name) for name in _AS_THEY_ARE},
            labels=pairs("--label", self.labels),
            env=pairs("--env", [word if "=" in word else f"{word}={_inherited(word)}" for word in self.env or ()]),
            secrets=dict(map(_secret, self.secrets or ())),
            array=self._array(),
            inputs=_files("inputs", self.inputs),
            outputs=_files("outputs", self.outputs),
            requirements=self._requirements(),
            options=options,
        )
        if self.function is not None:
            fields |= {"command": self.command, "script_path": self.script_path}
            words = [*(self.words or ()), *self.after_dashes]
            return function.spec_of(self.function, words, self.kwargs, self.items, self.python, fields)
        if self.kwargs or self.items is not None or self.python is not None:
            raise InvalidSpec("--kwarg, --items and --python go with --function")
        return JobSpec(**self._program(), **fields)

    @property
    def default_name(self) -> str | None:
        program = self.script_path or self.command or next(iter(self.words or self.after_dashes), "")
        name = os.path.basename(next(iter(program.split()), ""))
        return name if re.fullmatch(r"\w[\w.+-]{0,60}", name) else None

    def _program(self) -> dict[str, Any]:
        words, rest = self.words or [], list(self.after_dashes)
        if self.command is not None and self.command.isdecimal():
            raise InvalidSpec(f"-c takes a shell line; for CPUs, write --cpus {self.command}")
        if self.command is not None or self.script_path is not None:
            return {"command": self.command, "script_path": self.script_path, "args": [*words, *rest]}
        if words:
            return {"script": _script(words[0]), "args": [*words[1:], *rest]}
        if len(rest) == 1 and re.search(r"\s", rest[0]) and not os.path.exists(rest[0]):
            return {"command": rest[0]}
        if not rest and not self.options:
            raise InvalidSpec("Nothing to run; give a script, or a command after two dashes: -- python train.py")
        return {"command": rest or None}

    def _requirements(self) -> str | Words:
        words = self.requirements or []
        files = [word for word in words if re.search(r"\.(txt|in|toml|lock|ya?ml)$", word) or _is_text_file(word)]
        if files and words[1:]:
            raise InvalidSpec(f"--requirements takes one file or any number of packages, and {files[0]} is a file")
        return files[0] if files else words

    def _array(self) -> object:
        if self.array is not None and self.array.strip().isdecimal():
            count = int(self.array)
            raise InvalidSpec(
                f"--array {count} is ambiguous; write 0-{max(count - 1, 0)} for that many elements, "
                f"or {count}-{count} for that one"
            )
        if self.sheet is None:
            return self.array
        rows = read_sheet(self.sheet)
        try:
            indices = range(len(rows)) if self.array is None else parse_indices(self.array)
            return {index: rows[index] for index in indices}
        except ValueError as error:
            raise InvalidSpec(f"--array: {error}") from None
        except IndexError:
            raise InvalidSpec(f"--array goes past the sheet's {len(rows)} rows, which count from 0") from None


def _is_text_file(word: str) -> bool:
    return os.path.isfile(word) and not word.endswith((".whl", ".tar.gz", ".zip"))


def _script(path: str) -> str:
    if path != "-" and not os.path.exists(os.path.expanduser(path)):
        raise InvalidSpec(
            f"There is no script {path}. A command goes after two dashes (-- python train.py), "
            "and a script on the cluster after --script-path"
        )
    try:
        text = read_text(path, "script", MAX_SCRIPT_BYTES)
    except InvalidSpec as error:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            raise InvalidSpec(f"{error}. If it is a program, it goes after two dashes: -- {path}") from None
        raise
    if path.lower().endswith((".py", ".r", ".jl", ".pl")) and not text.lstrip().startswith("#!"):
        raise InvalidSpec(f"{path} would be run by the shell; start it with a #! line, such as #!/usr/bin/env python3")
    return text


def _inherited(name: str) -> str:
    if name not in os.environ:
        raise InvalidSpec(f"The variable {name} is not set here, so it cannot be passed to the job")
    return os.environ[name]


def _secret(word: str) -> tuple[str, str]:
    name, equals, source = word.partition("=")
    if equals and not source.startswith("@"):
        raise InvalidSpec(f"Other users can read the argument list; export {name} and write --secret {name}")
    return name, read_secret(source[1:], name) if equals else _inherited(name)


def _files(field: str, words: Words) -> dict[str, str]:
    files: dict[str, str] = {}
    for word in words or ():
        name, equals, path = word.partition("=")
        named = equals and "://" not in name and not name.startswith(("/", "./", "../", "~"))
        (entry,) = getattr(JobSpec(**{field: {name: path} if named else [word]}), field).items()
        if files.setdefault(*entry) != entry[1]:
            raise InvalidSpec(f"Two {field} are both called {entry[0]!r} in the job; write one as NAME=PATH")
    return files
