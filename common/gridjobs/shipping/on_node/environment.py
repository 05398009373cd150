"""Probes a node, builds an environment into one archive, and unpacks that for a job.

No file is locked, as shared disks may refuse that: all is made under a private name and published by a rename.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Iterator

_SITE = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
_LIST = "gridjobs-files.json"
_UNUSED_SECONDS = 30 * 86400
_SILENT_SECONDS = 20


def probe() -> str:
    """Return the platform as the setting of that name has it."""
    if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit(f"gridjobs: requirements need an ordinary CPython, and {sys.executable} is none")
    try:
        system = "glibc" + (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1]
    except (ValueError, OSError, IndexError):
        system = "macos" if sys.platform == "darwin" else "musl"
    machine = platform.machine().replace("arm64", "aarch64")
    return f"{sys.version_info[0]}.{sys.version_info[1]}-{machine}-{system}"


def _check_platform(plan: dict[str, Any]) -> None:
    def parts(text: str) -> tuple[list[str], list[int]]:
        head, _, release = text.partition("glibc")
        return head.split("-"), [int(number) for number in release.split(".") if number]

    (has, has_libc), (needs, needs_libc) = parts(probe()), parts(plan["platform"])
    if has != needs or has_libc < needs_libc:
        with contextlib.suppress(OSError):
            os.remove(plan["probed"])
        sys.exit(
            f"gridjobs: the packages are for {plan['platform']}, but {platform.node()} has {probe()}. The next try "
            "probes anew; if the nodes differ, name a partition, or their oldest platform in the setting `platform`"
        )


def _extract(archive: str, folder: Path) -> None:
    if os.stat(archive).st_uid not in (os.getuid(), 0):
        sys.exit(f"gridjobs: {archive} belongs to another user, so it is not used")
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(folder)


def _install(plan: dict[str, Any], folder: Path) -> None:
    """Take the pins from the index that this node reaches."""
    options = ["install", "--quiet", "--no-deps", "--target", str(folder / "site"), *plan["install"]]
    if uv := shutil.which("uv"):
        command = [uv, "pip", *options, "--python", sys.executable]
    elif subprocess.run([sys.executable, "-m", "pip", "--version"], capture_output=True).returncode == 0:
        command = [sys.executable, "-m", "pip", *options, "--disable-pip-version-check"]
    else:
        sys.exit(f"gridjobs: to install on the node, it needs uv on its PATH, or pip in {sys.executable}")
    if plan["install"] and subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("gridjobs: the requirements could not be installed on the node")
    if (folder / "site" / "bin").is_dir():
        (folder / "site" / "bin").rename(folder / "bin")


def _fill(plan: dict[str, Any], folder: Path) -> None:
    if "install" in plan:
        _install(plan, folder)
    for package in plan.get("packages", ()):
        if not os.path.exists(package):
            sys.exit(f"gridjobs: {package} has been deleted since the submit; the next try sends it again")
        try:
            _extract(package, folder)
        except (tarfile.TarError, EOFError) as error:
            os.remove(package)
            sys.exit(f"gridjobs: {package} was damaged ({error}); the next try sends it again")
    (folder / "site").mkdir(exist_ok=True)
    (folder / _SITE).parent.mkdir(parents=True, exist_ok=True)
    (folder / "site").rename(folder / _SITE)
    for script in folder.glob("bin/*"):
        data = script.read_bytes() if script.is_file() else b""
        lines = data.split(b"\n", 3 if data.startswith(b"#!/bin/sh\n'''exec'") else 1)
        if data.startswith(b"#!") and b"python" in b"".join(lines[:-1]):
            script.write_bytes(b"#!/usr/bin/env python\n" + lines[-1])
    if plan.get("archive"):
        options = ["-qq", "-f", "--invalidation-mode", "unchecked-hash", "-x", "/tests?/", str(folder / _SITE)]
        subprocess.run([sys.executable, "-I", "-m", "compileall", *options], capture_output=True)
    files = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    (folder / _LIST).write_text(json.dumps(files))


def _publish(folder: Path, archive: str) -> None:
    os.makedirs(os.path.dirname(archive), exist_ok=True)
    draft = f"{archive}.{os.urandom(4).hex()}.part"
    try:
        with tarfile.open(draft, "w", format=tarfile.GNU_FORMAT) as tar:
            tar.add(folder, ".")
        os.replace(draft, archive)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def _is_whole(folder: Path) -> bool:
    """Sites purge file by file, and an import would notice that too late or not at all."""
    try:
        files = json.loads((folder / _LIST).read_text())
        intact = all(os.stat(f"{folder}/{path}").st_size == size for path, size in files.items())
        is_mine = os.path.realpath(folder / "bin" / "python") == os.path.realpath(sys.executable)
        return intact and is_mine and (folder / "pyvenv.cfg").exists()
    except (OSError, ValueError):
        return False


def _make(plan: dict[str, Any], folder: Path) -> None:
    archive = plan.get("archive", "")
    with contextlib.suppress(FileNotFoundError, tarfile.TarError, EOFError):
        _extract(archive, folder)
        _link(folder)
    if not _is_whole(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        _fill(plan, folder)
        if archive:
            _publish(folder, archive)
        _link(folder)


def _link(folder: Path) -> None:
    """Make it a virtual environment of this node's Python, which works under any name of its folder."""
    base = os.path.realpath(sys.executable)
    (folder / "bin").mkdir(exist_ok=True)
    for name in ("python", "python3", f"python3.{sys.version_info[1]}"):
        (folder / "bin" / name).symlink_to(base)
    settings = f"home = {os.path.dirname(base)}\ninclude-system-site-packages = false\n"
    (folder / "pyvenv.cfg").write_text(settings)
    if not (folder / "lib64").exists():
        (folder / "lib64").symlink_to("lib")


@contextlib.contextmanager
def _turn(sign: Path) -> Iterator[bool]:
    """Spare the jobs that start together the same work. Only speed depends on this."""
    try:
        sign.mkdir()
    except FileExistsError:
        with contextlib.suppress(OSError):
            if abs(time.time() - sign.stat().st_mtime) > _SILENT_SECONDS:
                sign.rmdir()
        yield False
        return
    done = threading.Event()

    def show_life() -> None:
        while not done.wait(2):
            with contextlib.suppress(OSError):
                os.utime(sign)

    threading.Thread(target=show_life, daemon=True).start()
    try:
        yield True
    finally:
        done.set()
        with contextlib.suppress(OSError):
            sign.rmdir()


def _unpacked_in(place: Path, plan: dict[str, Any]) -> Path:
    place.mkdir(mode=0o700, exist_ok=True)
    found = place.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o022 or os.statvfs(place).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise PermissionError(f"{place} is not ours alone, or nothing can be run there")
    number = 0
    while True:
        # A damaged copy is passed over and not mended, as a job may be running in it.
        folder = place / f"{plan['name']}.{number}"
        if folder.exists():
            if _is_whole(folder):
                os.utime(folder)
                return folder
            number += 1
            continue
        with _turn(place / f"{folder.name}.making") as is_ours:
            if not is_ours or folder.exists():
                time.sleep(0.1)
                continue
            for old in place.iterdir():
                with contextlib.suppress(OSError):
                    if old.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                        shutil.rmtree(old)
            draft = Path(tempfile.mkdtemp(suffix=".part", dir=place))
            try:
                _make(plan, draft)
                with contextlib.suppress(OSError):
                    draft.rename(folder)
                os.utime(folder)
                return folder if _is_whole(folder) else _unpacked_in(place, plan)
            finally:
                shutil.rmtree(draft, ignore_errors=True)


def enter(plan: dict[str, Any]) -> Path:
    """Return the environment's folder: on the node's own disk if that will do, unless other nodes must see it."""
    _check_platform(plan)
    own = Path(os.environ.get("TMPDIR") or "/tmp", f"gridjobs-{os.getuid()}")
    last = Path(plan.get("unpacked") or os.path.join(os.environ["GRID_TMP"], "environments"))
    if not plan.get("shared"):
        with contextlib.suppress(OSError):
            return _unpacked_in(own, plan)
    return _unpacked_in(last, plan)


def main(action: str, plan: dict[str, Any]) -> None:
    if action == "probe":
        Path(os.environ["GRID_RESULT"]).write_text(json.dumps(probe()))
    elif action == "enter":
        print(enter(plan) / _SITE)
    else:
        folder = enter(plan)
        if not os.path.exists(plan["archive"]):
            # The node still had a copy, which may have been written to since.
            with tempfile.TemporaryDirectory(dir=folder.parent) as fresh:
                _make(plan, Path(fresh))


if __name__ == "__main__":
    try:
        main(sys.argv[1], json.loads(sys.argv[2]))
    except OSError as error:
        sys.exit(f"gridjobs: the environment cannot be made: {error}")
