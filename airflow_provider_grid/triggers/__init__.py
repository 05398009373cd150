"""What waits in the triggerer. Airflow stores these class paths and their arguments, so both are fixed."""

from airflow_provider_grid.triggers.capacity import GridCapacityTrigger
from airflow_provider_grid.triggers.endings import GridJobEndTrigger
from airflow_provider_grid.triggers.job import GridJobTrigger

__all__ = ["GridCapacityTrigger", "GridJobEndTrigger", "GridJobTrigger"]
