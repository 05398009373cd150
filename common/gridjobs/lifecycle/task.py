"""What a task is to run, and how each of its jobs follows from that."""

from __future__ import annotations

import asyncio
import functools
import json
import posixpath
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from gridjobs.backend import Shipment
from gridjobs.client import submitter
from gridjobs.client.chores import chore_order
from gridjobs.client.inner import ClusterClient
from gridjobs.client.packs import layout
from gridjobs.client.sharing.deliveries import Delivery
from gridjobs.client.sharing.holds import Owner
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Ending, JobEntry, Record, Turn, now
from gridjobs.model import JobSpec, Size, digest, fingerprint_of, format_indices, parse_duration, parse_size, token_of
from gridjobs.model.errors import InvalidSettings, InvalidSpec
from gridjobs.model.file_names import by_row, output_patterns
from gridjobs.model.origin import origin_line
from gridjobs.placement.planner import specs_by_cluster
from gridjobs.shipping.calls import call_in, steady
from gridjobs.shipping.snapshot import Snapshot

# How many of the jobs that are started in turn get entries of their own at a time.
_AHEAD = 50


class Task:
    def __init__(
        self,
        spec: JobSpec,
        clusters: Mapping[str, ClusterClient],
        options: RunOptions,
        turn: Turn,
        code: Snapshot | None = None,
    ) -> None:
        self.code = code
        self.shipments: dict[str, Shipment] = {}
        self.shipping = asyncio.Lock()
        self._spec = spec
        self._turn = turn
        self._endings: dict[str, tuple[str, Ending]] = {}
        self.clusters = clusters
        self.options = options
        self.specs = specs_by_cluster(spec, list(clusters), options.per_cluster)
        self._resolved: dict[str, JobSpec] = {}

    def cluster(self, job: JobEntry) -> ClusterClient:
        if job.cluster not in self.clusters:
            raise InvalidSettings(
                f"This task has a job on {job.cluster!r}, which is no longer among its clusters; "
                "put that back, or start the task over"
            )
        return self.clusters[job.cluster]

    def base(self, name: str) -> JobSpec:
        """Return the spec as a cluster runs it, with a script's header and the site's defaults in it."""
        if name not in self._resolved:
            spec, checkpoint = (
                submitter.resolve(self.clusters[name].backend, self.specs[name]),
                self.options.checkpoint,
            )
            if checkpoint and (spec.time_limit is None or spec.time_limit <= checkpoint.warn_before):
                raise InvalidSpec("checkpoint needs a time_limit that is longer than its warn_before")
            if self.options.outputs_on_failure and not self.clusters[name].backend.capabilities.has_files:
                raise self.clusters[name].backend.unsupported("outputs_on_failure")
            self._resolved[name] = spec
        return self._resolved[name]

    @functools.cached_property
    def subject(self) -> str:
        """A digest of the data that the task works on. Its program and resources may be mended without changing it."""
        call = call_in(self._spec) or {}
        fields = steady(self._spec).model_dump(mode="json", include={"array", "args", "env", "inputs"})
        return digest(json.dumps([fields, [call.get("arguments"), None, None]], sort_keys=True), 16)

    @property
    def is_piecewise(self) -> bool:
        """Whether a later job builds on what earlier ones have done."""
        return self._spec.array is not None or self.options.checkpoint is not None

    def ending(self, cluster: str) -> tuple[str, Ending]:
        """Return what the end of a job needs of today's spec, under a name that changes with that spec."""
        if cluster not in self._endings:
            spec, owners = by_row(self.base(cluster))
            inputs = tuple(map(posixpath.normpath, spec.inputs))
            owners = {path: index for path, index in owners.items() if path in spec.outputs}
            ending = Ending(
                outputs=spec.outputs,
                inputs=inputs,
                is_function=call_in(spec) is not None,
                owners=owners,
                patterns=tuple(output_patterns(self.base(cluster))),
            )
            name = digest(
                fingerprint_of(steady(self.specs[cluster]))
                + ending.model_dump_json(
                    exclude={name for name in ("owners", "patterns") if not getattr(ending, name)}
                ),
                10,
            )
            self._endings[cluster] = name, ending
        return self._endings[cluster]

    def note_ending(self, record: Record, job: JobEntry) -> None:
        job.ending, ending = self.ending(job.cluster)
        record.endings = {**record.endings, job.ending: ending}

    def delivery(self, record: Record) -> Delivery:
        """Return how the task is known to others that use the same files."""
        mark = token_of(self.options.key or record.nonce)
        label = self._turn.label or f"{self._spec.name or 'the task'} {self.options.key or mark[2:8]!r}"
        return Delivery(owner=mark, label=label, siblings=self._turn.siblings)

    def looks_back(self, job: JobEntry) -> bool:
        """Say whether past runs are yet to be asked about a job. The fake cluster has none."""
        wanted = self.options.cache or self.options.right_size
        is_new = not (job.consulted or job.chore or job.sent_at or job.handle or job.stop or job.ended)
        return bool(wanted and is_new and self.cluster(job).backend.capabilities.seals and job.units)

    def as_run(self, job: JobEntry) -> JobSpec:
        self.cluster(job)
        spec = self._adapted(self.base(job.cluster), job)
        return spec.replace(**job.asked) if job.asked else spec

    def native_options(self, job: JobEntry) -> dict[str, Any]:
        return submitter.own_options(self.cluster(job).backend, self.base(job.cluster))

    def _adapted(self, spec: JobSpec, job: JobEntry) -> JobSpec:
        whole, elements = self.base(job.cluster).array, job.elements
        part = whole is not None and elements is not None and elements != whole.indices
        changes = {**job.changes, "array": whole.only(elements or ())} if whole and part else dict(job.changes)
        # A user who has since asked for more than was learnt knows better.
        for name, parse in (("memory", parse_size), ("time_limit", parse_duration)):
            asked = getattr(self.base(job.cluster), name)
            if name in changes and asked and asked >= parse(changes[name]):
                del changes[name]
        return spec.replace(**changes) if changes else spec

    def key(self, record: Record, replica: int, moves: int = 0) -> str:
        """Return a replica's key. The first job of a plain task has the user's key unchanged.

        A replica that moves gets a new one, as two connections may lead to one site.
        """
        parts = (("/c", record.epoch), ("/r", replica), ("/m", moves))
        return (self.options.key or record.nonce) + "".join(f"{mark}{number}" for mark, number in parts if number)

    def layout(self, cluster: str, elements: Sequence[int] | None = None) -> layout.Layout | None:
        """Return how these elements, or all, are packed."""
        if (pack := self.options.pack) is None:
            return None
        spec = self.base(cluster)
        if spec.array and elements is not None and elements != spec.array.indices:
            spec = spec.model_copy(update={"array": spec.array.only(elements)})
        return layout.lay_out(self.clusters[cluster].backend, spec, pack.size, pack.slots)

    def to_place(self, cluster: str) -> JobSpec:
        """Return what a cluster must have room for."""
        spec = self.specs[cluster]
        if not (pack := self.options.pack) or not spec.array:
            return spec
        first = spec.replace(array=spec.array.only(spec.array.indices[:1]), time_limit=None)
        slots = min(pack.slots, pack.size, len(spec.array.indices), spec.max_parallel or pack.slots)
        return layout.with_room(first, layout.Layout(pack.size, slots or 1)).replace(time_limit=spec.time_limit)

    def add(self, record: Record, job: JobEntry) -> None:
        """Put a job into the record: as a backlog, where we must start its elements or packs in turn."""
        spec, count = self.base(job.cluster), len(job.elements or ())
        job.pack = self.layout(job.cluster, job.elements)
        native = self.cluster(job).backend.capabilities.native_arrays
        width = job.pack.width(count) if job.pack else count
        job.backlog = bool(spec.max_parallel and not native and width > spec.max_parallel)
        self.enter(record, job, job.elements)

    def refill(self, record: Record) -> None:
        """Take from each backlog the jobs whose turn is near."""
        for job in [job for job in record.open if job.backlog and not job.stop and not job.ended]:
            cap = self.base(job.cluster).max_parallel or len(job.units)
            unsent = (other for other in record.open if other.replica == job.replica and other.handle is None)
            if sum(not other.backlog and not other.ended for other in unsent) >= cap:
                continue
            elements, size = job.elements or (), job.pack.size if job.pack else 1
            near = size * max(cap, _AHEAD)
            record.jobs = [other for other in record.jobs if other is not job]
            for start in range(0, min(near, len(elements)), size):
                self.enter(record, job.model_copy(update={"backlog": False}), elements[start : start + size])
            if elements[near:]:
                self.enter(record, job, elements[near:])

    def enter(self, record: Record, job: JobEntry, indices: tuple[int, ...] | None) -> None:
        spec = self.base(job.cluster)
        key = self.key(record, job.replica, job.moves) + (f"/a{job.attempt}" if job.attempt > 1 else "")
        if indices and spec.array and indices != spec.array.indices:
            key += f"/e{indices[0]}"
        own = {"number": record.jobs_made, "epoch": record.epoch, "key": key, "name": spec.name}
        own["indices"] = None if indices is None else format_indices(indices)
        record.jobs.append(job.model_copy(update=own))
        record.jobs_made += 1

    def order(self, record: Record, job: JobEntry) -> submitter.Order:
        """Return what to submit for a job, before it is marked as sent."""
        if job.chore:
            session, state = self.cluster(job).session, record.readiness[job.cluster]
            spec, _ = chore_order(session, self.base(job.cluster), state, job.chore)
            return submitter.Order(
                spec=spec, key=job.key, maybe_sent=job.sent_at is not None, any_spec=True, sealed=True
            )
        ours, first = self.options.key is None, job.sent_at is None
        variables: dict[str, str] = {}
        warn_after = None
        if record.plan and (replicas := sum(record.plan.assignments.values())) > 1:
            variables |= {"GRID_REPLICA": str(job.replica), "GRID_REPLICAS": str(replicas)}
        if checkpoint := self.options.checkpoint:
            limit = self.as_run(job).time_limit
            assert limit is not None
            warn_after = max(int((limit - checkpoint.warn_before).total_seconds()), 1)
            variables["GRID_CHECKPOINT_DIR"] = f"{checkpoint.dir}/{token_of(self.key(record, job.replica))}"
        known = self.delivery(record)
        return submitter.Order(
            spec=self._adapted(self.specs[job.cluster], job),
            key=job.key,
            family=self.key(record, job.replica),
            new=first and ours,
            maybe_sent=not first,
            any_spec=ours,
            attempt=job.attempt,
            since=(job.sent_at or now()) if ours else None,
            avoid_nodes=job.avoid_nodes,
            variables=variables,
            warn_after=warn_after,
            sealed=ours and job.sealed,
            owner=Owner(known.owner, known.label, fetches=True),
            origin=origin_line(self._turn.origin) if self._turn.origin else "",
            shipment=self.shipments.get(job.cluster, Shipment()),
            pack=job.pack,
            whole=array.indices if (array := self.base(job.cluster).array) else (),
            lowered={
                name: Size(amount) if name == "memory" else timedelta(seconds=amount)
                for name, amount in (job.lowered or {}).items()
            },
        )
