"""Jobs on Grid Engine."""

from __future__ import annotations

from airflow_provider_grid.operators.job import GridJobOperator


class GridEngineJobOperator(GridJobOperator):
    """`GridJobOperator` whose `conn_id` is required, and must lead to Grid Engine."""

    backend = "gridengine"
