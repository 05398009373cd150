"""Who is asking for a job, as Prefect's context tells it."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import UUID

from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging import get_run_logger
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.hashing import hash_objects

C = TypeVar("C", FlowRunContext, TaskRunContext)
# The subflow runs and task runs that a call is inside, each with the number of its try.
Tries = dict[str, int]


def _nested(context: C | None) -> list[C]:
    """Return a context with those around it in this process, outermost first."""
    found: list[C] = []
    while context is not None:
        found.insert(0, context)
        outer: Any = getattr(context._token, "old_value", None)  # noqa: SLF001 (Prefect's)
        context = outer if isinstance(outer, type(context)) else None
    return found


def retries(later: Tries, earlier: Tries) -> bool:
    """Return whether a call is made by a retry of something that the earlier call was inside."""
    return any(count > earlier.get(run, count) for run, count in later.items())


def origin_of(flow_runs: Sequence[FlowRun]) -> dict[str, str]:
    """Return what a job says on its cluster about the flow runs that it is inside, the outermost first."""
    return {"prefect": "+".join(str(run.id) for run in flow_runs), "run": flow_runs[0].name}


def _stored_tasks(tasks: list[TaskRunContext]) -> Iterator[tuple[str, str | None]]:
    for each in tasks:
        keyed = each.task.result_storage_key or (each.task.cache_policy and each.task.cache_policy != NO_CACHE)
        # The parameters of our own tasks are the job, which has its name already.
        if each.persist_result and keyed and not hasattr(each.task, "map_id"):
            yield each.task.name, hash_objects(each.parameters)


def _subflows(flows: list[FlowRunContext], tasks: list[TaskRunContext]) -> Iterator[tuple[str, UUID]]:
    in_tasks = {each.task_run.flow_run_id for each in tasks}
    for parent, each in itertools.pairwise(flows):
        stand_in = each.flow_run and each.flow_run.parent_task_run_id
        if each.flow and stand_in and parent.flow_run and parent.flow_run.id not in in_tasks:
            yield each.flow.name, stand_in


@dataclass(frozen=True, kw_only=True)
class Caller:
    """Jobs belong to the outermost flow run, as a retry gives new ids to the subflows and tasks within it."""

    # The outermost flow run's context, or outside any flow the outermost task run's.
    root: FlowRunContext | TaskRunContext | None
    root_id: UUID | None
    flow_run_ids: tuple[UUID, ...]
    task_run_id: UUID | None
    # Marks one pass through the flow's body.
    pass_id: str
    # How often the flow run has been tried, and resumed. Waking from a deferred wait is neither.
    run_count: int
    resumes: int
    tries: Tries
    # Whether other processes may be running tasks of the same flow run.
    distributed: bool
    # Whether the call is in the outermost flow of a deployment, which a worker can start again.
    deployed: bool
    # Of the flow runs around the call that are in this process, by their ids.
    task_runners: dict[UUID, Any]
    # What is around the call that Prefect will not run again once it has completed: tasks with a digest of their
    # parameters, and subflows with the task runs that stand for them.
    stored_tasks: tuple[tuple[str, str | None], ...]
    subflows: tuple[tuple[str, UUID], ...]
    # The same for the tasks of one `.map`, and empty for any other.
    map_id: str
    label: str
    origin: dict[str, str] | None
    logger: Any

    @classmethod
    def current(cls) -> Caller:
        flows, tasks = _nested(FlowRunContext.get()), _nested(TaskRunContext.get())
        flow_runs = [context.flow_run for context in flows if context.flow_run]
        task_runs = [context.task_run for context in tasks]
        root = flow_runs[0] if flow_runs else None
        map_id = getattr(tasks[-1].task, "map_id", "") if tasks else ""
        label = "/".join(run.name for runs in (flow_runs[-1:], task_runs[-1:]) for run in runs)
        return cls(
            root=flows[0] if root else tasks[0] if tasks else None,
            root_id=root.id if root else task_runs[0].id if task_runs else None,
            flow_run_ids=tuple(run.id for run in flow_runs),
            task_run_id=task_runs[-1].id if task_runs else None,
            pass_id=str(root.state_id) if root else "",
            run_count=root.run_count if root else 0,
            resumes=len(root.empirical_policy.pause_keys or ()) if root else 0,
            tries={str(run.id): run.run_count for runs in (flow_runs[1:], task_runs) for run in runs},
            distributed=bool(root)
            and any(flow.detached or not isinstance(flow.task_runner, ThreadPoolTaskRunner) for flow in flows),
            deployed=len(flow_runs) == 1 and flow_runs[0].deployment_id is not None,
            task_runners={flow.flow_run.id: flow.task_runner for flow in flows if flow.flow_run and not flow.detached},
            stored_tasks=tuple(_stored_tasks(tasks)),
            subflows=tuple(_subflows(flows, tasks)),
            map_id=map_id,
            # The names of a map's task runs have too few digits to be all different.
            label=f"{label} ({task_runs[-1].id})" if map_id else label,
            origin=origin_of(flow_runs) if root else None,
            logger=get_run_logger() if flow_runs or task_runs else logging.getLogger("gridjobs"),
        )

    @property
    def pooled(self) -> bool:
        """Whether the call is in a process that runs tasks for a flow elsewhere."""
        return bool(self.flow_run_ids) and self.flow_run_ids[0] not in self.task_runners

    def try_id(self, stored: str | None) -> str:
        """Return the life cycle's name for this try.

        It never goes back: a flow that wakes counts its tasks' tries from 1 again, and those are not new tries.
        """
        own = (self.run_count, self.resumes, *self.tries.values())
        return ".".join(map(str, max(own, tuple(map(int, stored.split("."))) if stored else ())))
