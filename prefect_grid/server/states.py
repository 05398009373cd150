"""What a flow run's state means for its jobs."""

from __future__ import annotations

from prefect.client.schemas.objects import FlowRun

DEFERRED = "AwaitingJob"


def is_cancelled(run: FlowRun | None) -> bool:
    """Return whether a run has been cancelled or deleted, or is being cancelled."""
    return run is None or (run.state is not None and (run.state.is_cancelling() or run.state.is_cancelled()))


def wants_no_jobs(run: FlowRun | None) -> bool:
    return run is None or is_cancelled(run) or run.state_name == "TimedOut"


def goes_on_elsewhere(run: FlowRun | None) -> bool:
    """Return whether a run has been rescheduled or suspended, so that its body will start again from the top."""
    if run is None or (state := run.state) is None:
        return False
    return state.is_scheduled() or state.is_pending() or (state.is_paused() and state.state_details.pause_reschedule)


def is_deferred(run: FlowRun | None) -> bool:
    return run is not None and run.state_name == DEFERRED
