"""How many calls 1,000 waits make, by the server's own count.

The test runs the defaults 25 times faster. With GRIDJOBS_TEST_REAL_TIME set it runs them as they are, and with
`-s` it prints the counts.
"""

import asyncio
import bisect
import os
import time

import pytest

from gridjobs.backends.google_batch.backend import GoogleBatchBackend
from gridjobs.backends.google_batch.settings import GoogleBatchSettings
from gridjobs.launch.result import MARK
from tests.backends.google_batch.helpers import job
from tests.support.google_batch_standin.job import JOB, TASK
from tests.support.waiting import lines_of

pytestmark = pytest.mark.slow
JOBS, ROUNDS = 1000, 5
SPEED = 1 if "GRIDJOBS_TEST_REAL_TIME" in os.environ else 25


async def test_a_thousand_waits_with_output_and_results(server, connect, monkeypatch):
    polls, status = [], GoogleBatchBackend.status

    async def counted(self, refs):
        answers = await status(self, refs)
        polls.append(len(refs))
        return answers

    def end(made, number):
        mark, code = f"{MARK} 2 {made.message.labels['gridjobs-key']}..0", 0 if number % 10 else 3
        made.print([f"last {number}", f"{mark}] {number}", f"{mark} end] code={code} result=4 ."])
        made.move_task(0, *((TASK.FAILED, 3) if number % 10 == 0 else (TASK.SUCCEEDED,)))
        made.conclude()

    defaults = GoogleBatchSettings.model_fields
    settings = {
        "poll_interval": GoogleBatchBackend.poll_interval / SPEED,
        "log_calls_per_minute": defaults["log_calls_per_minute"].default * SPEED,
        "log_delay": defaults["log_delay"].default / SPEED,
    }
    server.paused, server.quirks.log_calls_per_minute = True, 60 * SPEED
    async with connect(**settings) as cluster:
        handles = await asyncio.gather(*(cluster.submit(job("true")) for _ in range(JOBS)))
        for number, handle in enumerate(handles):
            server.jobs[handle.id].move(JOB.RUNNING)
            server.jobs[handle.id].print([f"first {number}"])
        monkeypatch.setattr(GoogleBatchBackend, "status", counted)
        server.calls.clear()
        began = time.monotonic()
        waits = asyncio.gather(*(cluster.wait(handle) for handle in handles))
        outputs = asyncio.gather(*(lines_of(cluster, handle, follow=True) for handle in handles))
        # After a while a fifth of the jobs end between each two polls.
        for turn in range(-4, ROUNDS):
            seen = len(polls)
            while len(polls) == seen:
                await asyncio.sleep(0.01)
            for number in range(turn, JOBS if turn >= 0 else turn, ROUNDS):
                end(server.jobs[handles[number].id], number)
        statuses, lines = await waits, await outputs
    assert [(s.exit_code, s.result) for s in statuses] == [(0 if n % 10 else 3, n) for n in range(JOBS)]
    assert lines == [[f"first {n}", f"last {n}"] for n in range(JOBS)]
    calls = server.count()
    reads = [at for method, at in server.calls if method == "ListLogEntries"]
    busiest = max(bisect.bisect_left(reads, at + 60 / SPEED) - number for number, at in enumerate(reads))
    # A poll stands for 10 s, in which the plain way asks once for each job that is still awaited. The first two
    # polls are made together.
    plain = sum(polls[2:]) * GoogleBatchBackend.poll_interval / 10
    print(f"\n{dict(calls)}, {plain=:.0f}, {busiest=}, {polls=}, {time.monotonic() - began:.0f} s")
    assert calls.total() - len(reads) <= plain / 50
    assert busiest <= 60
    # Each job was followed and asked for its result, so the reads must have been shared.
    assert len(reads) < JOBS
