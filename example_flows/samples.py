"""Mapped jobs whose files have the same names, each in its own folder under `scratch`.

Run: python example_flows/samples.py [URL [SCRATCH]]
"""

import sys
import tempfile
from pathlib import Path

from prefect import flow, unmapped

import gridjobs
from gridjobs import JobSpec
from prefect_grid import cancel_flow_jobs, run_job

READS = {"liver": "gattaca", "lung": "cattag"}


@flow(log_prints=True, on_cancellation=[cancel_flow_jobs])
def samples(on: str = "local://", scratch: str = "~/gridjobs-scratch") -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, reads in READS.items():
            Path(folder, f"{name}.reads").write_text(reads)
        specs = [
            JobSpec(
                name=name,
                command="tr a-z A-Z <reads.txt >calls.txt",
                inputs={"reads.txt": f"{folder}/{name}.reads"},
                outputs={"calls.txt": f"{folder}/{name}.calls"},
                time_limit="5m",
            )
            for name in READS
        ]
        run_job.map(specs, on=unmapped(gridjobs.connect(on, scratch=scratch))).result()
        calls = {name: Path(folder, f"{name}.calls").read_text() for name in READS}
    print(calls)
    return calls


if __name__ == "__main__":
    samples(*sys.argv[1:])
