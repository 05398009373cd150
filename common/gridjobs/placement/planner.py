"""Filters clusters first, each rejection with its reason, and then ranks the rest."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from gridjobs.backend import Settings
from gridjobs.client import submitter
from gridjobs.client.inner import ClusterClient
from gridjobs.client.targets import Clusters, opened
from gridjobs.concurrency import each
from gridjobs.model import JobSpec, Pool, parse_seconds, suggest
from gridjobs.model.errors import AuthError, GridError, InvalidSpec, Rejected, Unavailable
from gridjobs.placement.plan import Candidate, Plan
from gridjobs.placement.probe import Probe
from gridjobs.placement.strategies import UserStrategy, check_strategy, share_out

MAX_REPLICAS = 1000
PerCluster = Mapping[str, Mapping[str, Any]]


def specs_by_cluster(spec: JobSpec, names: Sequence[str], per_cluster: PerCluster) -> dict[str, JobSpec]:
    """Return the job as each cluster gets it."""
    if not isinstance(spec, JobSpec):
        raise InvalidSpec(f"Expected a JobSpec, such as JobSpec(command=...), not {type(spec).__name__}")
    for name, changes in per_cluster.items():
        if name not in names:
            raise InvalidSpec(f"per_cluster names {name!r}, which is not among the clusters; {suggest(name, names)}")
        if not isinstance(changes, Mapping):
            raise InvalidSpec(f"per_cluster gives {name!r} a {type(changes).__name__}, not a mapping of spec fields")
        if "array" in changes:
            raise InvalidSpec("per_cluster cannot change the array, as its elements may move between clusters")
    return {name: _changed(spec, per_cluster[name]) if name in per_cluster else spec for name in names}


def _changed(spec: JobSpec, changes: Mapping[str, Any]) -> JobSpec:
    unset = {name: None for name, value in changes.items() if value is None or name == "args"}
    own, base = JobSpec(**changes), spec.replace(**unset)
    changed = own.over(base.given())
    # The program may lie elsewhere on a cluster and still need the task's arguments. A shell line holds its own.
    return changed if own.args or isinstance(own.command, str) else changed.replace(args=base.args)


def _price(settings: Settings, pool: Pool, spec: JobSpec) -> float | None:
    cpu, gpu = settings.price_per_cpu_hour, settings.price_per_gpu_hour
    if cpu is None and gpu is None:
        if pool.price_per_node_hour is not None:
            return pool.price_per_node_hour * (spec.nodes or 1)
        cpu, gpu = pool.price_per_cpu_hour, pool.price_per_gpu_hour
    # Many sites price a card with its CPUs included, so a GPU job needs only the card's price.
    if (gpu if spec.gpus else cpu) is None:
        return None
    return spec.ranks * ((spec.cpus or 1) * (cpu or 0) + (spec.gpus or 0) * (gpu or 0))


def _candidate(name: str, settings: Settings, probe: Probe, spec: JobSpec) -> Candidate:
    capacity = probe.capacity
    prices = [_price(settings, pool, spec) for pool in (capacity.fitting(spec) if capacity else [Pool()])]
    return Candidate(
        name=name,
        weight=settings.weight,
        room=capacity.room_for(spec) if capacity else None,
        price=min((price for price in prices if price is not None), default=None),
    )


async def make_plan(
    specs: Mapping[str, JobSpec],
    clusters: Mapping[str, ClusterClient],
    strategy: str | UserStrategy,
    replicas: int,
    key: str,
    timeout: float,
) -> Plan:
    async def examine(name: str) -> tuple[Probe, JobSpec] | GridError:
        try:
            clusters[name].render(specs[name])
            spec = submitter.resolve(clusters[name].backend, specs[name])
            probe = await Probe.of(clusters[name].session, timeout)
        except GridError as error:
            return error
        misfit = probe.capacity.misfit(spec) if probe.capacity else None
        return Rejected(misfit) if misfit else (probe, spec)

    findings = dict(zip(clusters, await each(examine, clusters, limit=len(clusters)), strict=True))
    errors = {name: found for name, found in findings.items() if isinstance(found, GridError)}
    usable = {
        name: (found[0].latest(), found[1]) for name, found in findings.items() if not isinstance(found, GridError)
    }
    if not usable:
        kind = next((k for k in (Unavailable, AuthError) if any(isinstance(e, k) for e in errors.values())), Rejected)
        raise kind("No cluster can run this job:" + "".join(f"\n  {name}: {error}" for name, error in errors.items()))
    # Nothing is awaited from here on, so each placement sees the claims of those before it.
    candidates = {name: _candidate(name, clusters[name].settings, *found) for name, found in usable.items()}
    shares = share_out(strategy, list(candidates.values()), replicas, key)
    for name, count in shares.items():
        probe, spec = usable[name]
        for _ in range(count):
            probe.claim(spec)
    return Plan(
        strategy=strategy if isinstance(strategy, str) else getattr(strategy, "__name__", "custom"),
        assignments={name: count for name, count in shares.items() if count},
        rejected={name: str(error) for name, error in errors.items()}
        | {name: "was passed over by the strategy" for name in candidates if name not in shares},
        candidates=tuple(candidates[name] for name in shares),
    )


async def place(
    spec: JobSpec,
    clusters: Clusters,
    *,
    strategy: str | UserStrategy = "in_order",
    replicas: int = 1,
    key: str | None = None,
    per_cluster: PerCluster | None = None,
    probe_timeout: float | str | timedelta = 20,
) -> Plan:
    """Decide where a job would run, without submitting it. `key` makes `random` reproducible."""
    check_strategy(strategy)
    if not isinstance(replicas, int) or not 1 <= replicas <= MAX_REPLICAS:
        raise InvalidSpec(f"replicas must be a whole number from 1 to {MAX_REPLICAS}")
    try:
        timeout = parse_seconds(probe_timeout)
    except ValueError as error:
        raise InvalidSpec(f"Invalid probe_timeout: {error}") from None
    async with opened(clusters) as named:
        specs = specs_by_cluster(spec, list(named), per_cluster or {})
        return await make_plan(specs, named, strategy, replicas, key or uuid.uuid4().hex, timeout)
