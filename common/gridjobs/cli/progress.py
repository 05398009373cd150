"""What `run` and `wait` show while jobs are under way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from gridjobs.cli.tables import brief_json, run_time, state_of
from gridjobs.cli.terminal import Terminal, plain
from gridjobs.client.chores import CHORE_NAMES
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.steps import Done
from gridjobs.model import JobHandle, JobState, JobStatus

_MOST_ROWS = 8


class Progress(Reporter):
    """`quiet` leaves only warnings and failures. With `as_json`, standard output is kept for the outcome."""

    def __init__(self, terminal: Terminal, *, quiet: bool, as_json: bool) -> None:
        super().__init__()
        self._terminal, self._quiet, self._as_json = terminal, quiet, as_json
        self._live: dict[tuple[str, JobHandle], JobStatus] = {}
        self._spinner = Spinner("dots")
        self.submitted: dict[tuple[str, JobHandle], None] = {}
        # A terminal or a pipe takes any amount, unlike an engine's log.
        self.log_limit = "0" if quiet else "1000P"

    def info(self, message: str) -> None:
        if not self._quiet:
            self._terminal.say(self.masked(message))

    def warning(self, message: str) -> None:
        self._terminal.say(self.masked(message), "yellow")

    def output(self, lines: Sequence[str]) -> None:
        self._terminal.lines(map(self.masked, lines), aside=self._as_json)

    async def changed(self, cluster: str, status: JobStatus) -> None:
        if (status.handle.refs or status.state is JobState.QUEUED) and status.name not in CHORE_NAMES.values():
            self.submitted[cluster, status.handle] = None
        if status.state.ended:
            self._live.pop((cluster, status.handle), None)
        else:
            self._live[cluster, status.handle] = status

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """On a terminal, keep a line for each live job below the output."""
        terminal = self._terminal
        if self._quiet or not terminal.err.is_interactive:
            yield
            return
        with Live(
            console=terminal.err,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ):
            terminal.is_live = True
            try:
                yield
            finally:
                terminal.is_live = False

    def _render(self) -> RenderableType:
        statuses = list(self._live.values())
        grid = Table.grid(padding=(0, 1))
        for status in statuses[:_MOST_ROWS]:
            cells: list[RenderableType] = [self._spinner, plain(f"{status.handle.id} {status.name}"), state_of(status)]
            cells.append(run_time(status))
            if status.elements:
                ended = sum(element.state.ended for element in status.elements.values())
                cells.append(ProgressBar(len(status.elements), ended, width=16))
            grid.add_row(*cells, plain(self.masked(status.reason), "dim"))
        if len(statuses) > _MOST_ROWS:
            grid.add_row("", f"and {len(statuses) - _MOST_ROWS} more")
        return grid

    def conclude(self, done: Done) -> None:
        """Say what the running account has not: the result, or why the task failed and what to change."""
        outcome = done.outcome
        if outcome.state is not JobState.SUCCEEDED:
            self._terminal.error(done.message)
            return
        if outcome.failed_indices:
            self.warning(done.message.rpartition("\n")[2])
        if outcome.result is not None and not self._as_json and not self._quiet:
            self._terminal.say(self.masked(f"Result: {brief_json(outcome.result)}"), "")
