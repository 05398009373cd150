"""The end of a job's output, which the worker logs again: the triggerer's log may be on a disk that nobody reads."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_grid.runtime.task import TaskReporter, TaskView
from gridjobs.engine.running import ClusterClient, News, Wait, last_lines_of

_LINES = 200
_LINE_LENGTH = 500


class RememberingReporter(TaskReporter):
    def __init__(self, logger: Any, task: TaskView | None) -> None:
        super().__init__(logger, task)
        self._recent: deque[str] = deque(maxlen=_LINES)

    def output(self, lines: Sequence[str]) -> None:
        super().output(lines)
        self._recent.extend(lines[-_LINES:])

    async def last_lines(
        self, wait: Wait, news: News, clusters: Mapping[str, ClusterClient], *, saw_all: bool
    ) -> list[dict[str, Any]]:
        """Return what to log of the jobs that have ended. The cluster is asked only for what did not pass here."""
        found = []
        for job in wait.jobs:
            status, cluster = news.statuses.get(job.number), clusters[job.cluster]
            if job.follow and status and status.state.ended and cluster.backend.capabilities.output:
                if not wait.log_limit:
                    lines = []
                elif saw_all and len(wait.jobs) == 1:
                    lines = list(self._recent)
                else:
                    lines = await last_lines_of(cluster.session, status, _LINES)
                where = f"gridjobs logs '{job.handle!s:.2000}' --on '{cluster.settings.url}'"
                shown = [self.masked(line)[:_LINE_LENGTH] for line in lines]
                found.append({"id": job.handle.id, "lines": shown, "where": where})
        return found


def show(log: Any, endings: Sequence[Mapping[str, Any]]) -> None:
    for ending in endings:
        if ending["lines"]:
            log.info("::group::The last %d lines of job %s", len(ending["lines"]), ending["id"])
            log.info("%s", "\n".join(f"| {line}" for line in ending["lines"]))
            log.info("::endgroup::")
        log.info("For all of job %s's output: %s", ending["id"], ending["where"])
