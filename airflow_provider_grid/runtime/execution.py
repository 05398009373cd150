"""One visit of a job's task to a worker: gives the life cycle its identity, its store and its way to wait."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from airflow.providers.common.compat.sdk import (
    AirflowFailException,
    AirflowSkipException,
    AirflowTaskTimeout,
    TaskDeferred,
    conf,
)

from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.compat.workers import is_in_dag_test, policy_forbids_retry, running_task
from airflow_provider_grid.connections.address import ClusterAddress
from airflow_provider_grid.connections.secrets import read_secret, read_webhook
from airflow_provider_grid.links import JobLink
from airflow_provider_grid.operators.arguments import RUN_OPTIONS, SECRET_PREFIXES, SPEC_FIELDS
from airflow_provider_grid.operators.description import JobDescription
from airflow_provider_grid.runtime import last_lines
from airflow_provider_grid.runtime.identity import turn_of
from airflow_provider_grid.runtime.lineage import tell_outlets
from airflow_provider_grid.runtime.records import TaskRecord
from airflow_provider_grid.runtime.task import GIVEN_UP, TaskReporter, TaskView
from airflow_provider_grid.triggers.job import GridJobTrigger, extras_of, news_of
from gridjobs import (
    Cause,
    GridError,
    InvalidSettings,
    InvalidSpec,
    JobSpec,
    JobState,
    JobStatus,
    Outcome,
    Rejected,
    Unsupported,
)
from gridjobs.engine import DEFAULT_URL, discard, value_of
from gridjobs.engine.running import (
    ClusterClient,
    Done,
    MemoryStore,
    News,
    RecordStore,
    Run,
    RunOptions,
    Wait,
    block_on,
    cancel_task,
    client_of,
    drive,
    resolve,
    share_notes_on_hosts,
)

# Longer than a cancelled job is waited for.
_ALARM_GRACE_SECONDS = 360


@contextlib.contextmanager
def without_retries() -> Iterator[None]:
    """Fail for good on what another try cannot mend. A connection or a sign-in may be mended by then."""
    try:
        yield
    except (InvalidSpec, Unsupported, Rejected) as error:
        raise AirflowFailException(str(error)) from None


def check_may_defer(cluster: ClusterClient, executor: str | None, ti: Any) -> None:
    """Refuse to hand a job of this host to a triggerer that may be on another."""
    if not cluster.backend.capabilities.same_host or is_in_dag_test(ti):
        return
    # Entries are `name` or `alias:name`, and the first is the default.
    entries = [entry.strip() for entry in (conf.get("core", "executor", fallback=None) or "LocalExecutor").split(",")]
    name = next((entry for entry in entries if executor in (None, *entry.split(":"))), executor or "")
    # Inside its pods, that executor gives the setting as LocalExecutor.
    name = "KubernetesExecutor" if os.environ.get("AIRFLOW_IS_K8S_EXECUTOR_POD") else name
    if name.replace(":", ".").rpartition(".")[2] != "LocalExecutor" and not conf.getboolean(
        "grid", "single_host", fallback=False
    ):
        raise Unsupported(
            f"A local:// job can be watched only from the host that started it, and under {name} the triggerer may "
            "be on another. Give the conn_id of a cluster, or deferrable=False; "
            "or, if all of Airflow runs on one machine, set AIRFLOW__GRID__SINGLE_HOST=True"
        )


class _WorkerReporter(TaskReporter):
    """Also publishes a job's handle as soon as it is submitted."""

    def __init__(self, logger: Any, ti: Any, clusters: Mapping[str, ClusterClient]) -> None:
        super().__init__(logger, ti and TaskView(ti))
        self._ti = ti
        self._clusters = clusters
        self._handle = ""
        self.places: dict[str, str] = {}

    async def changed(self, cluster: str, status: JobStatus) -> None:
        self.places[str(status.handle)] = self._clusters[cluster].settings.url
        if status.handle.refs and (page := self._clusters[cluster].settings.job_url):
            status = replace(status, url=page.replace("{id}", quote(status.handle.id)))
        await super().changed(cluster, status)
        if self._ti and not status.state.ended and str(status.handle) != self._handle:
            self._handle = str(status.handle)
            await off_loop(self._ti.xcom_push, "handle", self._handle)


class Execution:
    def __init__(
        self, operator: JobDescription, context: Mapping[str, Any], event: Mapping[str, Any] | None = None
    ) -> None:
        self._operator = operator
        self._context: Any = context
        # A unit test may call `execute` with no context at all.
        self._ti = ti = running_task(context)
        self._event, self._extras = event, extras_of(event or {})
        self._record = TaskRecord(operator, ti, context, self._extras.get("record")) if ti else None
        self._store: RecordStore = self._record or MemoryStore()
        self._defers = bool(operator.deferrable and ti)
        if ti:
            share_notes_on_hosts()
            # The link is stored as soon as it is known. The worker would store it again after each visit.
            operator.operator_extra_links = [
                link for link in operator.operator_extra_links if not isinstance(link, JobLink)
            ]  # type: ignore[assignment]
        self.outcome: Outcome | None = None
        self.stoppable = False
        self._targets: dict[str, ClusterAddress] = {}
        self._clusters: dict[str, ClusterClient] = {}
        self._secrets: list[str] = []
        self._run: Run | None = None
        self.spec: JobSpec | None = None
        self._reporter = _WorkerReporter(operator.log, self._ti, self._clusters)

    @property
    def places(self) -> Mapping[str, str]:
        """The URL of each job's cluster, by its handle."""
        return self._reporter.places

    def go_on(self) -> Any:
        """Take the task as far as this worker can: to its value, its failure or its next deferral."""
        operator, event = self._operator, self._event
        last_lines.show(operator.log, self._extras.get("last_lines", ()))
        try:
            self.stoppable = True
            with without_retries():
                step = self._step(None if event is None else news_of(event))
            trigger = self._trigger(step) if isinstance(step, Wait) else None
        except BaseException as error:
            self.stoppable = False
            self.clean_up_after(error)
            raise
        finally:
            self.stoppable = False
            operator.job_url = self._reporter.url
            self._close()
        if isinstance(step, Wait):
            raise TaskDeferred(trigger=trigger, method_name="execute_complete")
        return self._conclude(step)

    def _trigger(self, wait: Wait) -> GridJobTrigger:
        trigger = GridJobTrigger.of(wait, self._targets, owned=True, secrets=self._secrets)
        trigger.hand_over(TaskView(self._ti), self._event, self._record.to_carry() if self._record else None)
        if self._is_marked():
            # Airflow would refuse the deferral, so no trigger would cancel the jobs.
            raise AirflowFailException("The task was marked while its job was being submitted")
        return trigger

    def _step(self, news: News | None) -> Wait | Done:
        operator = self._operator
        detach = not operator.wait_for_completion
        if operator.execution_timeout and not detach:
            _postpone_alarm()
        self._connect()
        if news is None and self._targets == {DEFAULT_URL: ClusterAddress()}:
            operator.log.info("No conn_id is given, so the job runs on this machine (local://)")
        for name, cluster in self._clusters.items():
            self._defers &= not cluster.backend.capabilities.same_process
            if operator.backend and not cluster.settings.is_for(operator.backend):
                found = cluster.settings.backend_name
                raise InvalidSettings(f"{type(operator).__name__} is for {operator.backend}, but {name} is {found}")
            if self._defers and not detach:
                check_may_defer(cluster, operator.executor, self._ti)
        self._run = run = Run(
            self._spec(),
            self._clusters,
            self._options(detach),
            self._store,
            turn_of(operator, self._ti),
            self._reporter,
            detach=detach,
        )
        return block_on(run.advance(news) if self._defers else drive(run, should_cancel=_never))

    def _connect(self) -> None:
        self._targets = {target.name: target for target in self._operator.targets()}
        for name, target in self._targets.items():
            if name not in self._clusters:
                self._clusters[name] = client_of(target.cluster())

    def _close(self) -> None:
        discard(self.spec or JobSpec())
        for cluster in self._clusters.values():
            block_on(cluster.close())

    def _with_secrets(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(sources := fields.get("secrets"), Mapping):
            return dict(fields)
        self._secrets += map(str, sources.values())
        values = {name: read_secret(str(source), f"The secret {name}") for name, source in sources.items()}
        return {**fields, "secrets": values}

    def _spec(self) -> JobSpec:
        operator = self._operator
        spec = operator.build_spec(self._with_secrets(operator.given(SPEC_FIELDS)), self._context)
        self.spec = spec = operator.beside_dag(spec)
        # A script's header, a native job or the site's defaults may name the job; else the task does.
        if spec.name is None and not any(_is_named(spec, cluster) for cluster in self._clusters.values()):
            return spec.replace(name=operator.task_id)
        return spec

    def _options(self, detach: bool) -> RunOptions:
        options = self._operator.given(RUN_OPTIONS)
        if str(options.get("webhook")).startswith(SECRET_PREFIXES):
            options["webhook"] = read_webhook(options["webhook"])
        if isinstance(changes := options.get("per_cluster"), Mapping):
            options["per_cluster"] = {name: self._with_secrets(fields) for name, fields in changes.items()}
        return RunOptions(**options, timeout=None if detach else self._operator.task_timeout)

    def _value(self, done: Done) -> Any:
        """The task may have been a function's when its job was submitted and be one no longer, or the reverse."""
        outcome = done.with_values(self._operator.value_reader())
        if done.is_function is None or done.is_function == (self._operator.outcome_key != "return_value"):
            return self._operator.task_value(outcome)
        return value_of(outcome) if done.is_function else outcome.to_dict()

    def _conclude(self, done: Done) -> Any:
        operator, outcome = self._operator, done.outcome
        self.outcome = outcome
        try:
            value = self._value(done)
        except Exception:
            if self._ti and operator.do_xcom_push:
                self._ti.xcom_push(operator.outcome_key, outcome.to_dict())
            codes = operator.skip_on_exit_code
            skips = [codes] if isinstance(codes, int) else list(codes or ())
            exited = outcome.state is JobState.FAILED and outcome.cause is Cause.EXIT_CODE
            bad = [job for job in outcome.jobs if job.handle == outcome.handle]
            items = [job.elements[i] for job in bad if job.elements for i in job.failed_indices]
            # An array is skipped only if none of its elements failed in earnest.
            if exited and outcome.exit_code in skips and all(item.exit_code in skips for item in items):
                raise AirflowSkipException(f"The job ended with exit code {outcome.exit_code}") from None
            raise
        if self._ti and operator.do_xcom_push and operator.outcome_key != "return_value":
            self._ti.xcom_push(operator.outcome_key, outcome.to_dict())
        tell_outlets(operator, self._context, outcome)
        if "\n" in done.message or not operator.wait_for_completion:
            operator.log.info("%s", done.message)
        return value

    def clean_up_after(self, error: BaseException) -> None:
        """Cancel the task's jobs, unless a retry is coming that will find them again."""
        if self._record:
            # SIGKILL follows SIGTERM after five seconds, and a later try learns of the cancel from the cluster.
            self._record.read_only = True
        try:
            if self._retry_follows(error):
                if self._run is not None:
                    self._operator.log.info("Any job that was started is left for the next try")
            elif self._run is not None:
                block_on(self._run.cancel())
            else:
                with contextlib.suppress(Exception):
                    self._connect()
                block_on(cancel_task(self._store, self._clusters, self._reporter))
            if self._record:
                # Airflow makes no callback for a task that a person has marked.
                self._record.tidy()
        except Exception as trouble:
            self._operator.log.warning("Could not finish cleaning up: %s", trouble)
        finally:
            self._close()

    def _is_marked(self) -> bool:
        with contextlib.suppress(Exception):
            return TaskView(self._ti).state() in ("failed", "success", "skipped")
        return False

    def _retry_follows(self, error: BaseException) -> bool:
        ti = self._ti
        if ti is None or isinstance(error, AirflowFailException | AirflowTaskTimeout) or ti.try_number > ti.max_tries:
            return False
        try:
            if policy_forbids_retry(self._operator, error, ti, self._context):
                return False
            # SIGTERM comes both from a person's clear or mark and from an eviction.
            return TaskView(ti).state() not in GIVEN_UP
        except Exception:
            return True


async def _never() -> bool:
    return False


def _is_named(spec: JobSpec, cluster: ClusterClient) -> bool:
    try:
        return spec.script_path is not None or resolve(cluster.backend, spec).name is not None
    except GridError:
        return False


def _postpone_alarm() -> None:
    """Let the life cycle meet `execution_timeout` first, as it cancels and explains. The alarm stays behind it."""
    if left := signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, left + _ALARM_GRACE_SECONDS)
