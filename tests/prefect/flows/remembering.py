"""Flows that are run several times, and return what each time gave."""

import contextlib
from pathlib import Path

from prefect import flow
from prefect.cache_policies import INPUTS, TASK_SOURCE

from gridjobs import JobFailed, JobSpec
from prefect_grid import grid_task, run_job


def scaled(sample, folder):
    import os

    import lab

    with open(f"{folder}/ran", "a") as file:
        print(sample, file=file)
    assert sample != "lung" or os.path.exists(f"{folder}/mended")
    return lab.FACTOR * len(sample)


@flow
def sweep(url, folder, keywords):
    task = grid_task(on=url, code=f"{folder}/code", **keywords)(scaled)
    with contextlib.suppress(JobFailed):
        return task.map(["liver", "lung", "skin"], folder).result()
    return None


def main(url, folder, little, much):
    ran, seen = Path(folder, "ran"), []
    Path(folder, "code").mkdir()
    prefects = {"cache_policy": INPUTS + TASK_SOURCE, "persist_result": True}
    ours = {"cache": True, "pack": 3}
    for keywords, factor in ((ours, 2), (ours, 2), (ours, 3), (prefects, 4), (prefects, 4), (prefects, 5)):
        Path(folder, "code", "lab.py").write_text(f"FACTOR = {factor}")
        ran.write_text("")
        seen.append(
            [sweep.with_options(validate_parameters=False)(url, folder, keywords), sorted(ran.read_text().split())]
        )
        Path(folder, "mended").touch()

    @flow
    def sized(command):
        outcome = run_job(JobSpec(name="sized", command=command, memory="4G"), on=url, right_size={"min_runs": 1})
        return [job.usage.memory // 2**20 for job in outcome.jobs]

    return seen, [sized(command) for command in (little, little, much)]
