"""The lines that give a job its `code`."""

from __future__ import annotations

import base64
import posixpath
from collections.abc import Iterator
from shlex import quote

from gridjobs.backend import Submission

# Without the setting `scratch`, the tasks' folders are here, under the connection's base.
FOLDERS = ".gridjobs/work"


def folder_of(job: Submission) -> str:
    """Return where the submitter has unpacked the code, on a cluster with files."""
    return posixpath.join(job.shipment.folders, job.family)


def untar(job: Submission) -> str:
    """Return a command that unpacks its input. Inputs that have come first stay on top."""
    kept = (quote(f"--exclude={posixpath.normpath(inside)}") for inside in job.spec.inputs)
    return " ".join(['tar -xzmof - -C "$GRID_CODE"', *kept])


def code_lines(job: Submission, unpack: str, *, here: bool) -> Iterator[str]:
    shipment = job.shipment
    if shipment.store:
        yield f"export GRID_STORE={quote(shipment.store)}"
    if not shipment.code:
        return
    if shipment.folders:
        yield f"export GRID_CODE={quote(folder_of(job))}"
        yield f'[ "$(cat "$GRID_CODE/.gridjobs/code1/digest" 2>/dev/null)" = {shipment.code} ] ||'
        yield '  grid_end 1 "the code in $GRID_CODE is gone, is another, or cannot be seen from $(uname -n)"'
        return
    parent = "$PWD" if job.own_folder else "$GRID_TMP"
    yield "GRID_CODE=$PWD" if here else f'GRID_CODE=$(mktemp -d "{parent}/code.XXXXXX")'
    unpack = unpack or f"printf %s {base64.b64encode(shipment.archive).decode()} | base64 -d | {untar(job)}"
    yield f"export GRID_CODE; {unpack} || grid_end 1 'cannot unpack the code'"
    if shipment.starts_in_code:
        yield 'cd "$GRID_CODE"'


def path_lines(job: Submission) -> Iterator[str]:
    """These come after `setup`, so that the project's packages win over those of a module."""
    if job.shipment.code:
        yield 'if [ -d "$GRID_CODE/src" ]; then PYTHONPATH=$GRID_CODE/src${PYTHONPATH:+:$PYTHONPATH}; fi'
        yield 'export PYTHONPATH="$GRID_CODE${PYTHONPATH:+:$PYTHONPATH}"'
