"""Refuses a function that uses a module which its job is sure to lack."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import packages_distributions

from packaging.utils import canonicalize_name

from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.calls import call_in
from gridjobs.shipping.pins import Pin
from gridjobs.shipping.snapshot import Snapshot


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
                raise InvalidSpec(f"The function uses the module {name}, but `code` does not hold {file}")
        elif pins is not None and (code or not spec.code) and (homes := _distributions().get(top)):
            # A variant, such as psycopg2-binary for psycopg2, has the same module.
            stems = {str(canonicalize_name(home)).partition("-")[0] for home in homes}
            if not any(pin.startswith(tuple(stems)) for pin in pinned):
                raise InvalidSpec(f"The function uses the module {name}, but `requirements` do not bring {homes[0]}")
