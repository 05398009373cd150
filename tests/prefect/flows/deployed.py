"""Flows that the tests deploy, or call in processes of their own. `url` is the cluster for their jobs."""

import asyncio
import os
import subprocess
import time
from pathlib import Path

from prefect import flow, suspend_flow_run
from prefect.runtime import flow_run
from prefect.task_runners import ProcessPoolTaskRunner

from gridjobs import JobFailed, JobSpec
from prefect_grid import arun_job, cancel_flow_jobs, run_job, run_job_deferred, submit_job, wait_for_job


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


@flow(log_prints=True)
def reports():
    lines = subprocess.run(["sh", "-c", "cat /proc/[0-9]*/cmdline"], capture_output=True).stdout
    key = os.environ.get("PREFECT_API_KEY", "")
    print(f"setup={os.environ.get('FROM_SETUP')} slurm={os.environ.get('SLURM_JOB_ID')} key={len(key)}")
    print(f"key in an argument list: {bool(key) and key.encode() in lines}")


@flow
def sleeps():
    time.sleep(600)


@flow(on_cancellation=[cancel_flow_jobs])
def calls(url, command):
    submit_job(JobSpec(name="left", command=command), on=url)
    run_job.submit(JobSpec(name="submitted", command=command), on=url)
    run_job(JobSpec(name="called", command=command), on=url)


@flow
async def awaits(urls, command):
    async def in_two_steps(url):
        handle = await asyncio.to_thread(submit_job, JobSpec(name="waited", command=command), on=url)
        return await asyncio.to_thread(wait_for_job, handle, on=url)

    awaited = (arun_job(JobSpec(name="awaited", command=command), on=url) for url in urls)
    await asyncio.gather(*awaited, *map(in_two_steps, urls))


@flow
def suspends(urls, command):
    live = {url: submit_job(JobSpec(name="live", command=command), on=url) for url in urls}
    for url in urls:
        run_job(JobSpec(name="good", command="true"), on=url)
        run_job(JobSpec(name="bad", command='[ "$GRID_ATTEMPT" = 2 ]'), on=url, return_state=True)
    suspend_flow_run()
    for url, handle in live.items():
        wait_for_job(handle, on=url)


@flow(retries=1, log_prints=True)
def defers(url, command, last, passes):
    note(passes, flow_run.run_count)
    try:
        run_job(JobSpec(name="bad", command="false"), on=url)
    except JobFailed:
        print("going on without it")
    print("result", run_job_deferred(JobSpec(name="long", command=command), on=url, check_every="1h").result)
    run_job_deferred(JobSpec(name="last", command=last), on=url, check_every="1h")


@flow(log_prints=True)
def defers_too_long(urls, command):
    try:
        run_job_deferred(JobSpec(command=command), on=urls, strategy="replicate", timeout="1m", check_every="1h")
    except JobFailed as error:
        print(f"cause={error.outcome.cause}: {error}")


@flow(task_runner=ProcessPoolTaskRunner(max_workers=2), retries=1)
def spreads(url, out):
    outcomes = run_job.map([JobSpec(command="true")] * 3, on=url).result()
    note(out, sorted(outcome.handle.id for outcome in outcomes))
    assert len(Path(out).read_text().splitlines()) == 2


@flow
async def awaits_one(url, command):
    await arun_job(JobSpec(command=command), on=url)


@flow
def leaves(url, command, fails=False):
    submit_job(JobSpec(name="left", command=command), on=url)
    futures = run_job.map([JobSpec(name="mapped", command=command)] * 2, on=url)
    assert not fails
    futures.wait()
