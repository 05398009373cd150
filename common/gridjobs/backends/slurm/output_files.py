"""Where a job's output is."""

from __future__ import annotations

import posixpath
import re

from gridjobs.backends.slurm import patterns
from gridjobs.backends.slurm.records import Record
from gridjobs.families.batch import records
from gridjobs.families.batch.scheduler import RecordOf
from gridjobs.model import JobRef
from gridjobs.transport.hosts import Host

_ANY_HOST = "\0"


def _own_patterns(ref: JobRef, *, array: bool) -> list[str]:
    named = (ref.get("out") or patterns.default(array=array), ref.get("err"))
    folder = patterns.literal(ref.get("dir"))
    return [path if path.startswith("~") else posixpath.join(folder, path) for path in named if path]


def _recorded_patterns(record: records.Record) -> list[str]:
    default = patterns.default(array=bool(record.array_id))
    # For an array with the default name, old releases show a plain job's.
    named = [default if re.search(r"(^|/)slurm-\d+\.out$|^$", record.stdout) else record.stdout]
    named += [record.stderr] if record.stderr not in ("", record.stdout) else []
    return [posixpath.join(patterns.literal(record.workdir), path) for path in named]


async def output_files(host: Host, record_of: RecordOf, ref: JobRef, element: int | None) -> tuple[list[str], bool]:
    named = _own_patterns(ref, array=element is not None) if ref.get("dir") else []
    letters = set().union(*map(patterns.letters, named))
    record: records.Record = Record(id=ref.id, state=())
    if not named or letters & set("uN" if element is None else "uNjJ"):
        if (found := await record_of(ref, element)) is None:
            return [], False
        record, named = found, named or _recorded_patterns(found)
    index = element if element is None or ref.get("index") == "mapped" else records.native_index(ref, element)
    values = {
        "job": record.id,
        "array": record.array_id or ref.id,
        "index": record.tasks[0] if index is None and record.tasks else index,
        "user": record.user,
        "node": _ANY_HOST,
        "name": record.name,
    }
    paths = [patterns.expand(pattern, **values) for pattern in named]  # type: ignore[arg-type]
    shared = element is not None and bool(ref.indices[1:]) and not patterns.letters(named[0]) & set("ajJ")
    if shared and element != ref.indices[0]:
        return [], True
    node = next(iter(record.hosts), "")
    return [await _on_host(host, path, node) for path in paths if path != "/dev/null"], shared


async def _on_host(host: Host, path: str, node: str) -> str:
    """Fill in `%N`. It is the host's own name, which need not be the name that Slurm has for the node."""
    folder, name = posixpath.split(path)
    folder, likely = folder.replace(_ANY_HOST, node), name.replace(_ANY_HOST, node)
    if likely != name and await host.read(posixpath.join(folder, likely), 0, 1) is None:
        shape = re.compile(r"[\w-]+".join(map(re.escape, name.split(_ANY_HOST))))
        likely = min(filter(shape.fullmatch, await host.names(folder)), default=likely)
    return posixpath.join(folder, likely)
