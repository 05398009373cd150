"""The tasks of the other backends' soaks, and the check of what became of them.

The check reads what the jobs themselves and the cluster recorded. Of ours it takes only the verdicts that it judges.
"""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# What the cluster must have recorded, and then our state and exit code. A task that timed out has failed, and its job
# is cancelled.
TRUTHS = {"exit 0": ("succeeded", "succeeded", 0), "exit 3": ("failed", "failed", 3), "sleep": ("cancelled", "failed")}
_ENDED = {truth[0] for truth in TRUTHS.values()}


@dataclass
class Findings:
    duplicates: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    wrong_verdicts: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)

    @property
    def clean(self) -> bool:
        return not (self.duplicates or self.orphans or self.wrong_verdicts)


def new_folder(parent: Path) -> Path:
    """Make the folder that jobs and workers write to."""
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir=parent))
    for name in ("runs", "records", "verdicts"):
        (folder / name).mkdir()
    return folder


def new_task(
    folder: Path,
    name: str,
    ending: str,
    seconds: float,
    *,
    record: bool,
    timeout: float | None = None,
    program: Callable[[str], dict[str, Any]] = lambda line: {"command": line},
) -> dict[str, Any]:
    """Return a task whose job notes each of its runs. `program` gives the spec fields that run a shell line."""
    line = f"sleep {seconds}" + ("" if ending == "sleep" else f"; {ending}")
    spec = {"name": name, **program(f"echo ran >>{folder}/runs/{name}; {line}")}
    return {"name": name, "ending": ending, "line": line, "spec": spec, "timeout": timeout, "record": record}


def check(
    folder: Path,
    tasks: list[dict[str, Any]],
    recorded: Mapping[str, Mapping[str, str]],
    findings: Findings,
    *,
    exit_codes: bool = True,
) -> None:
    """`recorded` holds the cluster's jobs by name and id: `succeeded`, `failed`, `cancelled`, or its own word.

    Without `exit_codes`, a failure's exit code may be unknown, but still not wrong.
    """
    for task in tasks:
        name, runs = task["name"], folder / "runs" / task["name"]
        jobs, ran = recorded.get(name, {}), len(runs.read_text().split()) if runs.exists() else 0
        verdict = json.loads((folder / "verdicts" / name).read_text())
        if len(jobs) > 1 or ran > 1:
            findings.duplicates.append(f"{name}: the cluster has {jobs}, and it ran {ran} times")
        for job_id, state in jobs.items():
            if job_id != verdict["id"] or state not in _ENDED:
                findings.orphans.append(f"{name}: job {job_id} is {state}, and the verdict is on {verdict['id']}")
        truth = TRUTHS[task["ending"]]
        if not exit_codes and verdict["exit_code"] is None:
            truth = truth[:2]
        # A task may time out before its job has been made.
        state = jobs.get(verdict["id"], "cancelled" if task["timeout"] and not verdict["id"] else "unknown")
        if (state, verdict["state"], verdict["exit_code"])[: len(truth)] != truth or not (ran or task["timeout"]):
            findings.wrong_verdicts.append(f"{name}: {task['line']!r} is {state} on the cluster, but we said {verdict}")
