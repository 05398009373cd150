"""Waits for a job that this task does not own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, PokeReturnValue

from airflow_provider_grid.compat.database import TaskKey, write_xcom
from airflow_provider_grid.compat.operators import LINKS_ARE_READ_LATER
from airflow_provider_grid.links import LINK_KEY, JobLink
from airflow_provider_grid.operators.control import check_job, find_job
from airflow_provider_grid.sensors.base import GridSensor
from gridjobs import InvalidSpec, JobState, JobStatus, Outcome
from gridjobs.engine import suggest

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context
    from airflow.triggers.base import BaseTrigger

    from gridjobs import BlockingCluster


class GridJobSensor(GridSensor):
    """Succeeds once the job is in one of the states `until`, and fails if it ends in another. Returns its outcome."""

    template_fields: Sequence[str] = ("conn_id", "on", "handle", "job_id")
    operator_extra_links = (JobLink(),)
    job_url = ""

    def __init__(
        self,
        *,
        handle: Any = None,
        job_id: str | int | None = None,
        until: str | Sequence[str] = "succeeded",
        secrets: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.handle = handle
        self.job_id = job_id
        self.until = [until] if isinstance(until, str) else list(until)
        # As the job's own task names them; here they are only masked in its output.
        self.secrets = dict(secrets or {})
        check_job(handle, job_id)
        for state in set(self.until or [""]) - set(JobState):
            raise InvalidSpec(f"No state is called {state!r}; {suggest(str(state), map(str, JobState))}")

    def look(self, cluster: BlockingCluster, context: Context) -> PokeReturnValue:
        self.handle, self.job_id = str(find_job(cluster, self.handle, self.job_id)), None
        return self._judge(cluster, cluster.status(self.handle), context)

    def trigger(self, cluster: BlockingCluster) -> BaseTrigger:
        from airflow_provider_grid.connections.address import ClusterAddress
        from airflow_provider_grid.triggers import GridJobTrigger
        from gridjobs.engine.running import Wait, Watched

        target, handle = ClusterAddress(self.conn_id, on=self.on), find_job(cluster, self.handle, self.job_id)
        job = Watched(cluster=target.name, handle=handle, wake_on=tuple(map(JobState, self.until)))
        return GridJobTrigger.of(Wait(jobs=(job,)), {target.name: target}, owned=False, secrets=self.secrets.values())

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        from airflow_provider_grid.runtime import last_lines
        from airflow_provider_grid.triggers.job import extras_of, news_of

        last_lines.show(self.log, extras_of(event).get("last_lines", ()))
        with self.connected() as cluster:
            return self._judge(cluster, news_of(event).statuses[0], context).xcom_value

    def _judge(self, cluster: BlockingCluster, status: JobStatus, context: Context) -> PokeReturnValue:
        from airflow_provider_grid.connections.secrets import read_secret
        from gridjobs.engine.running import Reporter, account_of, block_on, client_of, happened

        self.job_url = status.url or ""
        if LINKS_ARE_READ_LATER and self.job_url and "ti" in context:
            write_xcom(TaskKey.of(context["ti"]), LINK_KEY, self.job_url)
        self.log.info("Job %s %s", status.handle.id, happened(status))
        reached = status.state in self.until
        if not status.state.ended:
            outcome = Outcome(state=status.state, handle=status.handle, reason=status.reason, jobs=(status,))
            return PokeReturnValue(reached, outcome.to_dict())
        hidden = [read_secret(source, f"The secret {name}") for name, source in self.secrets.items()]
        done = block_on(account_of(client_of(cluster), status, Reporter(self.log, hidden)))
        state = done.outcome.state
        # A short job may run between two looks.
        if state in self.until or (state is JobState.SUCCEEDED and {"queued", "running"} & set(self.until)):
            return PokeReturnValue(True, done.outcome.to_dict())
        if self.do_xcom_push and "ti" in context:
            context["ti"].xcom_push("return_value", done.outcome.to_dict())
        # An ended job stays so, and another try would only see the same.
        raise AirflowFailException(f"Waited for the state {' or '.join(self.until)}. {done.message}")
