"""Each way to run many small tasks on two slots of one Slurm job. It prints what that took, as JSON.

The clock runs from the submit to the last result in hand. A peer's own scheduler is started before that.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SLOTS = 2
Way = Callable[[], list[Any]]


def double(number: int) -> int:
    return 2 * number


def empty_command(_: int) -> int:
    return subprocess.run(["bash", "-c", ":"], check=False).returncode


@contextmanager
def gridjobs_(kind: str, count: int, size: int) -> Iterator[Way]:
    import gridjobs

    run, pack = gridjobs.run, gridjobs.Pack(size=size, slots=SLOTS)
    cluster = gridjobs.connect_blocking("slurm://", workdir=os.getcwd())

    def commands() -> list[Any]:
        outcome = run(gridjobs.JobSpec(command=":", array=count, max_parallel=SLOTS), on=cluster, pack=pack)
        return [item.exit_code for item in (outcome.jobs[0].elements or {}).values()]

    with cluster, gridjobs.Executor(cluster, python=sys.executable, pack=pack) as pool:
        yield commands if kind == "commands" else lambda: list(pool.map(double, range(count)))


@contextmanager
def xargs(shell: str, count: int) -> Iterator[Way]:
    def commands() -> list[Any]:
        done = Path("done")
        line = f"seq {count} | xargs -P{SLOTS} -n1 {shell} -c :; echo $? >almost; mv almost done"
        subprocess.run(["sbatch", "--quiet", f"--cpus-per-task={SLOTS}", "--wrap", line], check=True)
        while not done.exists():
            time.sleep(0.05)
        return [int(done.read_text())] * count

    yield commands


@contextmanager
def dask(kind: str, count: int) -> Iterator[Way]:
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    words = ["--host", "127.0.0.1", "--no-dashboard"]
    settings = {"cores": SLOTS, "processes": SLOTS, "memory": "2GB", "worker_extra_args": words}
    with SLURMCluster(**settings, scheduler_options=local) as cluster, Client(cluster) as client:

        def tasks() -> list[Any]:
            cluster.scale(jobs=1)
            return list(client.gather(client.map(empty_command if kind == "commands" else double, range(count))))

        yield tasks


@contextmanager
def parsl_(kind: str, count: int) -> Iterator[Way]:
    import parsl
    from parsl.launchers import SimpleLauncher
    from parsl.providers import SlurmProvider

    def command(number: int) -> str:
        return ":"

    def twice(number: int) -> int:
        return 2 * number

    path = f"export PATH={os.path.dirname(sys.executable)}:$PATH"
    provider = SlurmProvider(cores_per_node=SLOTS, exclusive=False, launcher=SimpleLauncher(), worker_init=path)
    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=SLOTS, provider=provider)
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    # By default it logs every step of every task, and waits five seconds before it submits.
    quick = {"initialize_logging": False, "strategy_period": 0.5, "usage_tracking": 0}
    with parsl.load(parsl.Config(executors=[executor], **quick)):
        app = parsl.bash_app(command) if kind == "commands" else parsl.python_app(twice)
        yield lambda: [future.result() for future in [app(number) for number in range(count)]]


def _used() -> tuple[float, float]:
    """Return this process's CPU seconds, and its peak memory in MB."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main(name: str, kind: str, count: int, *more: int) -> None:
    ways: dict[str, Any] = {"gridjobs": gridjobs_, "xargs": xargs, "dask-jobqueue": dask, "Parsl": parsl_}
    with ways[name](kind, count, *more) as way:
        began, (cpu, _) = time.perf_counter(), _used()
        values = way()
        figures = {"seconds": time.perf_counter() - began, "cpu": _used()[0] - cpu, "memory": _used()[1]}
    assert values == ([2 * number for number in range(count)] if kind == "calls" else [0] * count)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
