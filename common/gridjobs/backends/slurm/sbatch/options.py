"""Every option of sbatch, and the one form in which we hold them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gridjobs.backends.slurm.sbatch import values
from gridjobs.model import as_text, suggest
from gridjobs.model.errors import InvalidSpec

# Long names without their dashes; True stands for an option that has no value.
Options = dict[str, str | Literal[True]]

_SHORT = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error F:nodefile
    G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters m:distribution N:nodes n:ntasks
    O:overcommit o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time V:version v:verbose W:wait
    w:nodelist x:exclude
"""
_FLAGS = """
    consolidate-segments contiguous external help hold ignore-pbs no-requeue overcommit oversubscribe parsable quiet
    reboot spread-job spread-segments stepmgr test-only usage use-min-nodes verbose version wait
"""
_VALUE_OPTIONAL = "exclusive get-user-env nice no-kill oom-kill-step propagate requeue resv-ports"
_TEXTS = """
    account acctg-freq batch bb bbf begin chdir cluster-constraint clusters comment constraint container container-id
    context cpu-freq deadline dependency distribution error exclude export export-file extra gid gpu-bind gpu-freq
    gpus gpus-per-node gpus-per-socket gpus-per-task gres input job-name licenses mail-user mcs-label mem-bind
    mem-update network nodefile nodelist output partition power prefer priority qos reservation resources runtime
    tres-bind tres-per-task uid wckey wrap
"""
_COUNTS = """
    cores-per-socket cpus-per-gpu cpus-per-task ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket
    ntasks-per-tres segment sockets-per-node threads-per-core
"""
# The Pyxis plugin's, which is common enough for `--container-image IMAGE` to be read without an equals sign.
_PLUGIN_TEXTS = "container-env container-image container-mounts container-name container-save container-workdir"
_MAIL_TYPES = """
    NONE BEGIN END FAIL REQUEUE ALL INVALID_DEPEND STAGE_OUT TIME_LIMIT TIME_LIMIT_90 TIME_LIMIT_80 TIME_LIMIT_50
    ARRAY_TASKS
"""
MAIL_TYPES = _MAIL_TYPES.split()


def _mail_types(text: str) -> str:
    # sbatch passes over a word that it does not know, as long as it knows another.
    known = [word for word in text.upper().split(",") if word in MAIL_TYPES]
    return "NONE" if "NONE" in known else values.some_of(*MAIL_TYPES)(",".join(known) or text)


_READERS: dict[str, values.Reader] = {
    **dict.fromkeys(_COUNTS.split(), values.whole(1, 65533)),
    **dict.fromkeys(("core-spec", "mincpus", "thread-spec"), values.whole(0, 65533)),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu", "tmp"), values.size),
    **dict.fromkeys(("time", "time-min"), values.minutes),
    "array": values.array,
    "delay-boot": values.shaped(r"[0-9:-]{1,20}", "minutes, or a time such as 1:30:00"),
    "exclusive": values.one_of("exclusive", "oversubscribe", "user", "mcs", "topo"),
    "extra-node-info": values.shaped(r"([0-9]{1,4}|\*)(:([0-9]{1,4}|\*)){0,2}", "sockets[:cores[:threads]]"),
    "gres-flags": values.some_of(
        "enforce-binding", "disable-binding", "one-task-per-sharing", "multiple-tasks-per-sharing"
    ),
    "hint": values.some_of("compute_bound", "memory_bound", "multithread", "nomultithread"),
    "kill-on-invalid-dep": values.yes_or_no,
    "mail-type": _mail_types,
    "nice": values.whole(-(2**31 - 3)),
    "nodes": values.shaped(r"[0-9]{1,7}[kKmM]?([-,:][0-9]{1,7}[kKmM]?)*", "a count or a range, such as 2 or 2-4"),
    "ntasks": values.whole(1),
    "oom-kill-step": values.whole(0, 1),
    "open-mode": values.open_mode,
    "profile": values.some_of("all", "none", "energy", "task", "lustre", "network"),
    "signal": values.shaped(values.SIGNAL, "[B:]SIGNAL[@SECONDS], such as B:USR1@300"),
    "switches": values.shaped(r"[0-9]{1,9}(@[0-9:-]{1,20})?", "COUNT[@TIME]"),
    "wait-all-nodes": values.whole(0, 1),
}
SHORT = dict(pair.split(":") for pair in _SHORT.split())
FLAGS = frozenset(_FLAGS.split())
VALUE_OPTIONAL = frozenset(_VALUE_OPTIONAL.split())
ALIASES = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node"}
OWN = frozenset({*FLAGS, *VALUE_OPTIONAL, *_TEXTS.split(), *_READERS})
KNOWN = OWN | frozenset(_PLUGIN_TEXTS.split())
PLUGIN_NAME = re.compile(r"[A-Za-z][\w-]*", re.ASCII)

RETIRED = {"workdir": "chdir", "cpu_bind": "hint", "mem_bind": "mem-bind", "share": "oversubscribe", "tasks": "ntasks"}
_NO_JOB = "makes sbatch end without submitting a job; remove it"
_REFUSED = {
    **dict.fromkeys(("help", "usage", "version", "test-only"), _NO_JOB),
    "wrap": "would replace the job's program; give that as command",
}
# These change only how sbatch itself answers; the job is the same, and its owner does the waiting.
_NOT_OF_THE_JOB = frozenset({"parsable", "quiet", "verbose", "wait"})
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_OPPOSITES = (("requeue", "no-requeue"), ("exclusive", "oversubscribe"), ("core-spec", "thread-spec"))


def near_miss(name: str) -> str | None:
    """Return the option that an unknown name most likely stands for."""
    close = difflib.get_close_matches(name.lower().replace("_", "-")[:64], sorted(OWN), n=1, cutoff=0.85)
    return RETIRED.get(name) or next(iter(close), None)


def put(options: Options, name: str, value: str | Literal[True]) -> None:
    """Add one option as sbatch does, where the later one wins. Raises ValueError."""
    if name in _REFUSED:
        raise ValueError(f"--{name} {_REFUSED[name]}")
    if value is True and name in KNOWN - FLAGS - VALUE_OPTIONAL:
        raise ValueError(f"--{name} needs a value")
    if value is not True and name in FLAGS:
        raise ValueError(f"--{name} takes no value")
    if name in _NOT_OF_THE_JOB:
        return
    if value is not True:
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise ValueError(f"the value of --{name} holds a line break or another control character")
        if name == "mail-type" and options.get(name, "NONE") != "NONE":
            value = f"{options[name]},{_read(name, value).replace('NONE', '')}"
        value = _read(name, value)
    if name in MEMORY and (rivals := [other for other in MEMORY if other != name and other in options]):
        raise ValueError(f"--{name} and --{rivals[0]} exclude each other; keep one")
    _drop_rivals(options, name)
    if value:
        options[name] = value


def _read(name: str, value: str) -> str:
    try:
        return _READERS.get(name, str)(value)
    except ValueError as error:
        hint = " (sbatch expands no variables)" if "$" in value else ""
        raise ValueError(f"--{name} cannot be {value[:80]!r}{hint}: {error}") from None


def _drop_rivals(options: Options, name: str) -> None:
    options.pop(name, None)
    for group in (MEMORY, *_OPPOSITES):
        for other in group if name in group else ():
            options.pop(other, None)


def overlay(base: Options, over: Options) -> Options:
    """Lay options over others, as sbatch lays its command line over a header."""
    merged = dict(base)
    for name in over:
        _drop_rivals(merged, name)
    return merged | over


def apply_mapping(base: Options, mapping: Mapping[str, Any]) -> Options:
    """Lay the sbatch options of a spec's `options["slurm"]` over others. False and None take an option away."""
    kept: Options = dict(base)
    given: Options = {}
    seen = set()
    for key, value in mapping.items():
        try:
            name = _name_of(key)
            if name in seen:
                raise ValueError(f"--{name} is given twice")
            seen.add(name)
            if isinstance(value, bool) and name in ("kill-on-invalid-dep", "wait-all-nodes", "oom-kill-step"):
                value = ("no", "yes")[value] if name == "kill-on-invalid-dep" else int(value)
            elif value is False and name == "requeue":
                name, value = "no-requeue", True
            if value is None or value is False:
                kept.pop(name, None)
            else:
                put(given, name, value is True or _text_of(name, value))
        except ValueError as error:
            raise InvalidSpec(f"Invalid Slurm option {key!r}: {error}") from None
    return overlay(kept, given)


def _name_of(key: str) -> str:
    name = key.removeprefix("--").replace("_", "-")
    name = ALIASES.get(name) or SHORT.get(name.removeprefix("-")) or name
    if name in KNOWN:
        return name
    if key.startswith("--") and PLUGIN_NAME.fullmatch(key[2:]):
        return key[2:]
    hint = suggest(RETIRED.get(name, name), KNOWN)
    if not hint.startswith("did"):
        hint = "the keys are sbatch's long options."
    raise ValueError(f"sbatch has no such option; {hint} One that a site's plugin adds is written '--{key}'")


def _text_of(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return ("&" if name in ("constraint", "prefer") else ",").join(as_text(item) for item in value)
    return as_text(value)


def to_words(options: Options) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]


def to_arguments(components: Sequence[Options]) -> list[str]:
    """Return sbatch's arguments for a job, or for the components of a heterogeneous one."""
    return [word for options in components for word in (":", *to_words(options))][1:]
