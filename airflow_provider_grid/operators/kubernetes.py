"""Jobs on Kubernetes."""

from __future__ import annotations

from airflow_provider_grid.operators.job import GridJobOperator


class KubernetesJobOperator(GridJobOperator):
    """`GridJobOperator` whose `conn_id` is required, and must lead to Kubernetes."""

    backend = "kubernetes"
