"""Flows that wait for jobs in every way. `main` runs one after another, and notes how each has ended."""

import asyncio
import contextlib
import subprocess

from prefect import flow, task
from prefect.task_runners import ProcessPoolTaskRunner, ThreadPoolTaskRunner

from gridjobs import JobSpec
from prefect_grid import GridTaskRunner, arun_job, run_job, submit_job, wait_for_job


@task
def step(spec, url):
    return run_job(spec, on=url)


@flow(retries=1)
def mapped(spec, url):
    return run_job.with_options(retries=1).map([spec] * 2, on=url).result()


@flow
def submitted_and_called(spec, url):
    run_job.submit(spec, on=url)
    run_job(spec, on=url)


@flow(task_runner=ThreadPoolTaskRunner(max_workers=2))
def inside_own_tasks(spec, url):
    return step.map([spec] * 5, url)


@flow
def in_subflows(spec, url):
    task(lambda: mapped(spec, url)).submit().result()


@flow
def never_waited_for(spec, url):
    run_job.map([spec] * 2, on=url)


@flow
def after_failing(spec, url):
    step.map([spec] * 2, url)
    run_job(JobSpec(command="false"), on=url)


@flow(task_runner=ThreadPoolTaskRunner(max_workers=2))
async def mapped_in_async(spec, url):
    return arun_job.map([spec] * 5, on=url).result()


@flow
async def called_in_async(spec, url):
    run_job.submit(spec, on=url)
    run_job(spec, on=url)


@flow
async def awaited_and_in_a_thread(spec, url):
    await asyncio.gather(arun_job(spec, on=url), asyncio.to_thread(run_job, spec, on=url))


@flow(task_runner=ProcessPoolTaskRunner(max_workers=2))
def in_processes(spec, url):
    return run_job.map([spec] * 5, on=url).result()


@flow
def cleaning_up(spec, url):
    try:
        run_job.map([spec] * 2, on=url).result()
    finally:
        run_job(JobSpec(name="clean-up", command="sleep 1"), on=url)


@flow
def in_two_steps(spec, url):
    wait_for_job.map(submit_job.map([spec] * 2, on=url), on=url).result()


@task
def shell(command):
    subprocess.run(command, shell=True, check=True)


@flow
def in_packs(spec, url):
    runner = GridTaskRunner(on=url, name=spec.name, pack=3)
    flow(lambda: shell.map([spec.command] * 6).result(), task_runner=runner)()


def main(ways, url, command):
    for way in ways:
        with contextlib.suppress(KeyboardInterrupt):
            value = globals()[way](JobSpec(name=way, command=command), url, return_state=True)
            if asyncio.iscoroutine(value):
                asyncio.run(value)
        print(f"{way} is over", flush=True)
