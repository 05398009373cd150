"""Modules whose text is sent to the node. They run on Python 3.8 or later, and import nothing of ours."""

import functools
from importlib import resources


@functools.cache
def text_of(module: str) -> str:
    return resources.files(__name__).joinpath(f"{module}.py").read_text("utf-8")
