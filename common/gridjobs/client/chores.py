"""The jobs that get a cluster ready for a spec's `requirements`: one probes a node, and one builds."""

from __future__ import annotations

import functools
import json
import posixpath
import shlex
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from gridjobs.backend.settings import PLATFORM
from gridjobs.client.session import Session
from gridjobs.model import Cause, JobSpec, JobState, JobStatus, digest
from gridjobs.model.errors import Rejected, Unsupported
from gridjobs.shipping import calls, packages, store
from gridjobs.shipping.on_node import text_of
from gridjobs.shipping.pins import Pin

Chore = Literal["probe", "build"]
CHORE_NAMES = {"probe": "gridjobs-probe", "build": "gridjobs-build"}
_CHORE_TIMES = (timedelta(minutes=10), timedelta(hours=1))
# By how much a cluster's clock may be behind ours.
_CLOCK_SLACK = timedelta(minutes=2)
_MOST_TURNS = 100
# What decides on which nodes, and with which Python, a job runs.
_PLACING = {"partition", "account", "image", "setup", "env", "gpu_type", "spot", "options"}


class Readiness(BaseModel):
    """How far one task has got on one cluster. It is part of the task's record.

    `source`: a digest of the requirements that `pins` were resolved from. `turn` counts the chores that were in vain.
    `probed`, `built`: a chore of this task has just succeeded, so the store need not show its work yet.
    """

    model_config = ConfigDict(defer_build=True)

    code: str = ""
    store: str = ""
    platform: str = ""
    source: str = ""
    pins: tuple[Pin, ...] = ()
    environment: str = ""
    turn: int = 0
    probed: bool = False
    built: bool = False
    # For the cache: what the code with this digest names of an array.
    code_reads: dict[str, list[str]] = Field(default={})

    def heed(self, chore: Chore, status: JobStatus, asked_at: datetime, lines: list[str]) -> None:
        """Learn from a chore's end. Tasks share chores, so it may have ended long ago, or been cancelled by another."""
        is_old = status.ended_at is not None and status.ended_at < asked_at - _CLOCK_SLACK and bool(self.store)
        has_failed = status.cause in (Cause.EXIT_CODE, Cause.TIME_LIMIT, Cause.OUT_OF_MEMORY, Cause.NEVER_STARTED)
        if status.state is JobState.SUCCEEDED and not is_old:
            if chore == "build" or PLATFORM.fullmatch(str(status.result)):
                self.platform = status.result if chore == "probe" else self.platform
                self.probed, self.built = self.probed or chore == "probe", chore == "build"
                return
            has_failed = True
        self.turn += 1
        if (has_failed and not is_old) or self.turn % _MOST_TURNS == 0:
            what = "probes a node for its Python" if chore == "probe" else "builds the environment"
            hint = "\nThe setting `platform` takes its place." if chore == "probe" else ""
            raise Rejected(
                f"Job {status.handle.id}, which {what}, {status.state}: {status.reason or status.cause or 'no result'}"
                + "".join(f"\n  {line}" for line in lines)
                + hint
            )


def python_of(spec: JobSpec) -> str:
    return calls.interpreter_of(calls.call_in(spec))


def place_of(session: Session, spec: JobSpec) -> str:
    placing = spec.model_dump(mode="json", include=_PLACING - {"env"}, exclude_defaults=True)
    paths = [spec.env.get("PATH"), python_of(spec), bool(spec.gpus)]
    return digest(json.dumps([session.backend.settings.url, placing, paths], sort_keys=True), 20)


def plan_for(session: Session, spec: JobSpec, state: Readiness) -> dict[str, Any]:
    """Return what the node's helper needs to know."""
    at = functools.partial(posixpath.join, state.store)
    plan: dict[str, Any] = {"name": state.environment, "platform": state.platform, "probed": ""}
    if state.store:
        plan |= {"archive": at(store.environment_name(state.environment)), "unpacked": at(store.UNPACKED)}
        plan |= {"probed": at(store.platform_name(place_of(session, spec)))}
        # A script starts its ranks itself, and they have to find what it has.
        plan["shared"] = session.backend.capabilities.same_host or (spec.ranks > 1 and spec.command is None)
    if state.store and not session.backend.settings.install_on_nodes:
        return plan | {"packages": [at(store.package_name(packages.name_of(p, state.platform))) for p in state.pins]}
    for pin in (pin for pin in state.pins if pin.origin != "index"):
        raise Unsupported(f"The job installs its requirements itself here, and {pin.name} is not from an index")
    return plan | {"install": list(map(str, state.pins))}


class ChorePlace(NamedTuple):
    """`folder` is the name of a chore's own in the `store`, and `environment` is what it builds."""

    store: str
    folder: str
    environment: str


def place_in(spec: JobSpec) -> ChorePlace | None:
    """Return where a spec of `chore_order` works; None for any other, and without a store."""
    above, _, folder = (spec.workdir or "").rpartition(f"/{store.CHORES}/")
    if spec.name not in CHORE_NAMES.values() or above != spec.env.get("GRID_STORE"):
        return None
    chore, _, subject = folder.partition("-")
    return ChorePlace(above, folder, subject * (chore == "build"))


def chore_order(session: Session, spec: JobSpec, state: Readiness, chore: Chore) -> tuple[JobSpec, str]:
    """Return a chore's spec, and the key that all tasks which need it today share."""
    backend, can = session.backend, session.backend.capabilities
    fields = {name: value for name, value in spec.given().items() if name in _PLACING}
    fields["options"] = {
        group: {name: value for name, value in options.items() if name.replace("_", "-") not in can.personal_options}
        for group, options in spec.options.items()
    }
    plan = plan_for(session, spec, state) | {"shared": can.same_host} if chore == "build" else {}
    line = f"exec {python_of(spec)} -I -c {shlex.quote(text_of('environment'))} {chore} {shlex.quote(json.dumps(plan))}"
    subject = state.environment if chore == "build" else place_of(session, spec)
    if state.store:
        # So that a container is given the store.
        fields["env"] = {**spec.env, "GRID_STORE": state.store}
    job = JobSpec(
        **fields,
        name=CHORE_NAMES[chore],
        script=f"#!/bin/sh\n{line}\n",
        workdir=posixpath.join(state.store, store.CHORES, f"{chore}-{subject}") if state.store else None,
        gpus=min(spec.gpus or 0, 1) or None,
        secrets=spec.secrets if backend.settings.install_on_nodes else None,
        time_limit=spec.time_limit and max(min(spec.time_limit, _CHORE_TIMES[1]), _CHORE_TIMES[0]),
    )
    return job, f"gridjobs/{chore}/{digest(state.store, 8)}/{subject}/{datetime.now(UTC):%F}/{state.turn}"
