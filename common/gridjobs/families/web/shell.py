"""Gets the job's script through platforms that take one line and rewrite it, and reads how it ended."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from gridjobs.backend import Submission
from gridjobs.launch import seal
from gridjobs.launch.script import TIME_LIMIT_CODE, TIME_LIMIT_MARK, Stage, job_script
from gridjobs.model import MAX_VALUE_BYTES, Cause, JobSpec, JobStatus
from gridjobs.model.errors import InvalidSpec

# Leaves room for what a platform puts around the line, within Linux's limit on one argument.
MAX_LINE_BYTES = MAX_VALUE_BYTES - 8000
# What the script of a job without a seal says.
_EXIT_MARK = "gridjobs: the job ended with exit code "
_UNSAFE = re.compile(rb"[^A-Za-z0-9 _=./:,;|&<>(){}\[\]+*?@~^-]")


def escaped(script: str) -> str:
    """Return text that `printf %b` turns back into the script. Kubernetes and Ray would rewrite `$$` and `${X}`."""
    return _UNSAFE.sub(
        lambda match: b"\\n" if match[0] == b"\n" else b"\\0%03o" % match[0][0], script.encode()
    ).decode()


def has_seal(line: object) -> bool | None:
    """Say whether text that holds an escaped script is that of a sealed job; None if the platform left it out."""
    start = str(line).partition(escaped("#!/bin/sh\n"))[2][:100]
    return seal.is_sealed(start.replace(escaped("'"), "'")) if start else None


def check_size(size: int) -> None:
    if size > MAX_LINE_BYTES:
        raise InvalidSpec(
            f"The job's program and variables take {size:,} bytes as this cluster passes them on, and the limit is "
            f"{MAX_LINE_BYTES:,}; put the script on the cluster and name it as script_path"
        )


def one_line(job: Submission, stage: Stage) -> str:
    """Return a shell line that runs the job's script and needs nothing but `sh`."""
    line = f"""/bin/sh -c "$(printf %b '{escaped(job_script(job, stage))}')\""""
    check_size(len(line))
    return line


def limit_seconds(spec: JobSpec) -> int | None:
    return math.ceil(spec.time_limit.total_seconds()) if spec.time_limit else None


def volcano_ranks(spec: JobSpec, task: str) -> Mapping[str, str]:
    """Return the rank variables for a job that Volcano runs as one pod on each node."""
    if (spec.nodes or 1) == 1:
        return {}
    return {
        "GRID_RANK": "$VC_TASK_INDEX",
        "GRID_NODE_RANK": "$VC_TASK_INDEX",
        "GRID_NODES": str(spec.nodes),
        "GRID_HEAD_ADDR": f"${{VC_{task.upper()}_HOSTS%%,*}}",
    }


def explained(status: JobStatus, tail: bytes) -> JobStatus:
    """Add to the failure of a job without a seal what its script said at the end of the output."""
    if status.exit_code is None and (codes := re.findall(re.escape(_EXIT_MARK.encode()) + rb"(\d{1,3})", tail)):
        status = replace(status, exit_code=int(codes[-1]))
    if status.exit_code == TIME_LIMIT_CODE and TIME_LIMIT_MARK.encode() in tail:
        return replace(status, cause=Cause.TIME_LIMIT, exit_code=None, reason="the job ran past its time limit")
    return replace(status, cause=Cause.EXIT_CODE) if status.exit_code and status.cause is Cause.UNKNOWN else status
