"""The settings of a Grid Engine connection."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from gridjobs.families.batch.command_settings import CommandSettings

_NAME = r"^[\w.*-]+$"


class GridEngineSettings(CommandSettings):
    """How to reach one Grid Engine cluster, and the site's names for what a job asks for."""

    backend_name: ClassVar[str] = "gridengine"
    title: ClassVar[str] = "Grid Engine"
    schemes: ClassVar[tuple[str, ...]] = ("gridengine", "gridengine+ssh")
    example_url: ClassVar[str] = "gridengine+ssh://me@login.example.org"
    implementation: ClassVar[str] = "gridjobs.backends.grid_engine.backend:GridEngineBackend"

    parallel_environment: str = Field("smp", pattern=_NAME, description="The one for several CPUs of one node.")
    multi_node_environment: str | None = Field(
        None, description="The parallel environment for ranks on several nodes; {slots} stands for a node's slots."
    )
    memory_resource: str = Field("h_vmem", pattern=_NAME, description="The resource by which a job asks for memory.")
    gpu_resource: str = Field("gpu", pattern=_NAME, description="The resource by which a job asks for GPUs.")
    gpu_type_resource: str | None = Field(None, pattern=_NAME, description="The resource that names a type of card.")
