"""The cache's keys: full digests of all that decides a result. Entries outlive releases, so these may not change."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import itertools
import json
import os
import posixpath
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gridjobs.client.chores import Readiness
from gridjobs.client.session import Session
from gridjobs.client.sharing.declared import sha256_of
from gridjobs.client.submitter import own_options
from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec, Unsupported
from gridjobs.model.file_names import by_row, filled_in, names_in
from gridjobs.shipping import calls, own_modules
from gridjobs.shipping.on_node.call import ITEM
from gridjobs.transport.hosts import LocalHost, staging

# What is compared, by the words with which a miss names it.
Parts = dict[str, str]
_SETTLED_SECONDS = 2
_DIGEST_SECONDS = 3600
_DIGEST_ON_HOST = """\
sum=$(command -v sha256sum || echo shasum -a 256); cd "$1" 2>/dev/null || cd / || exit; shift
for path do
  case $path in '~/'*) path=$HOME/${path#??} ;; /*) ;; *) path=./$path ;; esac
  sums=$(find -L "$path" -type f -exec $sum {} +) || exit
  echo "gridjobs-sum $(printf %s "$sums" | LC_ALL=C sort | $sum)"
done"""


# An element whose program reads one of these depends on more than its row.
_OF_THE_ARRAY = {
    "the index": re.compile(rb"GRID_ARRAY_INDEX|SLURM_ARRAY_TASK_ID|SGE_TASK_ID|(?:BATCH_TASK|JOB_COMPLETION)_INDEX"),
    "the array's extent": re.compile(
        rb"SLURM_ARRAY_TASK_(?:COUNT|MIN|MAX|STEP)|SGE_TASK_(?:FIRST|LAST|STEP)|BATCH_TASK_COUNT"
    ),
}
_SCRIPT_BYTES = 2**20
_MOST_SCRIPTS = 200


def read_of_the_array(text: bytes) -> set[str]:
    return {name for name, pattern in _OF_THE_ARRAY.items() if pattern.search(text)}


def full_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Unit:
    """What is cached as one: a job, an element, or an array whose outputs belong to it as a whole."""

    key: str
    elements: tuple[int | None, ...]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Work:
    """`shared` is what all the units have in common. `folder` is where they run, unless that is the task's own."""

    shared: Parts
    units: Sequence[Unit]
    folder: str = ""

    @functools.cached_property
    def mark(self) -> str:
        return full_digest([[unit.key, unit.elements] for unit in self.units])[:32]


@functools.lru_cache(maxsize=4096)
def _remembered(path: str, *signature: int) -> str:
    return sha256_of(path)


def _digest_of(path: str) -> str:
    found = os.stat(path)
    if time.time() - found.st_ctime < _SETTLED_SECONDS:
        return sha256_of(path)
    return _remembered(path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


async def _input_digests(spec: JobSpec) -> dict[str, str]:
    def digests() -> dict[str, str]:
        return {
            inside: full_digest(
                {
                    entry.path: [_digest_of(staging.join(source, entry.path)), entry.executable]
                    if entry.kind == "file"
                    else None
                    for entry in entries
                }
            )
            for inside, (source, entries) in trees.items()
        }

    trees = await staging.input_trees(spec)
    try:
        return await asyncio.to_thread(digests)
    except OSError as error:
        raise InvalidSpec(f"The input {error.filename} cannot be read: {error.strerror}") from None


async def _where(session: Session, spec: JobSpec) -> str:
    """Return the folder whose files the program can read by their bare names, unless that is the task's own."""
    settings, base = session.backend.settings, await session.backend.base_folder()
    if spec.workdir is None and (settings.scratch or spec.code or spec.inputs or spec.outputs):
        return ""
    # As a job of this machine may start in the submitter's folder, that counts wherever it could.
    here = os.getcwd() if base and isinstance(base[0], LocalHost) else ""
    named = [path for path in (settings.workdir, spec.workdir) if path]
    homes = [place for place, path in enumerate(named) if path.startswith("~")]
    return posixpath.normpath(posixpath.join(*named[homes[-1] :] if homes else [here, *named]))


async def _cluster_digests(session: Session, folder: str, paths: Sequence[str]) -> list[str]:
    if not paths:
        return []
    if (base := await session.backend.base_folder()) is None:
        raise Unsupported(f"The cache cannot read {paths[0]}, as the cluster's files are out of reach")
    start = await base[0].absolute(folder or "~")
    done = await base[0].run(["/bin/sh", "-c", _DIGEST_ON_HOST, "sh", start, *paths], timeout=_DIGEST_SECONDS)
    sums = [line.split()[1] for line in done.out.splitlines() if line.startswith("gridjobs-sum ")]
    if done.code or len(sums) != len(paths):
        raise InvalidSpec(f"cache: cannot read {shlex.join(paths)} on {base[0].name}: {done.err.strip()[-500:]}")
    return sums


def _is_sent(spec: JobSpec, path: str) -> bool:
    is_input = any(f"{posixpath.normpath(path)}/".startswith(f"{posixpath.normpath(each)}/") for each in spec.inputs)
    return is_input or (bool(spec.code) and spec.workdir is None and not path.startswith(("/", "~")))


def _program(spec: JobSpec) -> Parts:
    if (call := calls.call_in(calls.steady(spec))) is None:
        program = [spec.command, spec.script, spec.script_path]
        return {"the program": full_digest(program), "the arguments": full_digest(spec.args)}
    function = {name: value for name, value in call.items() if name not in ("arguments", "each", "whole_calls")}
    arguments = {} if call.get("whole_calls") else {"the arguments": full_digest(call["arguments"])}
    return {"the function, or what it uses": full_digest(function), **arguments}


async def _modules_not_sent(spec: JobSpec) -> dict[str, list[bytes]]:
    """Without `code`, a job that can import the user's own modules is likely to find those that are here."""
    if spec.code or (call := calls.call_in(spec)) is None:
        return {}
    try:
        return await asyncio.to_thread(own_modules.imported_by, call)
    except OSError as error:
        raise InvalidSpec(f"cache: the module {error.filename} cannot be read: {error.strerror}") from None


async def work_of(session: Session, spec: JobSpec, ready: Readiness, version: str, files: Sequence[str]) -> Work:
    """`spec` is resolved, and `ready` has the code and pins that it is sent with."""
    backend, where = session.backend, await _where(session, spec)
    if (spec.inputs or spec.outputs) and not backend.capabilities.has_files:
        raise Unsupported("cache cannot check inputs and outputs that the cluster copies by itself")
    # The files of large arguments count as arguments.
    values = calls.value_files(spec)
    spec = spec.model_copy(update={"inputs": {path: own for path, own in spec.inputs.items() if path not in values}})
    contents = await _input_digests(by_row(spec)[0])
    on_cluster = [*files, *([spec.script_path] if spec.script_path and not _is_sent(spec, spec.script_path) else [])]
    shared = _program(spec) | {f"the variable {name}": full_digest(value) for name, value in spec.env.items()}
    plain = {
        "setup": spec.setup,
        "the names of the secrets": sorted(spec.secrets),
        "the number of ranks": spec.ranks,
        "the image": spec.image,
        "the folder": where,
        "the native options": backend.deciding_options(own_options(backend, spec)),
        "the code": ready.code if spec.code else "",
        "the pins": ready.environment if spec.requirements else "",
        "the version": version,
    }
    shared |= {name: full_digest(value) for name, value in plain.items()}
    sums = await _cluster_digests(session, where, on_cluster)
    shared |= {f"the file {path}": found for path, found in zip(on_cluster, sums, strict=True)}
    modules = await _modules_not_sent(spec)
    for name, texts in modules.items():
        shared[f"the module {name}"] = full_digest([hashlib.sha256(text).hexdigest() for text in texts])
    reads: set[str] = set()
    if spec.array:
        reads = await _reads(session, spec, where) | set(ready.code_reads.get(ready.code, ()))
        reads.update(*(read_of_the_array(text) for texts in modules.values() for text in texts))
    if spec.array and "the array's extent" in reads:
        shared["the array's extent"] = full_digest(spec.array.indices)
    return replace(await asyncio.to_thread(_in_units, spec, shared, contents, "the index" in reads), folder=where)


async def _reads(session: Session, spec: JobSpec, where: str) -> set[str]:
    """Return what the program's texts name of the array: its own, and those of its inputs that may be scripts."""
    call = calls.call_in(spec)
    texts = [json.dumps([call or spec.script, spec.command, spec.args, spec.setup, spec.env]).encode()]
    if spec.script_path and not _is_sent(spec, spec.script_path) and (base := await session.backend.base_folder()):
        path = spec.script_path if spec.script_path.startswith("~") else posixpath.join(where, spec.script_path)
        texts.append(await base[0].read(path, 0, _SCRIPT_BYTES) or b"")
    for_all = {inside: outside for inside, outside in spec.inputs.items() if not names_in(inside + outside)}
    trees = await staging.input_trees(JobSpec(inputs=for_all))
    paths = (
        staging.join(top, entry.path) for top, entries in trees.values() for entry in entries if entry.kind == "file"
    )
    texts += [await LocalHost().read(path, 0, _SCRIPT_BYTES) or b"" for path in itertools.islice(paths, _MOST_SCRIPTS)]
    return set().union(*map(read_of_the_array, texts))


def _in_units(spec: JobSpec, shared: Parts, contents: Mapping[str, str], by_index: bool) -> Work:
    call = calls.call_in(spec)
    rows = (spec.array.rows if spec.array else None) or {}

    seen: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def inputs(row: Mapping[str, str]) -> Parts:
        named = map(posixpath.normpath, filled_in("inputs", spec.inputs, row))
        return {f"the input {path}": contents[path] for path in named if path in contents}

    def own(index: int | None) -> tuple[Parts, dict[str, str]]:
        row = {} if index is None else rows.get(index, {})
        outputs = filled_in("outputs", spec.outputs, row)
        parts = inputs(row) | {"the outputs' names": full_digest(sorted(outputs))}
        if call and call.get("whole_calls"):
            # A call is the same work, whether it runs in a pack or alone.
            parts["the arguments"] = full_digest(json.loads(row[ITEM]))
        elif index is not None:
            parts["the row"] = full_digest(row.get(ITEM) or row or index)
        parts |= {"the index": str(index)} if by_index else {}
        # Equal rows are replicates, and each has a result of its own.
        earlier = next(seen[full_digest(parts)])
        return parts | ({"the replicate": str(earlier)} if earlier else {}), outputs

    def key(parts: Parts) -> str:
        return full_digest(shared | parts)

    indices: tuple[int | None, ...] = spec.array.indices if spec.array else (None,)
    each = [own(index) for index in indices]
    if spec.array is None:
        return Work(shared | each[0][0], [Unit(key(each[0][0]), indices, spec.outputs)])
    spread, owners = by_row(spec)
    if spread.outputs.keys() <= owners.keys():
        units = [Unit(key(parts), (index,), outputs) for index, (parts, outputs) in zip(indices, each, strict=True)]
        return Work(shared | inputs({}), units)
    whole = {"the elements": full_digest([indices, [parts for parts, _ in each]])}
    return Work(shared | inputs({}) | whole, [Unit(key(whole), indices, spread.outputs)])


@dataclass(frozen=True)
class Marks:
    """What a named checkpoint knows work by: digests of its inputs, of all else that it is given, and its program."""

    inputs: str
    given: str
    program: str


async def marks_of(session: Session, spec: JobSpec, shipped: Mapping[str, Any]) -> Marks:
    """`spec` is resolved, and `shipped` stands for its code and requirements."""
    call, values = calls.call_in(spec) or {}, calls.value_files(spec)
    where, is_in_reach = await _where(session, spec), await session.backend.base_folder() is not None
    spec = spec.model_copy(update={"inputs": {path: own for path, own in spec.inputs.items() if path not in values}})
    inputs = await _input_digests(by_row(spec)[0]) if session.backend.capabilities.has_files else spec.inputs
    given = [spec.model_dump(mode="json", include={"array", "args", "env"}), call.get("arguments"), where, spec.ranks]
    on_cluster = [spec.script_path] if is_in_reach and spec.script_path and not _is_sent(spec, spec.script_path) else []
    program = [_program(spec), await _cluster_digests(session, where, on_cluster), spec.setup, spec.image, shipped]
    return Marks(full_digest(inputs), full_digest(given), full_digest(program))
