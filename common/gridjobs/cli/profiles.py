"""`gridjobs cluster`: keeps the file of profiles, and the comments in it."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import tomlkit
import typer
from tomlkit.items import Comment, Table, Whitespace

from gridjobs.backend import registry
from gridjobs.cli import doctor
from gridjobs.cli.clusters import Where, profile_names, settings_in
from gridjobs.cli.flags import Json, Words, flag
from gridjobs.cli.pairs import pairs
from gridjobs.cli.terminal import Terminal, new_table
from gridjobs.client import profiles, targets
from gridjobs.client.profiles import Profiles
from gridjobs.model import merge
from gridjobs.model.errors import InvalidSettings

# A profile is used from any folder, so these paths are kept whole. The folders are on this machine only for local://.
_FILES_HERE = {"ca_file", "credentials_file", "key_file", "known_hosts", "kubeconfig", "ssh_config", "token_file"}
_FOLDERS = {"scratch", "store", "workdir"}
Name = Annotated[str, typer.Argument(metavar="NAME", show_default=False, autocompletion=profile_names)]


def _save(known: Profiles, text: str) -> None:
    text = text.replace("\r\n", "\n").replace("\n", "\r\n") if "\r\n" in known.text else text
    Profiles.parse(known.path, text)
    # The file may be a link into the user's dotfiles.
    path = known.path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(text.encode())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InvalidSettings(f"Cannot write {known.path}: {error.strerror}") from None


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _without_nulls(v) if isinstance(v, Mapping) else v for k, v in values.items() if v is not None}


def _inline(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    table = tomlkit.inline_table()
    table.update({key: _inline(item) for key, item in value.items() if item is not None})
    return table


def _new_settings(url: str, words: Words, secret_files: Words) -> dict[str, Any]:
    """Return the settings as the file is to hold them, once they are known to be right."""
    model, given = registry.model_for(url), pairs("--set", words)
    values, secret_names = settings_in({name: text or "null" for name, text in given.items()}), model.secret_fields()
    values = {setting: None if value == "null" else value for setting, value in values.items()}
    for setting in values.keys() & (_FILES_HERE | (_FOLDERS if model.backend_name == "local" else set())):
        if isinstance(path := values[setting], str) and not path.startswith("~"):
            values[setting] = os.path.abspath(path)
    for setting, path in settings_in(pairs("--set-from", secret_files)).items():
        if setting not in secret_names or not os.path.isfile(os.path.expanduser(str(path))):
            raise InvalidSettings(f"--set-from {setting} takes a secret setting, and a file that exists")
        values[setting] = {"file": path}
    for setting in values.keys() & secret_names:
        if (source := values[setting]) is None:
            continue
        if not isinstance(source, dict) or list(source) not in (["env"], ["file"]):
            raise InvalidSettings(
                f"A profile says where a secret is, and holds none; write --set {setting}.env=VARIABLE "
                f"or --set-from {setting}=FILE"
            )
        if "file" in source and not str(source["file"]).startswith("~"):
            source["file"] = os.path.abspath(str(source["file"]))
    return values


async def add(
    terminal: Terminal,
    name: Name,
    url: Annotated[
        str | None, typer.Argument(metavar="[URL]", help="Leave it out to change a profile.", show_default=False)
    ] = None,
    settings: Annotated[
        Words, flag("--set", "SETTING=VALUE", "Such as defaults.partition=short. An empty value removes it.")
    ] = None,
    secret_files: Annotated[Words, flag("--set-from", "SETTING=FILE", "The file that holds a secret setting.")] = None,
    default: Annotated[bool, flag("--default", None, "Use it wherever no cluster is named.")] = False,
) -> int:
    """Add a profile, or change one, and check it with doctor."""
    known = Profiles.load()
    if not profiles.is_name(name) or name == registry.DEFAULT_PROFILE:
        raise InvalidSettings(f"Write gridjobs cluster add NAME URL, where {profiles.name_rule(name)}")
    is_new = name not in known.entries
    if is_new and url is None:
        raise InvalidSettings(f"There is no profile {name} yet, so give its URL too")
    if not is_new and url not in (None, known.entry(name).get("url")):
        raise InvalidSettings(f"{name} has another URL; first run: gridjobs cluster remove {name}")
    url = url or known.url(name)
    changes = _new_settings(url, settings, secret_files)
    secret_names = registry.model_for(url).secret_fields()
    whole = merge(known.entries.get(name, {}), changes) | {key: changes[key] for key in changes.keys() & secret_names}
    stand_ins = {key: "secret" for key in secret_names if whole.get(key)}
    targets.settings_for(url, **_without_nulls({**whole, **stand_ins, "url": None}))

    text = known.text or f"version = {profiles.VERSION}\n"
    # The parser would put a new key between the first profile and the comments above it.
    document = tomlkit.parse(f'default = ""\n{text}' if default and known.default is None else text)
    if default:
        document["default"] = name
    if "clusters" not in document:
        document["clusters"] = tomlkit.table(is_super_table=True)
    entries: Any = document["clusters"]
    if is_new:
        entries[name] = {"url": url}
    _update(entries[name], {key: whole[key] for key in changes})
    _save(known, tomlkit.dumps(document))
    terminal.say(f"{'Added' if is_new else 'Changed'} {name} in {known.path}", "")
    if code := await doctor.doctor(terminal, Where(on=[name])):
        terminal.say(f"The profile is kept. Check it again with: gridjobs doctor --on {name}", "")
    return code


def _update(table: Any, values: Mapping[str, Any]) -> None:
    """Touch only what differs, so that the comments beside the rest stay."""
    for key, value in values.items():
        if value is None:
            table.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(table.get(key), Mapping) and table[key].keys() <= value.keys():
            _update(table[key], value)
        elif table.get(key) != value:
            with _above_last_comments(table):
                table[key] = _inline(value)


@contextlib.contextmanager
def _above_last_comments(table: Any) -> Iterator[None]:
    """The comments that end a table are about the next one, and a new key would land below them."""
    body = table.value.body if isinstance(table, Table) else []
    last = list(itertools.takewhile(lambda entry: isinstance(entry[1], Comment | Whitespace), body[::-1]))
    del body[len(body) - len(last) :]
    yield
    body.extend(last[::-1])


def _shown_url(known: Profiles, name: str) -> str:
    """A URL that someone has put a secret into is refused, and must not be shown either."""
    known.secret_sources(name)
    try:
        targets.split_url(url := known.url(name))
    except InvalidSettings as error:
        raise known.blame(name, error) from None
    return url


async def listing(terminal: Terminal, as_json: Json = False) -> int:
    """List the profiles."""
    known, rows, code = Profiles.load(), [], 0
    for name in known.entries:
        try:
            rows.append({"name": name, "url": _shown_url(known, name), "default": name == known.default})
        except InvalidSettings as error:
            terminal.error(str(error))
            code = 1
    if as_json:
        terminal.json(rows)
    elif rows:
        cells = [(str(row["name"]), str(row["url"]), "yes" if row["default"] else "") for row in rows]
        terminal.table(new_table(("NAME", "URL", "DEFAULT"), cells))
    elif not code:
        terminal.say(f"{known.path} has no profiles; add one with: gridjobs cluster add NAME URL")
    return code


async def show(terminal: Terminal, name: Name, as_json: Json = False) -> int:
    """Show a profile's settings."""
    known = Profiles.load()
    _shown_url(known, name)
    if as_json:
        terminal.json(known.entry(name))
    else:
        terminal.say(f"From {known.path}" + (", where it is the default" if name == known.default else ""))
        entry = {key: _inline(value) for key, value in known.entry(name).items()}
        terminal.lines(tomlkit.dumps({"clusters": {name: entry}}).strip().splitlines())
    return 0


async def remove(terminal: Terminal, name: Name) -> int:
    """Remove a profile. Its jobs are not touched."""
    known = Profiles.load()
    known.entry(name)
    document: Any = tomlkit.parse(known.text)
    del document["clusters"][name]
    if known.default == name:
        del document["default"]
    _save(known, "".join(_with_last_comments(known.text, tomlkit.dumps(document))))
    terminal.say(f"Removed {name} from {known.path}", "")
    return 0


def _with_last_comments(before: str, after: str) -> Iterator[str]:
    """To the parser, the comments above a profile are the end of the one before it, and go with that."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        yield from new[new_start:new_end]
        if change != "equal":
            last = list(itertools.takewhile(lambda line: line.strip()[:1] in ("", "#"), old[start:end][::-1]))
            yield from last[::-1] if "".join(last).strip() else ()
