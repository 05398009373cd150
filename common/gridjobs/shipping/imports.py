"""Tells of a module that a function's job is sure to lack, or to find otherwise than it is here."""

from __future__ import annotations

import functools
import linecache
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import packages_distributions
from types import ModuleType
from typing import Any

from packaging.utils import canonicalize_name

from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping import uses
from gridjobs.shipping.calls import call_in
from gridjobs.shipping.pins import Pin
from gridjobs.shipping.snapshot import Snapshot

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=32)
def _attributes_set_in(text: str) -> list[list[str]]:
    return list(uses.attributes_set_in(text))


@functools.cache
def _warn_once(file: str, target: str, module: str) -> None:
    log.warning(
        "%s sets %s, but a node imports %s anew and will not see that; set it in the function", file, target, module
    )


def warn_of_changed_modules(home: Mapping[str, Any]) -> None:
    """Only of the user's own modules, as a library's settings are mostly meant for this machine."""
    for names in (home, vars(sys.modules["__main__"])):
        file = names.get("__file__") or ""
        for parts in _attributes_set_in("".join(linecache.getlines(file))):
            owner = names.get(parts[0])
            module = owner if isinstance(owner, ModuleType) else sys.modules.get(getattr(owner, "__module__", ""))
            place = getattr(module, "__file__", None) or file
            if module and place != file and not is_installed(place) and not is_installed(file):
                _warn_once(file, ".".join(parts), module.__name__)


def is_installed(file: str) -> bool:
    return "-packages/" in file or file.startswith(os.path.dirname(os.__file__))


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return packages_distributions()


def check(spec: JobSpec, code: Snapshot | None, pins: Sequence[Pin] | None) -> None:
    """`code` and `pins` are None where they are not known. With `setup` and the like, anything may be there."""
    call = call_in(spec)
    if not call or spec.setup or spec.workdir or "PYTHONPATH" in spec.env:
        return
    pinned = {str(canonicalize_name(pin.name)) for pin in pins or ()}
    has_own_packages = any(pin.origin != "index" for pin in pins or ())
    for name in call.get("modules", ()):
        top = name.partition(".")[0]
        file = os.path.realpath(getattr(sys.modules.get(name), "__file__", None) or "/")
        is_brought = any(os.path.basename(inside).removesuffix(".py") == top for inside in spec.inputs)
        if top in sys.stdlib_module_names or file == "/" or is_brought or canonicalize_name(top) in pinned:
            continue
        if code and (
            file in code.sources or any(path.endswith((f"/{top}.py", f"/{top}/__init__.py")) for path in code.sources)
        ):
            continue
        if "-packages/" not in file:
            if code and not spec.image and (pins is not None or not spec.requirements) and not has_own_packages:
                raise InvalidSpec(
                    f"The function uses the module {name}, but `code` does not hold {file}; "
                    "is it outside, or named in .gitignore?"
                )
        elif pins is not None and (code or not spec.code) and (homes := _distributions().get(top)):
            # A variant, such as psycopg2-binary for psycopg2, has the same module.
            stems = {str(canonicalize_name(home)).partition("-")[0] for home in homes}
            if not any(pin.startswith(tuple(stems)) for pin in pinned):
                raise InvalidSpec(f"The function uses the module {name}, but `requirements` do not bring {homes[0]}")
