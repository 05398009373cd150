"""One soak: feed the workers, strike as they go, and check what is left."""

from __future__ import annotations

import contextlib
import random
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.soak.check import Evidence, Findings, check
from benchmarks.soak.site import Site, site
from benchmarks.soak.strikes import Strikes, Workers, workers
from benchmarks.soak.tasks import Task, groups
from tests.support.common import eventually

# Tasks that are still open when none has ended for this long get no verdict, which is a wrong one.
_PATIENCE = 300
_PROGRESS_SECONDS = 30


def _feed(
    waiting: deque[list[Task]], at_once: int, crew: Workers, strikes: Strikes, say: Callable[[str], None]
) -> dict[str, float]:
    """Keep the workers busy until all tasks have ended, and return when each was let go."""
    released: dict[str, float] = {}
    began = said_at = moved_at = time.monotonic()
    done, total = 0, sum(map(len, waiting))
    while done < total and time.monotonic() - moved_at < _PATIENCE:
        while waiting and len(released) - done < at_once:
            for task in waiting.popleft():
                released[task.name] = time.time()
                crew.give(task)
        time.sleep(0.1)
        if (ended := len(released) - len(crew.unfinished())) > done:
            done, moved_at = ended, time.monotonic()
        strikes.advance(done)
        if time.monotonic() - said_at > _PROGRESS_SECONDS or done == total:
            said_at = time.monotonic()
            say(f"{done} of {total} tasks have ended after {said_at - began:.0f} s, {done / (said_at - began):.1f}/s")
    return released


def _settle(place: Site) -> None:
    """Let the last frozen send arrive, and a twin that it makes have its turn. A job that is live then stays so."""
    eventually(lambda: not place.relay.frozen)
    with contextlib.suppress(AssertionError):
        eventually(lambda: not place.live(), timeout=30, every=0.5)


def soak(
    lab: Any,
    jobs: int,
    kills: int,
    seed: int = 1,
    *,
    without: str | None = None,
    at_once: int = 100,
    keep: Path | None = None,
    say: Callable[[str], None] = print,
) -> Findings:
    """With no `kills`, no daemon is restarted and the disk does not fill either."""
    dice, folder = random.Random(seed), Path(tempfile.mkdtemp(prefix="soak-", dir=lab.workdir))
    folder.chmod(0o755)
    for name in ("inputs", "runs"):
        (folder / name).mkdir()
    (folder / "runs").chmod(0o777)
    planned = list(groups(folder, jobs, dice))
    with site(lab, folder, jobs, seed) as place:
        with workers(place, folder, without) as crew:
            strikes = Strikes(place, crew, jobs, kills, dice)
            try:
                released = _feed(deque(planned), at_once, crew, strikes, say)
            finally:
                strikes.finish()
        _settle(place)
        evidence = Evidence(folder, place.endings(), place.live(), released, place.disk.full_times)
        findings = check([task for group in planned for task in group if task.name in released], evidence)
        findings.faults.update(strikes.made)
        findings.faults.update(f"link {fault}" for fault in place.relay.made)
        findings.faults.update(f"proxy: {fault}" for proxy in place.proxies for fault in proxy.made)
        findings.faults["file showed late"] = place.login.late_files()
        if evidence.live:
            lab.run("scancel", *(job for _, job, _ in evidence.live), check=False)
        if keep:
            for source in (folder, place.disk.real, lab.folder / "log"):
                shutil.copytree(source, keep / source.name.partition("-")[0], symlinks=True)
            (keep / "evidence").write_text(repr(evidence))
    return findings
