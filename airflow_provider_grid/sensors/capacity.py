"""Waits for free capacity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import PokeReturnValue

from airflow_provider_grid.operators.arguments import as_meant, check_arguments
from airflow_provider_grid.sensors.base import GridSensor
from gridjobs import InvalidSpec, JobSpec, Rejected, Unsupported

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context
    from airflow.triggers.base import BaseTrigger

    from gridjobs import BlockingCluster

_FIELDS = ("cpus", "memory", "gpus", "gpu_type", "tasks", "nodes", "partition")


class GridCapacitySensor(GridSensor):
    """Succeeds once `jobs` jobs of the given size could start, and returns how many could. It reserves nothing."""

    template_fields: Sequence[str] = ("conn_id", "on", *_FIELDS)

    def __init__(
        self,
        *,
        jobs: int = 1,
        cpus: int | str | None = None,
        memory: str | None = None,
        gpus: int | str | None = None,
        gpu_type: str | None = None,
        tasks: int | str | None = None,
        nodes: int | str | None = None,
        partition: str | None = None,
        **kwargs: Any,
    ) -> None:
        given = dict(locals())
        super().__init__(**kwargs)
        self.jobs = jobs
        self._given = {field: given[field] for field in _FIELDS}
        for field in _FIELDS:
            setattr(self, field, given[field])
        check_arguments(self.task_id, given)
        if not isinstance(jobs, int) or jobs < 1:
            raise InvalidSpec(f"Task {self.task_id!r}: jobs must be a number from 1 up")

    def _spec(self, cluster: BlockingCluster) -> JobSpec:
        from gridjobs.engine.running import client_of

        defaults = {name: value for name, value in client_of(cluster).settings.defaults.items() if name in _FIELDS}
        return JobSpec(**{name: as_meant(name, self._given[name], getattr(self, name)) for name in _FIELDS}).over(
            defaults
        )

    def look(self, cluster: BlockingCluster, context: Context) -> PokeReturnValue:
        spec, capacity = self._spec(cluster), cluster.capacity()
        if why := capacity.misfit(spec):
            raise Rejected(f"There will never be room: the cluster {why}")
        if (room := capacity.room_for(spec)) is None:
            raise Unsupported("The cluster does not say what is free, so there is nothing to wait for")
        self.log.info("There is room for %d such jobs, and %d are wanted", room, self.jobs)
        return PokeReturnValue(room >= self.jobs, room)

    def trigger(self, cluster: BlockingCluster) -> BaseTrigger:
        from airflow_provider_grid.connections.address import ClusterAddress
        from airflow_provider_grid.triggers import GridCapacityTrigger

        target, spec = ClusterAddress(self.conn_id, on=self.on).to_dict(), self._spec(cluster).to_dict()
        return GridCapacityTrigger(target=target, spec=spec, jobs=self.jobs, interval=max(self.poke_interval, 1))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        self.log.info("There is room for %d such jobs", event["room"])
        return event["room"]
