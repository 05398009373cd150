"""The batch family with the least that a scheduler can supply, and ids that are no numbers. Jobs really run."""

import os
import signal
import subprocess
from dataclasses import dataclass, replace

import pytest

import gridjobs
from gridjobs import Cause, JobSpec, JobState
from gridjobs.backend import Settings
from gridjobs.families.batch import records, stage
from gridjobs.families.batch.backend import BatchBackend
from gridjobs.families.batch.request import Request, marks_folder, work_folder
from gridjobs.families.batch.scheduler import Scheduler
from gridjobs.launch.script import job_script
from gridjobs.model.status import Fate
from gridjobs.transport.hosts import LocalHost

QUEUE = []


@dataclass(frozen=True, kw_only=True)
class Record(records.Record):
    @property
    def is_over(self):
        return self.exit_code is not None


class Toy(Scheduler):
    def request(self, job, site, script=None):
        folder, marks = work_folder(job, self.settings, site), marks_folder(self.settings, site)
        spec = job.spec.replace(workdir=folder)
        lines = stage.stage_for(spec, stage.Ids("$TOY_ID", "$TOY_TASK"), marks, secret_prefix="", by_position=False)
        return Request(
            script=job_script(replace(job, spec=spec), lines),
            name=job.name(),
            workdir=folder,
            folders=(folder,),
            data={"dir": folder, "marks": marks, "out": "{id}.{index}.out"},
            indices=spec.array.indices if spec.array else (),
        )

    async def submit(self, request):
        job_id = f"j{len(QUEUE)}.head-1"
        for task in request.indices or [""]:
            with open(f"{request.workdir}/{job_id}.{task}.out", "w") as out:
                env = {"PATH": os.defpath, "TOY_ID": job_id, "TOY_TASK": str(task)}
                process = subprocess.Popen(
                    ["sh", "-c", request.script], env=env, stdout=out, stderr=out, start_new_session=True
                )
            array = {"array_id": job_id, "tasks": (task,)} if request.indices else {}
            QUEUE.append((Record(id=job_id, state=(), name=request.name, nodes="n1", started=1, **array), process))
        return job_id, ""

    async def live(self, user, cluster):
        return [replace(record, exit_code=process.poll()) for record, process in QUEUE]

    async def cancel(self, ids, cluster):
        for record, process in QUEUE:
            if record.id in ids and process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        return {}

    def fate(self, record):
        if not (code := record.exit_code):
            return Fate(JobState.RUNNING if code is None else JobState.SUCCEEDED, exit_code=code)
        return Fate(JobState.CANCELLED) if code < 0 else Fate(JobState.FAILED, Cause.EXIT_CODE, code)

    async def release(self):
        return "Toy 1"

    async def user(self):
        return ""


class ToyBackend(BatchBackend):
    def __init__(self, settings):
        super().__init__(LocalHost(), Toy(settings))


class ToySettings(Settings):
    backend_name = "toy"
    title = "Toy"
    schemes = ("toy",)
    implementation = "tests.families.test_batch:ToyBackend"


@pytest.fixture
def cluster(tmp_path):
    with gridjobs.BlockingCluster(gridjobs.Cluster(ToySettings(url="toy://", scratch=str(tmp_path)))) as cluster:
        yield cluster


def test_a_job_gets_its_key_files_output_and_result(cluster, tmp_path):
    (tmp_path / "word").write_text("grid")
    files = {"inputs": [str(tmp_path / "word")], "outputs": [str(tmp_path / "loud")]}
    spec = JobSpec(command='tr a-z A-Z <word | tee loud; echo 7 >"$GRID_RESULT"', **files)
    outcome = gridjobs.run(spec, on=cluster, key=str(tmp_path), timeout=300)
    assert (outcome.result, (tmp_path / "loud").read_text(), outcome.reason) == (7, "GRID", "")
    assert list(cluster.logs(outcome.handle)) == ["GRID"]
    assert cluster.submit(spec, key=str(tmp_path)).id == outcome.handle.id
    assert outcome.handle.id in [status.handle.id for status in cluster.jobs()]


def test_elements_have_their_own_verdicts(cluster):
    spec = JobSpec(command='echo $GRID_ARRAY_INDEX >"$GRID_RESULT"; exit $((GRID_ARRAY_INDEX / 2))', array=3)
    outcome = gridjobs.run(spec, on=cluster, allow_failures=1, timeout=300)
    assert (outcome.result[:2], outcome.failed_indices) == ([0, 1], (2,))


def test_cancel_and_what_the_scheduler_lacks(cluster):
    handle = cluster.submit(JobSpec(command="sleep 600"))
    cluster.cancel(cluster.attach(handle.id))
    assert cluster.wait(handle, 300).state == "cancelled"
    with pytest.raises(gridjobs.Unsupported, match="history"):
        cluster.history()
