"""Run a job on a cluster: started once, never orphaned, and cheap to wait for.

Names load on first use, so that a DAG file or a local job's supervisor pays only for what it touches.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gridjobs.client.blocking import BlockingCluster, connect_blocking
    from gridjobs.client.cluster import Cluster, connect
    from gridjobs.lifecycle.policy import Checkpoint, Resubmit
    from gridjobs.lifecycle.standalone import arun, run
    from gridjobs.model.capacity import Capacity, Estimate, Pool
    from gridjobs.model.errors import (
        AuthError,
        GridError,
        InvalidSettings,
        InvalidSpec,
        JobFailed,
        JobNotFound,
        Rejected,
        Unavailable,
        Unsupported,
    )
    from gridjobs.model.handle import JobHandle
    from gridjobs.model.outcome import Outcome
    from gridjobs.model.spec import JobSpec
    from gridjobs.model.status import Cause, ElementStatus, JobState, JobStatus, Usage
    from gridjobs.placement.plan import Candidate, Plan
    from gridjobs.placement.planner import place

__all__ = [
    "AuthError",
    "BlockingCluster",
    "Candidate",
    "Capacity",
    "Cause",
    "Checkpoint",
    "Cluster",
    "ElementStatus",
    "Estimate",
    "GridError",
    "InvalidSettings",
    "InvalidSpec",
    "JobFailed",
    "JobHandle",
    "JobNotFound",
    "JobSpec",
    "JobState",
    "JobStatus",
    "Outcome",
    "Plan",
    "Pool",
    "Rejected",
    "Resubmit",
    "Unavailable",
    "Unsupported",
    "Usage",
    "arun",
    "connect",
    "connect_blocking",
    "place",
    "run",
]

_MODULES = {
    "client.blocking": "BlockingCluster connect_blocking",
    "client.cluster": "Cluster connect",
    "lifecycle.policy": "Checkpoint Resubmit",
    "lifecycle.standalone": "arun run",
    "model.capacity": "Capacity Estimate Pool",
    "model.errors": "AuthError GridError InvalidSettings InvalidSpec JobFailed JobNotFound Rejected Unavailable Unsupported",  # noqa: E501
    "model.handle": "JobHandle",
    "model.outcome": "Outcome",
    "model.spec": "JobSpec",
    "model.status": "Cause ElementStatus JobState JobStatus Usage",
    "placement.plan": "Candidate Plan",
    "placement.planner": "place",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"gridjobs.{module}"), name)
                return value
        raise AttributeError(f"module 'gridjobs' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
