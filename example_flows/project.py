"""A project's code and packages on nodes that have neither.

Run: python example_flows/project.py [URL]
"""

import sys
from pathlib import Path

from prefect import flow

from prefect_grid import grid_task

PROJECT = Path(__file__).parents[1] / "example_project"


@grid_task(code=PROJECT, requirements=PROJECT / "pyproject.toml", time_limit="10m")
def score(depth: int) -> float:
    from lab.model import Config, accuracy

    return accuracy(Config(depth))


@flow(log_prints=True)
def project(on: str = "local://") -> int:
    depths = [1, 6]
    scores = score.with_options(on=on, memory="1G").map(depths).result()
    print(dict(zip(depths, scores, strict=True)))
    return depths[scores.index(max(scores))]


if __name__ == "__main__":
    project(*sys.argv[1:])
