"""Settings of `local://`."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path
from typing import ClassVar, Self
from urllib.parse import unquote

import platformdirs
from pydantic import Field, model_validator

from gridjobs.backend import Settings
from gridjobs.model import SecondsField, SizeField, digest

STATE_VARIABLE = "GRIDJOBS_LOCAL_STATE"


class LocalSettings(Settings):
    backend_name: ClassVar[str] = "local"
    title: ClassVar[str] = "This machine"
    schemes: ClassVar[tuple[str, ...]] = ("local",)
    example_url: ClassVar[str] = "local://"
    implementation: ClassVar[str] = "gridjobs.backends.local.backend:LocalBackend"

    cpus: int | None = Field(None, ge=1, description="CPUs that jobs may use together; by default all there are.")
    memory: SizeField | None = Field(None, description="Memory that jobs may ask for together; by default all.")
    gpus: int | None = Field(None, ge=0, le=1024, description="GPUs that jobs may use; by default those detected.")
    gpu_type: str | None = Field(None, description="The kind of GPU; by default the one detected.")
    lenient: bool = Field(False, description="Run a cluster's spec here, logging what is passed over or cut down.")
    kill_after: SecondsField = Field(10, description="Seconds between SIGTERM and SIGKILL when a job is stopped.")
    keep_for: SecondsField = Field(14 * 86400, description="Seconds for which an ended job and its output are kept.")

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if self.address.netloc or self.address.fragment:
            raise ValueError("write local://, or local:///absolute/path with three slashes to choose the state folder")
        return self

    @property
    def state_folder(self) -> Path:
        if chosen := unquote(self.address.path) or os.environ.get(STATE_VARIABLE):
            return Path(chosen).expanduser().absolute()
        # Linux hosts often share one home folder. A Mac does not, and its name changes with the network.
        return platformdirs.user_state_path("gridjobs") / ("local" if sys.platform == "darwin" else platform.node())

    def identity(self) -> str:
        return digest(f"{super().identity()}{self.state_folder!r}", 32)

    def queue_mark(self) -> str:
        return digest(f"{self.backend_name} {self.state_folder}", 8)

    def own_folders(self) -> list[str]:
        return [*super().own_folders(), str(self.state_folder)]
