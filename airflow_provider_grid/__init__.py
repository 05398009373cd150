"""Cluster jobs as Airflow tasks. See docs/guides/airflow.md."""
