"""The operator and one provider in one thread: it claims jobs from the chain and really runs their steps."""

import threading
import time

from eth_utils import keccak

from tests.support.deepsquare_standin.chain import ChainError
from tests.support.standin import JobProcess

PENDING, META_SCHEDULED, SCHEDULED, RUNNING, CANCELLED, FINISHED, FAILED, OUT_OF_CREDITS, PANICKED = range(9)
CREDIT = 10**18
INVALID_JOB = f"0x{keccak(text='InvalidJob()')[:4].hex()}"
LABELS = [("os", "linux"), ("arch", "amd64"), ("gpu", "nvidia"), ("compute.gflops", "900")]
# One CPU with 1,024 MB costs 2.024 credits a minute, and a GPU 5.
PRICES = (5 * CREDIT, CREDIT, CREDIT // 1000)


class _Run:
    """Runs a document's steps in turn, each once for each of its tasks, on this machine whatever the image."""

    def __init__(self, document, say):
        self._document = document
        self._steps = [step["run"] for step in document["steps"]]
        self._say = say if document.get("enableLogging") else lambda *lines: None
        self._tasks = {}
        self._say(b"--- Job has started ---")

    def advance(self):
        """Return the exit code once there is one."""
        codes = [task.exit_code for task in self._tasks]
        self._pass_on(last=None not in codes)
        if None in codes:
            return None
        if any(codes) or not self._steps:
            return max(codes, default=0)
        self._close_tasks()
        step = self._steps.pop(0)
        resources = step.get("resources", {})
        env = {item["key"]: item["value"] for item in (*self._document.get("env", ()), *step.get("env", ()))}
        env["SLURM_GPUS_PER_TASK"] = str(resources.get("gpusPerTask", 0))
        for rank in range(resources.get("tasks", 1)):
            argv = [step.get("shell", "/bin/sh"), "-c", step["command"]]
            self._tasks[JobProcess(argv, env | {"SLURM_PROCID": str(rank)})] = 0
        return None

    def _pass_on(self, last):
        for task, position in self._tasks.items():
            data = task.output[position:]
            data = data if last else data[: data.rfind(b"\n") + 1]
            self._tasks[task] += len(data)
            self._say(*data.splitlines())

    def _close_tasks(self):
        while self._tasks:
            self._tasks.popitem()[0].close()

    def close(self, lost=False):
        self._pass_on(last=True)
        self._close_tasks()
        if not lost:
            self._say(b"---")


class Provider:
    """Leaves alone the jobs whose `uses` it does not match, so that a test can move those by hand."""

    def __init__(self, chain, sbatch, logger):
        self._chain, self._sbatch, self._logger = chain, sbatch, logger
        self.address = chain.others[0]
        self._runs = {}
        self._lost = set()
        self._seen = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        chain.providers.send("register", (2, [4, 4], [32, 16], [65536, 32768]), PRICES, LABELS, by=self.address)
        chain.providers.send("approve", self.address)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for run in self._runs.values():
            run.close()

    def claim(self, job_id):
        self._chain.scheduler.send("metaSchedule", job_id, self.address)
        self._chain.scheduler.send("claimJob", job_id, by=self.address)

    def report(self, job_id, status, minutes=0, error="", wait_status=0):
        self._chain.scheduler.send("providerSetJobStatus", job_id, status, minutes, error, wait_status, by=self.address)

    def lose_node(self, job_id):
        """Slurm sets no exit code for a job on a dead node, and the provider's plugin calls that FINISHED."""
        self._lost.add(job_id)

    def _serve(self):
        while not self._stopping.wait(0.03 if self._runs else 0.08):
            while self._seen < self._chain.repository.read("jobIdCounter"):
                if not self._try(self._start, (self._seen + 1).to_bytes(32)):
                    break
                self._seen += 1
            for job_id in list(self._runs):
                self._try(self._watch, job_id)

    def _try(self, step, job_id):
        """Say whether the chain has the job yet."""
        try:
            job = self._chain.repository.read("get", job_id)
        except ChainError as error:
            # While anvil mines a block, one read may see it and the next not. So a job can be counted before it shows.
            if INVALID_JOB in str(error):
                return False
            raise
        try:
            step(job_id, job)
        except ChainError:
            # A customer may cancel, or an operator panic, between any two of our calls.
            if self._chain.repository.read("get", job_id).status <= RUNNING:
                raise
        return True

    def _start(self, job_id, job):
        if job.status != PENDING or not set(job.definition.labels) <= set(LABELS):
            return
        self.claim(job_id)
        if (document := self._sbatch.documents.get(job.definition.batchLocationHash)) is None:
            self.report(job_id, FAILED)
            return
        self.report(job_id, RUNNING)
        self._runs[job_id] = _Run(
            document, lambda *lines: self._logger.write(job.customer, f"0x{job_id.hex()}", *lines)
        )

    def _watch(self, job_id, job):
        asked, minutes = job.definition, int(max(time.time() - job.time.start, 0) // 60)
        rate = asked.gpus * PRICES[0] + asked.ntasks * asked.cpusPerTask * (PRICES[1] + asked.memPerCpu * PRICES[2])
        if job_id in self._lost:
            status, wait_status = FINISHED, 0
        elif job.hasCancelRequest or job.status != RUNNING:
            status, wait_status = CANCELLED, 15
        elif minutes >= job.cost.maxCost // rate:
            status, wait_status = OUT_OF_CREDITS, 15
        elif (code := self._runs[job_id].advance()) is not None:
            status, wait_status = FAILED if code else FINISHED, code << 8
        else:
            if job.cost.pendingTopUp:
                self._chain.scheduler.send("claimTopUp", job_id, by=self.address)
            return
        self._runs.pop(job_id).close(lost=job_id in self._lost)
        self.report(job_id, status, minutes, "", wait_status)
