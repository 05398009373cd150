"""The settings of a Kubernetes connection, and those of them that a job's options can override."""

from __future__ import annotations

import posixpath
import re
from typing import Any, ClassVar, Literal, Self
from urllib.parse import unquote

from pydantic import Field, field_validator, model_validator

from gridjobs.backend import Settings
from gridjobs.backend.settings import JsonObject
from gridjobs.model import Checked, SecondsField


class PodOptions(Checked):
    error_title: ClassVar[str] = "Invalid options for kubernetes"

    volumes: JsonObject = Field({}, description="For each folder in the pod, a claim's name or a volume's source.")
    node_selector: JsonObject = Field({}, description="Labels that a job's node must have.")
    service_account: str | None = Field(None, description="The account that pods run under.")
    pod_template: JsonObject = Field({}, description="Merged into each Job's. Our container is called job.")
    gpu_resource: str = Field("nvidia.com/gpu", description="The resource by which a job asks for GPUs.")
    gpu_type_label: str = Field("nvidia.com/gpu.product", description="The label of a node that names its cards.")

    @field_validator("volumes")
    @classmethod
    def _check_volumes(cls, volumes: dict[str, Any]) -> dict[str, Any]:
        if not all(path.startswith("/") and isinstance(source, str | dict) for path, source in volumes.items()):
            raise ValueError("write them like {'/data': 'my-claim', '/refs': {'nfs': {'server': ..., 'path': ...}}}")
        return volumes

    def is_on_a_volume(self, folder: str) -> bool:
        return any(f"{posixpath.normpath(folder)}/".startswith(f"{path.rstrip('/')}/") for path in self.volumes)


class KubernetesSettings(PodOptions, Settings):
    """One namespace of a Kubernetes cluster."""

    error_type = Settings.error_type
    error_title: ClassVar[str] = Settings.error_title
    backend_name: ClassVar[str] = "kubernetes"
    title: ClassVar[str] = "Kubernetes"
    schemes: ClassVar[tuple[str, ...]] = ("kubernetes",)
    example_url: ClassVar[str] = "kubernetes://my-context/my-namespace"
    implementation: ClassVar[str] = "gridjobs.backends.kubernetes.backend:KubernetesBackend"

    kubeconfig: str | None = Field(None, description="The default is KUBECONFIG, ~/.kube/config or the pod's account.")
    files: Literal["local"] | None = Field(None, description="local: scratch is on a volume that is mounted here too.")
    keep_for: SecondsField = Field(7 * 86400, description="Seconds for which an ended Job, its log and its key stay.")

    @model_validator(mode="before")
    @classmethod
    def _check_context(cls, given: Any) -> Any:
        if isinstance(given, dict) and re.match(r"kubernetes://[^/?]*:", str(given.get("url"))):
            raise ValueError("in a context's name, write : as %3A and / as %2F")
        return given

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if not re.fullmatch(r"[a-z0-9-]{0,63}", self.namespace):
            raise ValueError(f"{self.namespace!r} is not a namespace; write the URL like {self.example_url}")
        if self.keep_for < 60:
            raise ValueError("keep_for must be at least 60 seconds, as a job's result goes with it")
        for folder in filter(None, (self.scratch or "/", self.store)) if self.files else ():
            if not (self.scratch and self.is_on_a_volume(folder)):
                raise ValueError("files=local needs scratch, and any store, to be on one of the volumes")
        return self

    @property
    def context(self) -> str:
        return unquote(self.address.netloc)

    @property
    def namespace(self) -> str:
        return self.address.path.strip("/")

    @property
    def extra(self) -> str:
        return "kubernetes"
