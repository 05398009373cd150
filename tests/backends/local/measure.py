"""Prints the figures of docs/clusters/local.md: `python -m tests.backends.local.measure`."""

import contextlib
import tempfile
import time

import gridjobs
from tests.backends.local.helpers import background


def main():
    def timed(what, repeats=1, **fields):
        began = time.monotonic()
        for _ in range(repeats):
            assert cluster.wait(cluster.submit(gridjobs.JobSpec(command="true", **fields))).state == "succeeded"
        print(f"{what}: {(time.monotonic() - began) / repeats:.2f} s")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        cluster = gridjobs.connect_blocking(f"local://{folder}", cpus=2)
        timed("the first job")
        timed("a later job", repeats=10)
        timed("an array of 1,000", array=1000)
        cluster.submit(gridjobs.JobSpec(command="sleep 600", cpus=2))
        for _ in range(500):
            cluster.submit(gridjobs.JobSpec(command="true"))
        print(f"500 queued jobs: {sum(process.memory_info().rss for process in background(folder)) / 2**20:.0f} MB")


if __name__ == "__main__":
    main()
