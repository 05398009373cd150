"""Imported once by the process that workers are forked from: it does what each would spend its first second on."""

import gc
import importlib

import pydantic

from gridjobs.backend import registry

for name in ("tests.soak.lives", "httpcore", "anyio._backends._asyncio"):
    importlib.import_module(name)
for settings in registry.installed():
    importlib.import_module(settings.implementation.partition(":")[0])

models = [pydantic.BaseModel]
for model in models:
    models += model.__subclasses__()
    if model.__module__.startswith("gridjobs."):
        model.model_rebuild()

gc.freeze()
