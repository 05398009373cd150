"""A project that needs NumPy and scikit-learn: from an edit to a running function, and many first runs at once."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import gridjobs
from benchmarks.site import Row, compared, site
from tests.support.projects import example_project

_ROUNDS = 9
_TOGETHER = 50
_MODULE = "import time\n\nimport lab.model\n\n\ndef first_line():\n    return time.time()\n"


def project() -> Iterator[Row]:
    import submitit

    with site() as place, example_project() as folder, contextlib.chdir(folder):
        (folder / "lab/clock.py").write_text(_MODULE)
        # submitit needs the project on the shared disk, and runs this Python, which has the packages.
        shared = place.lab.workdir / "shared"
        shutil.copytree(folder, shared)
        sys.path.insert(0, str(folder))
        first_line = importlib.import_module("lab.clock").first_line
        url, settings = place.routes["SSH"]
        scratch = Path(settings["workdir"], "scratch")

        def executor() -> gridjobs.Executor:
            return gridjobs.Executor(
                gridjobs.connect(url, **settings, scratch=str(scratch)), code=".", requirements="uv.lock"
            )

        with contextlib.ExitStack() as stack:
            futures = [stack.enter_context(executor()).submit(first_line) for _ in range(_TOGETHER)]
        assert all(future.result() for future in futures)
        builds = len(place.lab.jobs_named("gridjobs-build"))
        stored = list(scratch.glob(".gridjobs/store-*/v1/environments/*"))
        is_few = len(stored) == 1 and stored[0].is_file()
        packages = len(list(scratch.glob(".gridjobs/store-*/v1/packages/*")))

        ours, theirs = [], []
        with patch.dict(os.environ, place.lab.env):
            peer = submitit.SlurmExecutor(folder=place.lab.workdir / "submitit")
        peer.update_parameters(time=30)
        for number in range(_ROUNDS):
            for top in (folder, shared):
                (top / "lab/clock.py").write_text(f"{_MODULE}# {number}\n")
            began = time.time()
            with executor() as pool:
                ours.append(pool.submit(first_line).result() - began)
            with patch.dict(os.environ, place.lab.env), contextlib.chdir(shared):
                began = time.time()
                theirs.append(peer.submit(first_line).result() - began)
    yield compared("edit to first line, SSH", statistics.median(ours), "submitit", statistics.median(theirs), 1.5, "s")
    yield Row(f"builds for {_TOGETHER} tasks that start together", str(builds), target="1", met=builds == 1)
    yield Row(
        "files of a stored environment", f"{len(stored)}, and {packages} of packages", target="a handful", met=is_few
    )
