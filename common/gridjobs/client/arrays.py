"""Arrays as users see them, over the native jobs that a cluster's limits make of them."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from decimal import Decimal

from gridjobs.launch.script import row_bytes
from gridjobs.model import ElementStatus, JobHandle, JobRef, JobSpec, JobStatus
from gridjobs.model.errors import JobNotFound
from gridjobs.model.patterns import is_pattern

# What our own lines take of a script, at the most.
_OWN_BYTES = 48 * 1024
_FILE_BYTES = 600


def scales(spec: JobSpec, most: int | None) -> tuple[Callable[[int], int] | None, int]:
    """Return what each element adds to a script of at most `most` bytes, if that matters, and the room for those."""
    if not (most and spec.array and (rows := spec.array.rows)):
        return None, 0
    texts = [spec.script or "", *(spec.command or ()), *spec.args, *spec.setup, *spec.env, *spec.env.values()]
    room = most - _OWN_BYTES - row_bytes({"program": "".join(texts)})
    files = _FILE_BYTES * sum("{" in path for path in (*spec.inputs, *spec.outputs, *filter(is_pattern, spec.outputs)))
    return (lambda index: row_bytes(rows[index]) + files) if room > 0 else None, room


def split(spec: JobSpec, size: int | None, weigh: Callable[[int], int] | None = None, most: int = 0) -> list[JobSpec]:
    """Return one spec for each native job of at most `size` elements. An empty array needs none.

    A part whose elements `weigh` more than `most` is split further. The others stay as they are, as keys count parts.
    """
    if spec.array is None:
        return [spec]
    indices = spec.array.indices
    size = size or len(indices) or 1
    parts: list[list[int]] = []
    load = 0
    for position, index in enumerate(indices):
        weight = weigh(index) if weigh else 0
        load += weight
        if position % size == 0 or (weight and load > most):
            parts.append([])
            load = weight
        parts[-1].append(index)
    return [spec.model_copy(update={"array": spec.array.only(part)}) for part in parts]


def _as_answered(handle: JobHandle, parts: Sequence[JobStatus]) -> JobHandle:
    """A job that has lost its key to a twin is answered for by that twin. An answer may also settle the seal."""
    answered = [part.handle.refs[0] if part.handle.refs else None for part in parts]
    refs = tuple(
        other
        if other and ref.token and other.token == ref.token and (other.id != ref.id or ref.sealed is None)
        else ref
        for ref, other in zip(handle.refs, answered, strict=True)
    )
    return handle if refs == handle.refs else JobHandle(handle.backend, refs)


def is_about(status: JobStatus, handle: JobHandle) -> bool:
    """Say whether a status is that of this handle, or of twins that stand for it."""
    return [ref.token or ref for ref in status.handle.refs] == [ref.token or ref for ref in handle.refs]


def elements_of(status: JobStatus) -> Iterable[tuple[int | None, ElementStatus]]:
    """Return the elements by index; a plain job is the one element None."""
    return [(None, status)] if status.elements is None else status.elements.items()


def combine(handle: JobHandle, parts: Sequence[JobStatus]) -> JobStatus:
    """Return the status of a handle from those of its native jobs, which come in the handle's order."""
    if len(parts) != 1 or parts[0].handle != handle:
        handle = _as_answered(handle, parts)
    if len(parts) == 1 and (parts[0].elements is not None or not handle.refs[0].indices):
        return parts[0] if parts[0].handle == handle else replace(parts[0], handle=handle)
    elements: dict[int, ElementStatus] = {}
    for ref, part in zip(handle.refs, parts, strict=True):
        elements.update(part.elements or dict.fromkeys(ref.indices, part.as_element()))
    if not parts:
        return JobStatus.of_array(handle, elements)
    costs = [part.cost for part in parts if part.cost is not None]
    first = parts[0]
    return JobStatus.of_array(
        handle,
        elements,
        name=first.name,
        submitted_at=first.submitted_at,
        url=first.url,
        native=first.native,
        cost=sum(costs, Decimal()) if costs else None,
    )


def holder(handle: JobHandle, element: int | None) -> JobRef:
    """Return the native job that runs an element. The parts of an array come in the order of their indices."""
    refs = handle.refs
    if refs and (element is None or not refs[0].indices):
        return refs[0]
    if element is not None:
        part = bisect.bisect_left(refs, element, key=lambda ref: ref.indices[-1] if ref.indices else element)
        for ref in refs[part : part + 1]:
            if not ref.indices or ref.indices[bisect.bisect_left(ref.indices, element)] == element:
                return ref
    raise JobNotFound(f"Job {handle.id} has no element {element}")
