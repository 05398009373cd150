"""What is left to do when a flow ends by Ctrl-C, once its tasks have stopped."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from uuid import UUID

import httpx
from prefect.client.schemas.objects import State
from prefect.states import Crashed

from gridjobs.engine.running import Reporter, block_on
from prefect_grid.runtime import interrupts
from prefect_grid.runtime.caller import Caller
from prefect_grid.runtime.cancelling import cancel_documented, listed
from prefect_grid.runtime.scope import Scope
from prefect_grid.server.api import BRIEFLY, Server
from prefect_grid.server.records import TASK, Document


def watch_for_ctrl_c(caller: Caller) -> None:
    """See to it that no flow around the caller ends by Ctrl-C with a task's job still running."""
    for run_id, runner in caller.task_runners.items():
        interrupts.clean_up_after(runner, functools.partial(_clean_up, caller, run_id))


def _clean_up(caller: Caller, run_id: UUID) -> None:
    # An async flow that was blocked is cancelled only as Prefect reports its crash, and would stay Running for ever.
    unreported = interrupts.is_yet_to_be_told()

    async def clean_up() -> None:
        async with Server(BRIEFLY) as server:
            if run_id == caller.root_id:
                await _cancel_the_rest(caller, server)
            if unreported:
                crashed: State[Any] = Crashed(message="Execution was aborted by an interrupt signal.")
                await server.call(lambda client: client.set_flow_run_state(run_id, crashed))

    with contextlib.suppress(httpx.HTTPError):
        block_on(clean_up())


async def _cancel_the_rest(caller: Caller, server: Server) -> None:
    """Cancel the jobs whose tasks could not, such as those of a process that has died, and name those that stay."""
    scope = Scope.of(caller)
    await scope.until_idle()
    stored = await Document.all_of(server, caller.flow_run_ids[0], TASK)
    seen_to = {slot for slot, own in scope.documents.items() if own.hurry.is_set() and not own.unstopped}
    left = [document for slot, document in stored.items() if slot not in seen_to and document.live]
    if awaited := [document for document in left if document.contents.awaited]:
        scope.announce_ctrl_c(caller)
        await cancel_documented(server, awaited, Reporter(caller.logger))
    if kept := listed(job for document in left if not document.contents.awaited for job in document.unstopped):
        caller.logger.warning("Ctrl-C does not cancel what submit_job has started: %s", kept)
