"""Mapped tasks whose files have the same names on the cluster."""

from pathlib import Path

from prefect import flow, unmapped
from prefect.task_runners import ProcessPoolTaskRunner

from gridjobs import JobSpec
from prefect_grid import SlurmCluster, grid_task, run_job


def told(future):
    value = future.result(raise_on_failure=False)
    return {"error": str(value)} if isinstance(value, Exception) else {"value": getattr(value, "result", value)}


@flow
def calls(url, settings, folder, count, first="true"):
    command = f'{first}; tr a-z A-Z <reads.txt >calls.txt; echo "\\"$(cat reads.txt)\\"" >"$GRID_RESULT"'
    specs = []
    for number in range(count):
        Path(folder, f"{number}.reads").write_text(f"sample {number}")
        inputs, outputs = {"reads.txt": f"{folder}/{number}.reads"}, {"calls.txt": f"{folder}/{number}.calls"}
        specs.append(JobSpec(name="call", command=command, inputs=inputs, outputs=outputs, memory="50M"))
    return list(map(told, run_job.map(specs, on=unmapped(SlurmCluster(url=url, **settings)))))


@flow(task_runner=ProcessPoolTaskRunner(max_workers=1))
def one_file_from_another_process(url, target):
    @grid_task(on=url, outputs={"out.txt": target})
    def write(text):
        with open("out.txt", "w") as file:
            file.write(text)

    return list(map(told, write.map(["a", "b"])))
