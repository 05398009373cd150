"""Which elements go into which pack, what a pack asks for, and how a handle remembers that."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from gridjobs.backend import Backend, Packed
from gridjobs.client import arrays
from gridjobs.client.session import Session
from gridjobs.launch.pack import extra_bytes
from gridjobs.launch.variables import check_variables
from gridjobs.model import MAX_DURATION, JobHandle, JobRef, JobSpec, Size, format_indices, parse_indices
from gridjobs.model.array import Array
from gridjobs.model.errors import InvalidSpec, JobNotFound, Rejected, Unsupported
from gridjobs.model.file_names import by_row
from gridjobs.shipping.calls import call_in
from gridjobs.shipping.on_node.call import ITEM

# An element is ended a second or two after its limit, and the job needs time to start and to close.
_SLACK_EACH = timedelta(seconds=2)
_SLACK = timedelta(minutes=1)


@dataclass(frozen=True)
class Layout:
    """`per_job`: how many packs one native array may hold, for the size of its script. Records store this."""

    size: int
    slots: int = 1
    per_job: int | None = None

    def __str__(self) -> str:
        return f"{self.size}x{self.slots}"

    def width(self, elements: int) -> int:
        """Return how many of so many elements can run at once."""
        return math.ceil(elements / self.size) * self.slots


def lay_out(backend: Backend[Any], spec: JobSpec, size: int, slots: int) -> Layout | None:
    """Fit the user's wish to a resolved spec. Return None where there is nothing to pack, or no script to do it."""
    if spec.array is None:
        raise InvalidSpec("pack needs an array, whose elements it runs in a few jobs; for a function, use as_array")
    if spec.ranks > 1 or not spec.has_program:
        raise InvalidSpec("pack is for a command, script or function whose elements each take one task on one node")
    if not backend.capabilities.output:
        raise Unsupported(
            f"pack learns from a job's output how each element has ended. {backend.unsupported('output')}"
        )
    check_variables(spec)
    if not (indices := spec.array.indices) or not backend.capabilities.seals:
        return None
    size, per_job = min(size, len(indices)), None
    weigh, room = arrays.scales(spec, backend.max_script_bytes)
    weights = [weigh(index) + extra_bytes(row) for index, row in (spec.array.rows or {}).items()] if weigh else []
    while weights:
        heaviest = max(sum(weights[start : start + size]) for start in range(0, len(weights), size))
        per_job = max(room // heaviest, 1)
        if heaviest <= room or size == 1:
            break
        size = max(min(size - 1, size * room // heaviest), 1)
    return Layout(size, min(slots, size, spec.max_parallel or slots), per_job)


def with_room(spec: JobSpec, layout: Layout, longest: timedelta | None = None) -> JobSpec:
    """Return the spec with the resources and the time of a whole pack. `longest` is the most that the site allows."""
    slots, changes = layout.slots, dict[str, Any]()
    if slots > 1:
        changes = {"cpus": (spec.cpus or 1) * slots, "gpus": spec.gpus and spec.gpus * slots}
        changes |= {name: Size(size * slots) for name in ("memory", "disk") if (size := getattr(spec, name))}
    if limit := spec.time_limit:
        rounds = math.ceil(layout.size / slots)
        seconds = min((limit + _SLACK_EACH).total_seconds() * rounds + _SLACK.total_seconds(), 2**33)
        changes["time_limit"] = max(min(timedelta(seconds=seconds), longest or MAX_DURATION), limit)
    changes["max_parallel"] = spec.max_parallel and max(spec.max_parallel // slots, 1)
    return spec.model_copy(update=changes)


async def longest_time(session: Session, spec: JobSpec, patience: float | None) -> timedelta | None:
    """Return the time limit of the partition that a job goes to, if the cluster tells."""
    if spec.time_limit and "capacity" in session.backend.capabilities.actions:
        with contextlib.suppress(Rejected, Unsupported, JobNotFound):
            pools, named = (await session.call(session.backend.capacity, patience=patience)).pools, spec.partition
            own = (pool for pool in pools if (pool.partition in named.split(",") if named else pool.default))
            return min((pool.max_time for pool in own if pool.max_time), default=None)
    return None


def split(
    spec: JobSpec, layout: Layout, most: int | None, longest: timedelta | None
) -> Iterator[tuple[JobSpec, Mapping[str, int], Packed]]:
    """Yield for each native job, of at most `most` packs, its spec, the packs that own files, and its elements."""
    assert spec.array is not None
    indices, size = spec.array.indices, layout.size
    step = size * min(filter(None, (most, layout.per_job, len(indices))))
    for start in range(0, len(indices), step):
        own = spec.array.only(indices[start : start + step])
        part, owners = by_row(spec.model_copy(update={"array": own}))
        first = start // size
        numbers = {index: first + place // size for place, index in enumerate(own.indices)} if owners else {}
        packs = Array(tuple(range(first, first + math.ceil(len(own.indices) / size))))
        yield (
            with_room(part, layout, longest).model_copy(update={"array": packs}),
            {path: numbers[index] for path, index in owners.items()},
            Packed(
                elements=own,
                size=size,
                slots=layout.slots,
                time_limit=spec.time_limit,
                cpus=spec.cpus,
                gpus=spec.gpus,
                item=ITEM if call_in(spec) else "",
            ),
        )


def marked(ref: JobRef, pack: Packed, *, uploads: bool) -> JobRef:
    """`uploads`: the cluster copies the job's outputs away, and only if the whole job succeeds."""
    of = format_indices(pack.elements.indices)
    return ref.having(pack=f"{pack.size}x{pack.slots}", of=of, uploads="1" * uploads).with_seal(True)


def is_packed(handle: JobHandle) -> bool:
    return bool(handle.refs and handle.refs[0].get("pack"))


@dataclass(frozen=True)
class Place:
    """One pack: `number` is its index in the native job `ref`."""

    ref: JobRef
    number: int
    elements: Sequence[int]
    slots: int


@functools.lru_cache(maxsize=4)
def places(handle: JobHandle) -> Mapping[int, Place]:
    """Return a handle's packs by number."""
    found: dict[int, Place] = {}
    for ref in handle.refs:
        try:
            (size, slots), indices = map(int, ref.get("pack").split("x")), parse_indices(ref.get("of"))
            chunks = [indices[start : start + size] for start in range(0, len(indices), size)]
            found |= {n: Place(ref, n, chunk, slots) for n, chunk in zip(ref.indices, chunks, strict=True)}
        except ValueError:
            raise InvalidSpec(f"The handle of job {ref.id} is damaged: its packs do not fit its elements") from None
    return found


@functools.lru_cache(maxsize=4)
def _by_element(handle: JobHandle) -> Mapping[int, Place]:
    return {index: place for place in places(handle).values() for index in place.elements}


def locate(handle: JobHandle, element: int | None) -> tuple[JobRef, int | None]:
    """Return the native job that runs a user's element, and the index by which its backend knows that or its pack."""
    if element is None or not is_packed(handle):
        return arrays.holder(handle, element), element
    if place := _by_element(handle).get(element):
        return place.ref, place.number
    raise JobNotFound(f"Job {handle.id} has no element {element}")
