"""One job in each of the ways that a task can be set up. A run's conf gives the templated arguments."""

import os
import signal
from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG, TaskDeferred

from airflow_provider_grid.operators import GridJobOperator

FROM_CONF = "conn_id command name memory time_limit partition array queue_timeout replicas key".split()  # noqa: SIM905
RETRY = {"retries": 1, "retry_delay": timedelta(seconds=1)}
# With all scenarios at work on two cores, a worker can take half a minute over its first call.
TIMEOUT = {"execution_timeout": timedelta(minutes=2)}


class DiesAfterSubmit(GridJobOperator):
    def execute(self, context):
        try:
            return super().execute(context)
        except TaskDeferred:
            if context["ti"].try_number == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            raise


class BreaksItsTrigger(GridJobOperator):
    def execute(self, context):
        try:
            return super().execute(context)
        except TaskDeferred as deferral:
            deferral.trigger.arguments["version"] = 99
            raise


SCENES = {
    "deferred": {},
    "deferred_retry": RETRY,
    "deferred_timeout": TIMEOUT,
    "blocking": {"deferrable": False},
    "blocking_retry": {"deferrable": False, **RETRY},
    "blocking_timeout": {"deferrable": False, **TIMEOUT},
    "dies_after_submit": {"operator": DiesAfterSubmit, **RETRY},
    "broken_trigger": {"operator": BreaksItsTrigger, **RETRY},
    "detached": {"wait_for_completion": False},
    "capped": {"log_limit": "1K"},
    "commented": {"deferrable": False, "options": {"slurm": {"comment": "mine"}}},
    "placed": {"probe_timeout": "10m"},
    "resubmit": {"resubmit": True},
    "resubmit_code": {"resubmit": {"exit_codes": [9], "delay": 0}},
    "secret": {"secrets": {"FROM_VARIABLE": "plain_name", "FROM_CONNECTION": "conn:store"}},
    # These queues have triggerers of their own, or none.
    "fragile": {"queue": "fragile"},
    "fragile_timeout": {"queue": "fragile", **TIMEOUT},
    "unwatched": {"queue": "nobody"},
    "pooled": {"pool": "one_slot"},
}

for dag_id, arguments in SCENES.items():
    with DAG(dag_id, render_template_as_native_obj=True, max_active_runs=64):
        arguments.pop("operator", GridJobOperator)(
            task_id="job", **{name: f"{{{{ dag_run.conf.get('{name}') }}}}" for name in FROM_CONF}, **arguments
        )
