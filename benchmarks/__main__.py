"""Runs the named scenarios, or all, and prints a Markdown table. It fails if a target is missed."""

from __future__ import annotations

import sys

from benchmarks import (
    airflow_cost,
    chart,
    latency,
    other_systems,
    packs,
    past_runs,
    project,
    quiet,
    throughput,
    triggerer,
)
from tests.support.common import ROOT

SCENARIOS = (
    latency.latency,
    latency.killed,
    latency.rest_alone,
    quiet.quiet,
    throughput.submit,
    throughput.submit_with_files,
    throughput.output,
    packs.packed_commands,
    packs.packed_calls,
    packs.packed_many,
    past_runs.cache,
    past_runs.trace,
    triggerer.triggerer,
    airflow_cost.airflow_cost,
    project.project,
    other_systems.kubernetes,
    other_systems.schedulers,
)


def main(names: list[str]) -> int:
    known = {scenario.__name__: scenario for scenario in SCENARIOS}
    if not set(names) <= known.keys():
        sys.exit(f"Choose from: {' '.join(known)}")
    print("| measure | gridjobs | against | target | |\n| --- | --- | --- | --- | --- |")
    rows = []
    for name in names or known:
        for row in known[name]():
            rows.append(row)
            verdict = {True: "met", False: "**missed**", None: ""}[row.met]
            print(f"| {row.measure} | {row.ours} | {row.against} | {row.target} | {verdict} |", flush=True)
    if not names:
        chart.draw(rows, ROOT / "docs" / "reference" / "performance.png")
    return any(row.met is False for row in rows)


sys.exit(main(sys.argv[1:]))
