"""One story of leaving litter and cleaning it, for the real schedulers."""

import asyncio
import os
import time
from datetime import timedelta
from pathlib import Path

from gridjobs import JobSpec
from gridjobs.cleaning import sweep
from gridjobs.client.targets import client_of
from gridjobs.model import token_of
from tests.support.ageing import age

HELD = {"slurm": {"hold": True}, "gridengine": {"h": True}, "htcondor": {"hold": True}}
NAMED = {"slurm": {"output": "mine.log"}, "gridengine": {"o": "mine.log"}}


async def leave_and_clean(cluster, scratch: Path, shared: Path, array=(3, 7)):
    """`cluster` has that `scratch`, and `shared` is a folder in which its jobs can write."""
    keys = {name: f"{scratch}/{name}" for name in ("own", "held")}
    held = await cluster.submit(JobSpec(command="true", options=HELD), keys["held"])
    try:
        handles = [
            await cluster.submit(JobSpec(command="echo own"), keys["own"]),
            await cluster.submit(JobSpec(command="echo plain", workdir=str(shared), name="a job")),
            await cluster.submit(JobSpec(command="echo element", workdir=str(shared), array=array)),
            await cluster.submit(JobSpec(command="echo replaced", workdir=str(shared))),
            await cluster.submit(JobSpec(command="echo named", workdir=str(shared), options=NAMED)),
        ]
        assert [(await cluster.wait(handle, 400)).state for handle in handles] == ["succeeded"] * 5
        (log,) = (scratch / token_of(keys["own"])).iterdir()
        assert log.read_text() == "own\n"
        (replaced,) = [path for path in shared.iterdir() if path.read_text() == "replaced\n"]
        (shared / "new").write_text("the user's")
        (shared / "new").replace(replaced)
        # Grid Engine's history is late, so there the marks have to tell that the jobs have only just ended.
        late = scratch.glob(".gridjobs/marks1/*") if held.backend == "gridengine" else ()
        marks = {path: path.stat().st_mtime for path in late}
        age(scratch, shared)
        for path, moment in marks.items():
            os.utime(path, (moment, moment))
        # The scheduler's own record of their ends cannot be made older.
        then, session = time.time(), client_of(cluster).session
        plan = await sweep.plan(session, timedelta(days=1))
        assert not plan.sizes, plan.sizes
        await asyncio.sleep(then + 4 - time.time())
        await sweep.carry_out(await sweep.plan(session, timedelta(seconds=1)))
        assert [path.name for path in scratch.glob("g1*")] == [token_of(keys["held"])]
        assert set(shared.iterdir()) - {shared / "mine.log"} == {replaced}
        assert (shared / "mine.log").exists() == (handles[0].backend in NAMED)
        assert not list(scratch.glob(".gridjobs/logs1/*"))
    finally:
        await cluster.cancel(held)
