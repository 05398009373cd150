"""Turns one of the product's safeguards off, in the calling process, to show that the soak's check then fails."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from gridjobs.backends.slurm.backend import SlurmBackend
from gridjobs.client import closings
from gridjobs.launch import seal
from gridjobs.launch.result import MARK, TAIL_BYTES

_ANY_RESULT = re.compile(re.escape(MARK.encode()) + rb" 2 \S+\] (.*)")


def _swap(owner: object, name: str, new: object) -> None:
    """Unlike an assignment, this fails if the product no longer has the name."""
    patch.object(owner, name, new).start()


async def find_nothing(self: object, jobs: object) -> dict[str, Any]:
    return {}


def _no_look_up() -> None:
    _swap(SlurmBackend, "find", find_nothing)


def _no_whole() -> None:
    """A script runs as far as it has arrived, and the look-up takes it for the job."""
    _swap(seal, "whole", lambda token, directives, lines: "\n".join(["#!/bin/sh", *directives, *lines, ""]))
    _swap(seal, "is_cut", lambda script, token: False)


def _no_claim() -> None:
    """Every job takes itself for the winner."""

    def lines(token: str, ledger: seal.Ledger, on_exit: Sequence[str], on_win: Sequence[str]) -> list[str]:
        return [f'grid_seal={ledger.folder}/{token}; grid_job="{ledger.job_id}"', *on_win]

    _swap(seal, "claim_lines", lines)


def _no_identity() -> None:
    """The result is the last one in the job's log, whoever wrote it."""
    look = closings._look

    async def look_in_log(session: Any, ref: Any, element: int | None, due: bool) -> closings.Arrival:
        arrival = await look(session, ref, element, due)
        if arrival.closing and (results := _ANY_RESULT.findall(await session.backend.tail(ref, element, TAIL_BYTES))):
            return replace(arrival, closing=replace(arrival.closing, body=results[-1]))
        return arrival

    _swap(closings, "_look", look_in_log)


def _no_closing() -> None:
    """Nothing is waited for, or missed, once Slurm says that the job has ended."""
    _swap(closings, "is_due", lambda session, ref, item: False)
    _swap(closings, "deadline_for", lambda session, ref, item: 0.0)


SWITCHES = {
    "look-up": _no_look_up,
    "whole": _no_whole,
    "claim": _no_claim,
    "identity": _no_identity,
    "closing": _no_closing,
}
