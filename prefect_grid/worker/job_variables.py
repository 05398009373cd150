"""A work pool's job variables, and the job that they make of a flow run."""

from __future__ import annotations

import functools
import operator
import re
from typing import TYPE_CHECKING, Any

from prefect.settings import get_current_settings
from prefect.workers.base import BaseJobConfiguration, BaseVariables
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from gridjobs import InvalidSettings, JobSpec, Unsupported
from gridjobs.engine import DEFAULT_URL
from gridjobs.engine.running import ClusterClient
from prefect_grid.blocks import BLOCKS
from prefect_grid.runtime.clusters import place_of, settings_in
from prefect_grid.server.api import Server

if TYPE_CHECKING:
    AnyBlock = Any
else:
    AnyBlock = functools.reduce(operator.or_, BLOCKS.values())

# Settings that describe the worker's own machine, or a server that shares its profile.
_NOT_FOR_JOBS = re.compile(
    r"PREFECT_(HOME|PROFILES?(_PATH)?|(SERVER|WORKER|UI|API_DATABASE|API_SERVICES)_(?!URL).*|.*_(PATH|FILE))"
)
_SECRET = re.compile(r"PREFECT_.*(KEY|AUTH_STRING|PASSWORD|SECRET|TOKEN|CUSTOM_HEADERS)")
# What the base class adds to a job's labels. Few clusters would take their names.
_PREFECTS_LABELS = "prefect.io/"
# Only Prefect may start a run again. A job that Slurm requeued would hide why it ended, or run beside Prefect's own.
_HEADERS = {"slurm": "#SBATCH --no-requeue\n"}


class _Fields(BaseModel):
    setup: str | list[str] | None = Field(
        None, description="Shell lines that run first, such as `module load python` or `. ~/venv/bin/activate`."
    )
    workdir: str | None = Field(
        None, description="The folder in which the job runs. The default is a new one under the cluster's `scratch`."
    )
    image: str | None = Field(None, description="A container image that has Prefect and the flow's dependencies.")
    cpus: int | None = Field(None, title="CPUs", description="CPUs for each task.")
    memory: str | None = Field(None, description="Memory for each task, such as 8G.")
    gpus: int | None = Field(None, title="GPUs", description="GPUs for each task.")
    gpu_type: str | None = Field(None, title="GPU Type", description="The kind of GPU, such as A100.")
    disk: str | None = Field(None, description="Scratch space for each task, such as 100G.")
    tasks: int | None = Field(None, description="Tasks to allocate. The flow itself runs once.")
    nodes: int | None = Field(None, description="Machines to allocate. The flow itself runs on the first.")
    time_limit: str | None = Field(None, description="The longest that the job may run, such as 90m or 1-12:00:00.")
    partition: str | None = Field(None, description="The partition or pool.")
    account: str | None = Field(None, description="Who pays.")
    spot: bool | None = Field(None, description="Whether to use capacity that may be preempted.")
    inputs: list[str] | dict[str, str] | None = Field(None, description="Files or URLs to stage before the flow runs.")
    outputs: list[str] | dict[str, str] | None = Field(None, description="Files to stage once the flow has run.")
    code: str | list[str] | None = Field(None, description="Folders or files of the worker's to send with the job.")
    requirements: str | list[str] | None = Field(
        None, description="The job's packages, with Prefect among them: a list, or a file such as uv.lock."
    )
    options: dict[str, dict[str, Any]] | None = Field(
        None, description='Native settings by backend, such as {"slurm": {"qos": "high"}}.'
    )


class GridVariables(_Fields, BaseVariables):
    cluster: str | AnyBlock = Field(
        DEFAULT_URL, description="The cluster's URL, a profile on the worker, or a cluster block."
    )
    secrets: dict[str, str] | None = Field(
        None, description="Variables to keep out of scripts and logs; write {{ prefect.blocks.secret.NAME }} as values."
    )
    queue_timeout: str | float | None = Field(None, description="Crash the run if its job is queued for this long.")


class GridJobConfiguration(_Fields, BaseJobConfiguration):
    model_config = ConfigDict(hide_input_in_errors=True)

    # A reference to a block arrives as the block's data.
    cluster: str | dict[str, Any] = Field(DEFAULT_URL, repr=False)
    secrets: dict[str, SecretStr] | None = None
    queue_timeout: str | float | None = None

    @classmethod
    def _base_environment(cls) -> dict[str, str]:
        settings = get_current_settings().to_environment_variables(exclude_unset=True)
        return {name: value for name, value in settings.items() if not _NOT_FOR_JOBS.fullmatch(name)}

    @property
    def reschedules(self) -> bool:
        """Whether a run whose job is preempted is to be queued again."""
        return (self.env.get("PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR") or "").lower() == "reschedule"

    async def connect(self, server: Server) -> ClusterClient:
        if isinstance(self.cluster, str):
            return (await place_of(self.cluster, server)).cluster
        if "url" not in self.cluster:
            raise InvalidSettings("The job variable `cluster` takes a URL or a cluster block")
        return ClusterClient(settings_in(self.cluster))

    def spec_for(self, cluster: ClusterClient) -> JobSpec:
        """Return the job that runs the flow. Call `prepare_for_flow_run` first."""
        can, variables = cluster.backend.capabilities.fields, self.env.items()
        secret = {name: value for name, value in variables if _SECRET.fullmatch(name)}
        if secret and "secrets" not in can:
            raise Unsupported(
                f"{cluster.settings.title} cannot keep {', '.join(secret)} secret, so flow runs cannot be sent there; "
                "run the flow elsewhere, and its jobs with run_job"
            )
        secrets = secret | (self.secrets or {})
        command = f"exec {self.command}" if self.command == self._base_flow_run_command() else self.command
        header = _HEADERS.get(cluster.settings.backend_name, "")
        return JobSpec(
            # Forms leave an emptied box as "".
            **{name: getattr(self, name) for name in _Fields.model_fields if getattr(self, name) != ""},
            script=f'#!/bin/sh\n{header}[ "${{GRID_RANK:-0}}" = 0 ] || exit 0\n{command}\n',
            name=self.name if "name" in can else None,
            labels={name: value for name, value in self.labels.items() if not name.startswith(_PREFECTS_LABELS)},
            env={name: value for name, value in variables if name not in secrets},
            secrets=secrets,
        )
