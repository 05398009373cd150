"""A block for each backend, made from its settings model."""

from __future__ import annotations

import abc
import copy
from typing import TYPE_CHECKING, Any, ClassVar

from prefect.blocks.core import Block
from pydantic import ValidationError, create_model

from gridjobs import BlockingCluster, Cluster, InvalidSettings
from gridjobs.engine import DEFAULT_URL, Settings, describe, registry
from gridjobs.engine.running import ClusterClient, client_of, settings_for, stored_settings

# Prefect adds these when it serializes a block.
_PREFECTS_OWN = ("block_type_slug", "_block_document_id", "_block_document_name", "_is_anonymous")


class ClusterBlock(Block, abc.ABC):
    """What the blocks of all backends have in common. Their fields are the settings of `gridjobs.connect`."""

    settings_model: ClassVar[type[Settings]]

    if TYPE_CHECKING:
        url: str

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            # Pydantic's own message would show the values.
            raise InvalidSettings(f"Invalid settings: {describe(error, type(self))}") from None
        if registry.model_for(self.url) is not self.settings_model:
            raise InvalidSettings(f"{type(self).__name__} takes a URL such as {self.settings_model.example_url}")
        settings_for(self.url, **self._given())

    def _given(self) -> dict[str, Any]:
        return given_settings(self.settings_model, dict(self))

    def connect(self) -> Cluster:
        """Return the cluster, as `gridjobs.connect` does."""
        read = stored_settings if self._block_document_id else settings_for
        return Cluster(read(self.url, **self._given()))

    def __gridjobs_client__(self) -> ClusterClient:
        return client_of(self.connect())

    def connect_blocking(self) -> BlockingCluster:
        """Return the cluster, as `gridjobs.connect_blocking` does."""
        return BlockingCluster(self.connect())


def given_settings(model: type[Settings], values: dict[str, Any]) -> dict[str, Any]:
    """Return what a block sets beside its URL. It stores defaults too, which must not override the URL's options."""
    fields = model.model_fields
    return {
        name: value
        for name, value in values.items()
        if name not in ("url", *_PREFECTS_OWN) and (name not in fields or value != fields[name].default)
    }


def _block_for(model: type[Settings]) -> type[ClusterBlock]:
    name = model.__name__.removesuffix("Settings") + "Cluster"
    slug = "grid-" + model.backend_name.replace("_", "-")
    fields: dict[str, Any] = {key: (field.annotation, copy.copy(field)) for key, field in model.model_fields.items()}
    url = fields.pop("url")[1]
    url.examples = [model.example_url]
    if model.example_url == DEFAULT_URL:
        url.default = DEFAULT_URL

    class Described(ClusterBlock, abc.ABC):
        settings_model = model
        _block_type_name = f"Grid: {model.title}"
        _block_type_slug = slug
        _description = f"{model.title}, as a place for gridjobs to run jobs."
        _code_example = (
            "```python\nfrom gridjobs import JobSpec\n"
            f"from prefect_grid import {name}, run_job\n\n"
            f'run_job(JobSpec(command="hostname"), on={name}.load("BLOCK_NAME"))\n```'
        )

    return create_model(name, __base__=Described, __module__="prefect_grid", url=(str, url), **fields)


BLOCKS = {block.__name__: block for block in map(_block_for, registry.installed())}
