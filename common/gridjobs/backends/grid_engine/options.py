"""qsub's options, from a script's `#$` lines and a spec's `options`, and what they say of a spec's fields.

Each resource and variable is an option of its own, such as `l h_rt` or `v NAME`. A soft request starts with `soft `.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from gridjobs.backends.grid_engine.decode import seconds_in, size_in
from gridjobs.backends.grid_engine.settings import GridEngineSettings
from gridjobs.model import JobSpec, Size
from gridjobs.model.errors import InvalidSpec

Options = dict[str, tuple[str, ...]]
_OPTION = re.compile(r"-[A-Za-z@]\w*")
_LISTS = ("q", "hold_jid", "ac", "M")
# These are about the submitting shell, or about how qsub itself behaves.
_WITHOUT_EFFECT = frozenset({"cwd", "V", "terse", "sync", "b", "shell", "C", "now", "verbose"})
_REFUSED = {"@": "write its options into the script", "verify": "use render", "clear": "override each default"}
_TEXTS = {"name": "N", "workdir": "wd", "partition": "q", "account": "A"}


def _pairs(words: Iterable[str], where: str) -> Iterator[tuple[str, list[str]]]:
    pairs: list[tuple[str, list[str]]] = []
    for word in words:
        if _OPTION.fullmatch(word):
            pairs.append((word[1:], []))
        elif pairs:
            pairs[-1][1].append(word)
        else:
            raise InvalidSpec(f"{where}: {word!r} is not an option of qsub, such as -l or -q")
    return iter(pairs)


def _take(pairs: Iterable[tuple[str, list[str]]]) -> Options:
    options: Options = {}
    soft = ""
    for name, values in pairs:
        if name in _REFUSED:
            raise InvalidSpec(f"qsub's option -{name} cannot be used here; {_REFUSED[name]}")
        if name in ("soft", "hard"):
            soft = "soft " * (name == "soft")
        elif name in ("l", "v"):
            for item in filter(None, (item for value in values for item in value.split(","))):
                key, has_value, value = item.partition("=")
                options[f"{soft * (name == 'l')}{name} {key}"] = (value,) * bool(has_value)
        elif name in _LISTS:
            key = soft * (name == "q") + name
            options[key] = (",".join([*options.get(key, ()), *values]).replace(",,", ","),)
        elif name not in _WITHOUT_EFFECT:
            options[name] = tuple(values)
    return options


def of_script(script: str) -> Options:
    """Like qsub, read such lines wherever in the script they stand."""
    pairs: list[tuple[str, list[str]]] = []
    for number, line in enumerate(script.split("\n"), 1):
        if re.match(r"#\$\s*[-\u2013\u2014]", line):
            try:
                pairs += _pairs(shlex.split(line[2:], comments=True), f"Job script, line {number}")
            except ValueError as error:
                raise InvalidSpec(f"Job script, line {number}: {error}") from None
    return _take(pairs)


def _words_of(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [key if item is True else f"{key}={item}" for key, item in value.items()]
    words = [] if value is True else list(map(str, value)) if isinstance(value, list) else [str(value)]
    return " ".join(words).split() if name in ("pe", "binding") else words


def of_mapping(given: Mapping[str, Any]) -> Options:
    named = {name.removeprefix("-"): value for name, value in given.items() if value is not None and value is not False}
    soft = named.pop("soft", {})
    if not isinstance(soft, Mapping) or not all(_OPTION.fullmatch(f"-{name}") for name in (*named, *soft)):
        raise InvalidSpec("Invalid options for gridengine: write them like {'P': 'lab', 'l': {'h_stack': '256M'}}")
    return _take((name, _words_of(name, value)) for name, value in [*named.items(), ("soft", True), *soft.items()])


def written(spec: JobSpec, settings: GridEngineSettings, script: str | None) -> Options:
    """The connection's defaults lie under the script's lines, and those under the spec's own options."""
    site = of_mapping(settings.defaults.get("options", {}).get(settings.backend_name, {}))
    given = of_mapping(spec.options.get(settings.backend_name, {}))
    own = {name: value for name, value in given.items() if site.get(name) != value}
    return site | of_script(script or spec.script or "") | own


def first(options: Options, name: str) -> str:
    return next(iter(options.get(name, ())), "")


def fields_of(options: Options, settings: GridEngineSettings, ranks: int) -> dict[str, Any]:
    """Return what the options say in a spec's terms."""
    said: dict[str, Any] = {field: first(options, name) for field, name in _TEXTS.items()}
    count = options.get("pe", ("1",))[-1:]
    slots = int(count[0]) if count and count[0].isdecimal() else 0
    said["cpus"] = slots // ranks if "pe" in options and slots % ranks == 0 else 0
    said["time_limit"] = timedelta(seconds=seconds_in(first(options, "l h_rt")))
    said["memory"] = Size(size_in(first(options, f"l {settings.memory_resource}")) * slots // ranks)
    if tasks := first(options, "t"):
        said["array"] = f"{tasks}-{tasks}" if tasks.isdecimal() else tasks
        said["max_parallel"] = int(cap) if (cap := first(options, "tc")).isdecimal() else 0
    return {name: value for name, value in said.items() if value}


def to_arguments(options: Options) -> list[str]:
    hard: list[str] = []
    soft: list[str] = []
    for key, values in options.items():
        name, _, item = key.removeprefix("soft ").partition(" ")
        (soft if key.startswith("soft ") else hard).extend(
            [f"-{name}", "=".join([item, *values])] if item else [f"-{name}", *values]
        )
    return ["-hard", *hard, *(["-soft", *soft] if soft else [])]
