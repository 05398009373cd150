"""An array whose elements are the calls of different callers: each is told of its own end alone."""

from __future__ import annotations

from dataclasses import replace

from gridjobs.lifecycle.policy import Pack, RunOptions
from gridjobs.lifecycle.steps import Done
from gridjobs.lifecycle.wording import happened, mend
from gridjobs.model import ElementStatus, JobHandle, JobState, JobStatus, Outcome
from gridjobs.model.array import MAX_ELEMENTS
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.values import traceback_in


def options_for_calls(options: RunOptions, pack: Pack) -> RunOptions:
    """Return the options of an array of calls. No call's failure fails it, so the others' files must all arrive."""
    if options.key is not None or options.replicas > 1:
        raise InvalidSpec("Calls that are packed share their jobs, so they can have neither a key nor replicas")
    return RunOptions(**{**dict(options), "pack": pack, "allow_failures": MAX_ELEMENTS})


def done_of(handle: JobHandle, index: int, item: ElementStatus, whole_result: object = None) -> Done:
    outcome = Outcome(
        state=item.state,
        handle=handle,
        exit_code=item.exit_code,
        cause=item.cause,
        reason=item.reason,
        result=item.result,
    )
    lines = (f"Element {index} of job {handle.id} {happened(item)}", mend(item), traceback_in(item.result))
    return Done(outcome, "\n".join(filter(None, lines)).rstrip(), True, whole_result)


class Elements:
    """The ends of an array's elements, which are numbered from 0."""

    def __init__(self, done: Done) -> None:
        self._done = done
        self._latest: dict[int, JobStatus] = {index: job for job in done.outcome.jobs for index in job.elements or ()}

    def done(self, index: int, *, has_outputs: bool) -> Done:
        done, job = self._done, self._latest.get(index)
        item = job.elements[index] if job and job.elements else None
        has_failed = done.outcome.state is not JobState.SUCCEEDED
        in_doubt = (JobState.CANCELLED, JobState.SUCCEEDED) if has_outputs else (JobState.CANCELLED,)
        if has_failed and (item is None or item.state in in_doubt):
            # The task knows why it was refused or cancelled, and why the files may not be there.
            return Done(replace(done.outcome, result=None, jobs=()), done.message)
        item = item or ElementStatus(state=JobState.LOST, reason="no job has reported on it")
        return done_of((job or done.outcome).handle, index, item, done.whole_result and done.whole_result[index])
