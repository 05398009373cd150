"""What the soak's jobs do. Each copies a word that only its input holds into its output and its result."""

from __future__ import annotations

import base64
import itertools
import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.soak.site import IN_SCRATCH, IN_WORKDIR

CANNOT_WRITE = 4
ELEMENTS = 3
# 25 tasks in the shared workdir, 25 under scratch, and two that have no files. Each group is let go at one moment; its
# kind is followed by its workers. The rarer kinds come first, so that a short soak has them all.
_ROUND = [
    ("large", "workdir-1"),
    ("crowd", *IN_WORKDIR),
    ("same log", *IN_WORKDIR),
    ("no files", "rest-alone"),
    ("large", "scratch-1"),
    ("same names", *IN_WORKDIR),
    ("crowd", *IN_SCRATCH),
    ("array", "scratch-2"),
    ("endless", "workdir-2"),
    ("no files", "rest-alone"),
    ("array", "workdir-rest"),
    ("large", "scratch-2"),
    ("endless", "scratch-1"),
    *[("plain", name) for name in (*IN_SCRATCH, "workdir-1", "workdir-2") * 2],
    ("large", "workdir-2"),
    *[("plain", name) for name in (*IN_SCRATCH, "workdir-1", "workdir-2") * 4],
    *[("plain", name) for name in ("workdir-rest", "scratch-root") * 2],
    *[("plain", name) for name in IN_SCRATCH * 3],
]
# The folder of runs is on a disk that has no faults.
_PROGRAM = """\
#!/bin/bash
{header}
index=${{SLURM_ARRAY_TASK_ID:--}}
note() {{ echo "$1 ${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}} $index $EPOCHREALTIME $2" >>{runs}; }}
note start -
echo "{name} begins"
sleep {seconds}
{read}
note read "${{word:-nothing}}"
code={code}
{write}
echo "{{\\"word\\": \\"$word\\", \\"index\\": \\"$index\\"}}" >"$GRID_RESULT"
echo "{name} ends $index"
note exit $code
exit $code
{padding}"""


@dataclass(frozen=True)
class Task:
    """`word` is in its input. `code` is what its program exits with; an endless one is cancelled at its time-out."""

    name: str
    kind: str
    workers: tuple[str, ...]
    word: str
    code: int
    record: bool
    spec: dict[str, Any]

    @property
    def indices(self) -> list[str]:
        return [str(index) for index in range(ELEMENTS)] if self.kind == "array" else ["-"]

    def letter(self) -> dict[str, Any]:
        timeout = 10 if self.kind == "endless" else None
        return {"name": self.name, "kind": self.kind, "record": self.record, "timeout": timeout, "spec": self.spec}


def _task(folder: Path, name: str, kind: str, workers: tuple[str, ...], turn: int, dice: random.Random) -> Task:
    word = f"{name}.{dice.getrandbits(48):012x}"
    # Same names come back every fourth round, to a folder that still holds the files of that time.
    mark = str(turn % 4) if kind == "same names" else f"-{name}" if workers[0] in IN_WORKDIR else ""
    spec: dict[str, Any] = {"name": name, "memory": "10M"}
    parts = {"header": "", "padding": "", "read": f"word={word}", "write": ""}
    if kind != "no files":
        (folder / "inputs" / name).write_text(f"{word}\n")
        outputs = [f"{name}_{index}" for index in range(ELEMENTS)] if kind == "array" else [f"{name}_-"]
        spec["inputs"] = {f"in{mark}": str(folder / "inputs" / name)}
        spec["outputs"] = {f"out{mark}_{file.rpartition('_')[2]}": f"outputs/{file}" for file in outputs}
        parts["read"] = f"read -r word <in{mark}"
        parts["write"] = f'echo "$word $index" >out{mark}_$index || code={CANNOT_WRITE}'
    if kind == "array":
        spec["array"] = ELEMENTS
    elif kind == "same log":
        parts["header"] = "#SBATCH --output=all.log"
    elif kind == "large":
        parts["padding"] = base64.encodebytes(dice.randbytes(dice.randint(60_000, 150_000))).decode()
    code = 3 if kind in ("plain", "no files", "crowd") and dice.random() < 0.2 else 0
    seconds = {"endless": 3600, "same log": 2, "same names": 1}.get(kind, round(dice.uniform(0, 1), 1))
    spec["script"] = _PROGRAM.format(name=name, runs=folder / "runs" / name, seconds=seconds, code=code, **parts)
    record = kind == "endless" or (kind != "crowd" and dice.random() < 0.5)
    return Task(name, kind, workers, word, code, record, spec)


def groups(folder: Path, count: int, dice: random.Random) -> Iterator[list[Task]]:
    """Yield `count` tasks with files, and those without between them. A crowd is one task for several processes."""
    names = map(f"soak{uuid.uuid4().hex[:6]}n{{:05}}".format, itertools.count())
    for turn in itertools.count():
        for kind, *workers in _ROUND:
            if not count:
                return
            shares = [tuple(workers)] if kind == "crowd" else [(worker,) for worker in workers[:count]]
            count -= 0 if kind == "no files" else len(shares)
            yield [_task(folder, next(names), kind, share, turn, dice) for share in shares]
