"""The translation of a job into qsub's options and a script."""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gridjobs.backend import Submission
from gridjobs.backends.grid_engine.options import Options, fields_of, first, to_arguments, written
from gridjobs.backends.grid_engine.settings import GridEngineSettings
from gridjobs.backends.grid_engine.stage import default_log, stage_for
from gridjobs.families.batch import request
from gridjobs.families.batch.draft import Draft
from gridjobs.families.batch.records import FROM_ONE
from gridjobs.model import JobSpec, split_job_name
from gridjobs.model.errors import InvalidSpec, Unsupported

# They outweigh a site's defaults. With an empty -C, qsub reads no options from the user's text within our script.
_ALWAYS = ("-terse", "-sync", "n", "-b", "n", "-shell", "y", "-S", "/bin/sh", "-j", "y", "-C", "")
_IN_NAMES = {"$JOB_ID": "{id}", "$TASK_ID": "{element}", "$USER": "{user}", "$HOME": "~"}


@dataclass(frozen=True, kw_only=True)
class Request(request.Request):
    """`totals` are resources for the whole job, which most sites count for each of its `slots`."""

    options: Options
    totals: Mapping[str, int]
    slots: int

    def command(self, per_job: frozenset[str] = frozenset()) -> list[str]:
        # A share is rounded down, as three times 0.34 cards would be more than one.
        shares = {name: total / (1 if name in per_job else self.slots) for name, total in self.totals.items()}
        texts = {name: f"{math.floor(share * 1e9) / 1e9:.9f}".rstrip("0").rstrip(".") for name, share in shares.items()}
        return ["qsub", *_ALWAYS, *to_arguments(self.options | {f"l {name}": (text,) for name, text in texts.items()})]


def numbering(spec: JobSpec) -> str:
    """Grid Engine takes one range with a step, from 1 up."""
    indices = spec.array.indices if spec.array else (1,)
    is_range = len({b - a for a, b in itertools.pairwise(indices)}) <= 1
    return "" if indices and is_range and indices[0] > 0 and indices[-1] < 2**31 else FROM_ONE


def _logs(options: Options, spec: JobSpec, name: str) -> dict[str, str]:
    """Return the patterns of the logs that the user has named, by `o` and `e`."""
    is_joined = first(options, "j")[:1].lower() == "y" or not options.keys() & {"j", "e"}
    files = {}
    for letter in ("o" if is_joined else "oe") if options.keys() & {"o", "e"} or not is_joined else "":
        path = first(options, letter).removeprefix(":").replace("$JOB_NAME", name) or "./"
        for variable, mark in _IN_NAMES.items():
            path = path.replace(variable, "undefined" if mark == "{element}" and not spec.array else mark)
        if "$" in path:
            raise InvalidSpec(f"-{letter} {path}: a log's name can hold only $JOB_NAME, {', '.join(_IN_NAMES)}")
        files[letter] = path
    return files


def _resources(draft: Draft, options: Options, settings: GridEngineSettings) -> tuple[Options, dict[str, int], int]:
    """A field that only repeats what the options say leaves them as they were written."""
    spec, ours, totals = draft.spec, Options(), {}
    said, slots = fields_of(options, settings, spec.ranks), (spec.cpus or 1) * spec.ranks
    changed: dict[str, Any] = {name: value for name, value in spec.given().items() if value != said.get(name)}
    keeps_slots = "pe" in options and spec.ranks == 1 and ("cpus" not in changed or draft.is_sites("cpus"))
    if not keeps_slots and (slots > 1 or "pe" in options):
        environment = first(options, "pe") or _environment(spec, settings)
        ours["pe"] = environment.replace("{slots}", str(slots // (spec.nodes or 1))), str(slots)
    ours |= {name: (changed[field],) for field, name in (("partition", "q"), ("account", "A")) if field in changed}
    if "time_limit" in changed:
        ours["l h_rt"] = (str(math.ceil(changed["time_limit"].total_seconds())),)
    if spec.memory and ("memory" in changed or "pe" in ours):
        totals[settings.memory_resource] = math.ceil(spec.memory * spec.ranks / slots) * slots
    if spec.gpus and not (f"l {settings.gpu_resource}" in options and draft.is_sites("gpus")):
        totals[settings.gpu_resource] = spec.gpus * spec.ranks
    if spec.gpu_type and not settings.gpu_type_resource:
        raise Unsupported("gpu_type needs the setting gpu_type_resource, the site's name for a type of card")
    if spec.gpu_type:
        ours[f"l {settings.gpu_type_resource}"] = (spec.gpu_type,)
    return ours, totals, slots


def _environment(spec: JobSpec, settings: GridEngineSettings) -> str:
    named = settings.multi_node_environment
    if (spec.nodes or 1) > 1 and not named:
        raise Unsupported("A job on several nodes needs the setting multi_node_environment; `qconf -spl` lists those")
    is_spread = (spec.nodes or 1) > 1 or (spec.ranks > 1 and not spec.nodes and "{slots}" not in (named or ""))
    return named if named and is_spread else settings.parallel_environment


def _as_programmed(job: Submission, options: Options) -> Submission:
    """Apply what the options say of the program: its variables, and a script's shell."""
    spec, env = job.spec, dict[str, str]()
    for name, values in ((key[2:], values) for key, values in options.items() if key.startswith("v ")):
        if not values and name not in spec.env | spec.secrets:
            raise InvalidSpec(f"-v {name} takes a value from the submitting shell; give {name} in env instead")
        env |= {name: values[0]} if values and name not in spec.secrets else {}
    spec = spec.replace(env=env | spec.env) if env else spec
    shell = first(options, "S").rpartition(":")[2]
    if shell and not spec.command:
        by_path = {"script_path": None, "command": (shell, spec.script_path), "tasks": None}
        spec = spec.model_copy(update={"script": f"#!{shell}\n{spec.script}"} if spec.script else by_path)
    return replace(job, spec=spec)


def translate(job: Submission, settings: GridEngineSettings, site: request.Site, script: str | None) -> Request:
    options = written(job.spec, settings, script)
    ours, totals, slots = _resources(Draft(job, settings, site), options, settings)
    draft = Draft(_as_programmed(job, options), settings, site)
    spec, name = draft.spec, split_job_name(draft.name)[0]
    index, logs = numbering(spec), _logs(options, spec, name)
    default = default_log(spec, name, "o", "{index}")
    ours |= {"N": (draft.name,), "wd": (draft.workdir,), "w": options.get("w", ("e",))}
    ours["o"] = ("/dev/null" if logs else default.replace("{id}", "$JOB_ID").replace("{index}", "$TASK_ID"),)
    own_log = default.replace("{id}", "$JOB_ID").replace("{index}", "$grid_task")
    if spec.array:
        tasks = range(1, len(spec.array.indices) + 1) if index else spec.array.indices
        ours["t"] = (f"{tasks[0]}-{tasks[-1]}:{tasks[1] - tasks[0] if len(tasks) > 1 else 1}",)
        ours |= {"tc": (str(spec.max_parallel),)} if spec.max_parallel else {}
    # Our jobs' names end in marks.
    waits = re.sub(r"(?<![^,])([A-Za-z][^,]*)", r"\1,\1-g1*", first(options, "hold_jid"))
    if waits := ",".join(filter(None, (waits, job.after.id if job.after else ""))):
        ours["hold_jid"] = (waits,)
    if job.avoid_nodes:
        ours["soft l hostname"] = (f"!({'|'.join(job.avoid_nodes)})",)
    if job.origin:
        # A comma would end the value.
        ours["ac"] = (",".join(filter(None, (first(options, "ac"), f"origin={job.origin.replace(',', ';')}"))),)
    ours |= {"r": ("n",)} if job.pack else {}
    rest = {key: value for key, value in options.items() if key not in ("e", "j", "S", "t", "tc") and key[:2] != "v "}
    spread = first(options | ours, "pe") != settings.parallel_environment and bool(settings.multi_node_environment)
    lines = stage_for(draft, name, logs, job.whole, by_position=bool(index), spread=spread)
    if job.pack:
        lines = replace(lines, for_element={**lines.for_element, "NSLOTS": str(job.pack.cpus or 1)})
    data = {"out": logs.get("o", default), "err": logs.get("e", ""), "index": index, "log": name * bool(logs)}
    fields = draft.fields(lines, "" if logs else f'"{own_log}"', **data)
    places = (replace(site, start=draft.workdir).folder(posixpath.dirname(path)) for path in logs.values())
    fields["folders"] += tuple(place for place in places if "{" not in place)
    return Request(**fields, options=rest | ours, totals=totals, slots=slots)
