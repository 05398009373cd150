"""What this machine offers, and what a job gets of its submitter's surroundings."""

from __future__ import annotations

import contextlib
import functools
import getpass
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import psutil

from gridjobs.backends.local.records import Share
from gridjobs.backends.local.settings import STATE_VARIABLE, LocalSettings
from gridjobs.model import Pool

# By name, since no list of what to leave out could know every credential.
_PASSED_ON = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_[A-Z]+|TZ|TMPDIR|XDG_[A-Z]+_(HOME|DIRS?)"
    r"|VIRTUAL_ENV|PYTHONPATH|CONDA_(PREFIX|DEFAULT_ENV|EXE)|(DY)?LD_LIBRARY_PATH|JAVA_HOME|CUDA_(HOME|DEVICE_ORDER)"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|DO_NOT_TRACK"
)
_PROXY = re.compile(r"(https?|all|no)_proxy", re.IGNORECASE)


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    devices: list[str]
    gpu_type: str | None

    @property
    def share(self) -> Share:
        return Share(self.cpus, self.memory, len(self.devices))

    def pool(self, used: Share | None = None) -> Pool:
        cpus, memory, gpus = self.share
        free = Share(*(max(has - taken, 0) for has, taken in zip(self.share, used or Share(), strict=True)))
        return Pool(
            gpu_type=self.gpu_type,
            cpus=cpus,
            memory=memory,
            gpus=gpus,
            node_cpus=cpus,
            node_memory=memory,
            node_gpus=gpus,
            nodes=1,
            free_cpus=free.cpus,
            free_memory=free.memory,
            free_gpus=free.gpus,
        )


def _nvidia_cards() -> dict[str, str]:
    """Return each card's name by its index."""
    query = ["nvidia-smi", "--query-gpu=index,name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(re.findall(r"^(\d+), *(.+?)\s*$", listed, re.MULTILINE))


def detect(settings: LocalSettings) -> Machine:
    """Return the machine as declared, and where nothing is declared, as it is. This may block."""
    cards = {} if settings.gpus == 0 else _nvidia_cards()
    devices = list(cards)
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        devices = [word for word in os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split() if word != "-1"]
    if settings.gpus is not None:
        devices = devices[: settings.gpus] if len(devices) >= settings.gpus else list(map(str, range(settings.gpus)))
    kinds = {cards[device] for device in devices if device in cards} or set(cards.values())
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Machine(
        cpus=settings.cpus or cpus,
        memory=int(settings.memory or psutil.virtual_memory().total),
        devices=devices,
        gpu_type=settings.gpu_type or (kinds.pop() if len(kinds) == 1 and devices else None),
    )


def job_environment() -> dict[str, str]:
    """Return the variables that find the submitter's programs and files, and none that could be a credential."""
    kept = {"HOME": os.path.expanduser("~")}
    with contextlib.suppress(KeyError, OSError):
        kept["USER"] = kept["LOGNAME"] = getpass.getuser()
    for name, value in os.environ.items():
        if _PASSED_ON.fullmatch(name) or (_PROXY.fullmatch(name) and "@" not in value):
            kept[name] = value
    if os.environ.get(STATE_VARIABLE):
        kept[STATE_VARIABLE] = os.path.abspath(os.path.expanduser(os.environ[STATE_VARIABLE]))
    # Last, so that there is a `python` also for a service that was started without activating its environment.
    folders = [*kept.get("PATH", os.defpath).split(os.pathsep), os.path.dirname(sys.executable)]
    return {**kept, "PATH": os.pathsep.join(dict.fromkeys(folders))}


@functools.cache
def umask() -> int:
    # Asked of a child, as the only way to read it here is to set it, under the feet of other threads.
    return int(subprocess.run(["/bin/sh", "-c", "umask"], capture_output=True, check=True).stdout, 8) | 0o002
