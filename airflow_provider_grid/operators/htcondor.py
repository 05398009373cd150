"""Jobs on HTCondor."""

from __future__ import annotations

from airflow_provider_grid.operators.job import GridJobOperator


class HTCondorJobOperator(GridJobOperator):
    """`GridJobOperator` whose `conn_id` is required, and must lead to HTCondor."""

    backend = "htcondor"
