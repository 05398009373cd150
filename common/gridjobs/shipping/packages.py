"""Packages for the nodes' platform, fetched at home, each as an archive of its installed files."""

from __future__ import annotations

import asyncio
import os
import re
import tarfile
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from gridjobs.model import digest
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.pins import Pin, Resolution

# They name this machine's paths and indexes.
_OF_THE_INSTALL = ("direct_url.json", "uv_cache.json", "uv_build.json")


def name_of(pin: Pin, platform: str) -> str:
    return re.sub(r"[^\w.+-]", "_", f"{pin.name}-{pin.version}-{digest(f'{pin.mark} {platform}', 16)}")


def environment_of(pins: tuple[Pin, ...], platform: str) -> str:
    return digest(" ".join([platform, *(name_of(pin, platform) for pin in pins)]), 26)


class Fetched:
    """A resolution, installed into a folder of this machine where nothing of it is run."""

    def __init__(self, resolution: Resolution, folder: Path) -> None:
        self._resolution = resolution
        self._folder = folder
        self._prefix = folder / "prefix"
        self._installed: dict[str, Distribution] = {}

    async def install(self, *, runs_here: bool) -> None:
        resolution = self._resolution
        # uv would not notice an edit in a local package.
        afresh = [f"--reinstall-package={pin.name}" for pin in resolution.pins if pin.origin == "local"]
        words = ["pip", "install", "--prefix", str(self._prefix), "--no-editable", *afresh]
        doing = f"fetch them for nodes with Python {resolution.platform}"
        await resolution.source.uv([*words, *resolution.install_options(self._folder)], doing)
        await asyncio.to_thread(self._look, runs_here)

    def _look(self, runs_here: bool) -> None:
        sites = [str(site) for site in self._prefix.glob("lib*/*/site-packages")]
        self._installed = {canonicalize_name(found.name): found for found in distributions(path=sites)}
        pins = {str(canonicalize_name(pin.name)): pin for pin in self._resolution.pins}
        for name in sorted(pins.keys() | self._installed.keys()):
            found, pin = self._installed.get(name), pins.get(name)
            if not (found and pin) or (pin.origin == "index" and found.version != pin.version):
                raise InvalidSpec(f"requirements: {name} was not fetched as it was resolved; has a file just changed?")
            if not runs_here and re.search(r"^Tag: .*-linux_\w+$", found.read_text("WHEEL") or "", re.MULTILINE):
                raise InvalidSpec(
                    f"requirements: {name} has no wheel for nodes with Python {self._resolution.platform}, and what is "
                    "compiled here may not run there; name a wheel, or use the setting install_on_nodes"
                )

    def archive(self, pin: Pin) -> Path:
        """Return a tar.gz with the importable files under `site/`, and the rest as under an environment's top."""
        found, archive = self._installed[canonicalize_name(pin.name)], self._folder / f"{pin.name}.tar.gz"
        site = Path(str(found.locate_file("")))
        with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True, format=tarfile.GNU_FORMAT) as tar:
            for file in found.files or ():
                path = Path(os.path.normpath(site / file))
                inside = "site" / path.relative_to(site) if site in path.parents else path.relative_to(self._prefix)
                if path.name not in _OF_THE_INSTALL and path.is_file():
                    member = tarfile.TarInfo(str(inside))
                    member.size, member.mode = path.stat().st_size, 0o755 if os.access(path, os.X_OK) else 0o644
                    with path.open("rb") as content:
                        tar.addfile(member, content)
        return archive
