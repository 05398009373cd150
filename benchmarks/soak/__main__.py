"""Run keyed jobs on real Slurm while everything around them breaks, and fail if a promise does."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks.soak.run import soak
from benchmarks.soak.site import soak_lab
from benchmarks.soak.switches import SWITCHES


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in sorted(counts.items())) or "none"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=5000, help="how many with files; 4%% more go over REST alone")
    parser.add_argument("--strikes", type=int, help="how many times to kill a worker; by default once in 50 jobs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--without", choices=SWITCHES, help="switch off one safeguard: the check must fail")
    parser.add_argument("--keep", type=Path, help="a new folder for the files and logs of the run")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    kills = max(given.jobs // 50, 4) if given.strikes is None else given.strikes
    with soak_lab(ids=max(given.jobs // 5, 200)) as lab:
        found = soak(lab, given.jobs, kills, given.seed, without=given.without, keep=given.keep)
    for lines in (found.double_runs, found.orphans, found.wrong_verdicts, found.wrong_data):
        for line in lines[:10]:
            print(line[:1000])
    print("Faults that struck:", _counts(found.faults))
    print("Fell short and said why:", _counts(found.told))
    print(
        f"{found.tasks} jobs, {found.flawless} of them flawless: {len(found.double_runs)} double runs, "
        f"{len(found.orphans)} orphans, {len(found.wrong_verdicts)} wrong verdicts, "
        f"{len(found.wrong_data)} with wrong or silently missing data"
    )
    return not found.clean


if __name__ == "__main__":
    sys.exit(main())
