"""Runs one element of a job: copies its output, holds it to its limits, obeys orders, and writes the verdict."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from gridjobs.backends.local import disk, tree
from gridjobs.backends.local.daemon import Inbox, wake_dispatcher
from gridjobs.backends.local.memory import Meter
from gridjobs.backends.local.records import Definition, Verdict
from gridjobs.backends.local.store import Layout, private

# A job this short may have had its peak between two samples, so the kernel's own mark decides.
_SHORT_JOB_SECONDS = 30
_LEFTOVER_SECONDS = 2
_CANCELLED = Verdict("cancelled", reason="cancelled on request")


class Run(NamedTuple):
    """One start of one element. `id` is unique on this host."""

    id: str
    job: int
    element: int
    devices: Sequence[str]
    definition: Definition
    secrets: Mapping[str, str]


def supervise(layout: Layout, run: Run, orders: int) -> None:
    """Do a supervisor's whole work, in a process forked for it."""
    supervisor = _Supervisor(layout, run, Inbox(orders))
    try:
        verdict = supervisor.watch()
    except OSError as error:
        tree.kill(supervisor.processes)
        cause = "unknown" if supervisor.leader else "never_started"
        reason = f"the job could not be run: {error}"
        if disk.is_to_blame(error, layout):
            what = "it was killed, as its output cannot be kept" if supervisor.leader else "the job could not be run"
            reason = f"{what}: {disk.full(error.filename or layout.folder)} ({error.strerror})"
        verdict = Verdict("failed", cause, reason=reason)
    with contextlib.suppress(FileNotFoundError):
        _hand_in(layout, run, verdict._replace(ended=time.time()))
        wake_dispatcher(layout)


def _hand_in(layout: Layout, run: Run, verdict: Verdict) -> None:
    """Write the verdict. To leave without one would lose the job, so this waits for room."""
    draft = layout.verdict_draft(run.id)
    while True:
        try:
            with open(draft, "r+") as file:
                json.dump(verdict._asdict(), file)
            draft.rename(layout.verdict(run.id))
            return
        except OSError as error:
            # Some file systems need room even to overwrite.
            if not disk.is_to_blame(error, layout):
                raise
        disk.release_reserve(layout)
        time.sleep(1)


def _megabytes(size: int) -> str:
    return f"{-(-size // 2**20)}M"


class _Supervisor:
    def __init__(self, layout: Layout, run: Run, inbox: Inbox) -> None:
        self._layout, self._run, self._inbox = layout, run, inbox
        self._memory = Meter(run.definition.need.memory)
        self._adopts = tree.adopt_orphans()
        self.leader: subprocess.Popen[bytes] | None = None
        self._childless = self._is_stopped = False
        self._pipes: list[int] = []
        self._known: list[psutil.Process] = []
        self._began = time.monotonic()
        self._paused_at: float | None = None
        self._next_sample = self._next_search = self._began + 0.05

    def processes(self) -> list[psutil.Process]:
        if self._adopts:
            self._known = [] if self._childless else tree.descendants()
        else:
            self._known = tree.marked(self._run.id, [*self._known, *tree.descendants()])
        return self._known

    def watch(self) -> Verdict:
        with open(self._layout.output(self._run.job, self._run.element), "ab", 0, opener=private) as self._output:
            self._give_up_restart()
            self.leader = leader = self._start()
            verdict = None
            while verdict is None and leader.returncode is None:
                orders = self._wait(self._next_sample - time.monotonic())
                if leader.returncode is None:
                    verdict = self._obey(orders) or self._check_limits()
            grace, self._is_stopped = self._run.definition.kill_after, verdict is not None
            if verdict is None:
                verdict, grace = self._verdict_of(leader.returncode), min(grace, _LEFTOVER_SECONDS)
            self._stop(0 if verdict.cause == "out_of_memory" else grace)
        return self._with_usage(verdict)

    def _give_up_restart(self) -> None:
        """From here on the element is never started again, not even after a power cut."""
        mark = self._layout.unstarted(self._run.id)
        mark.unlink()
        folder = os.open(mark.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _start(self) -> subprocess.Popen[bytes]:
        run, definition = self._run, self._run.definition
        environment = {
            **definition.environment,
            **({"CUDA_VISIBLE_DEVICES": ",".join(run.devices)} if definition.devices else {}),
            **run.secrets,
            tree.RUN_VARIABLE: run.id,
            "GRID_LOCAL_INDEX": str(run.element),
            "GRID_LOCAL_FOLDER": str(self._layout.runs / run.id),
        }
        # Through a pipe, since `echo >/dev/stderr` would empty a file.
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._pipes = [reader]
        try:
            os.makedirs(definition.workdir, 0o777 & ~definition.umask, exist_ok=True)
            return subprocess.Popen(
                ["/bin/sh", self._layout.script(run.job)],
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                cwd=definition.workdir,
                env=environment,
                umask=definition.umask,
                start_new_session=True,
            )
        finally:
            os.close(writer)

    def _wait(self, seconds: float) -> list[str]:
        orders = self._inbox.wait(seconds, *self._pipes)
        self._reap()
        self._copy_output()
        return orders

    def _reap(self) -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if self.leader and child[0] == self.leader.pid and self.leader.returncode is None:
                    self.leader.returncode = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            self._childless = True

    def _copy_output(self) -> None:
        # Bounded, so that a job which prints without pause is still held to its limits.
        with contextlib.suppress(BlockingIOError):
            for _ in range(64 if self._pipes else 0):
                if not (data := os.read(self._pipes[0], 2**16)):
                    os.close(self._pipes.pop())
                    break
                self._keep(data)

    def _keep(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._output.write(rest) :]
        except OSError:
            # A job that has ended keeps its verdict. Its reader warns if the closing line is missing.
            if not (self._is_stopped or data.startswith(b"[gridjobs result")):
                raise

    def _obey(self, orders: Sequence[str]) -> Verdict | None:
        assert self.leader is not None
        for order in orders:
            if order == "cancel":
                return _CANCELLED
            if order == "suspend" and self._paused_at is None:
                self._paused_at = time.monotonic()
                stopped: set[psutil.Process] = set()
                while fresh := set(self.processes()) - stopped:
                    tree.send(fresh, signal.SIGSTOP)
                    stopped |= fresh
            elif order == "resume" and self._paused_at is not None:
                self._began += time.monotonic() - self._paused_at
                self._paused_at = None
                tree.send(self.processes(), signal.SIGCONT)
            elif order.startswith("SIG"):
                # Not to our own script, which has to stay and report how the program ended.
                tree.send([p for p in self.processes() if p.pid != self.leader.pid], signal.Signals[order])
        return None

    def _check_limits(self) -> Verdict | None:
        now = time.monotonic()
        if now < self._next_sample:
            return None
        if self._inbox.erased:
            return _CANCELLED
        age, limit = (self._paused_at or now) - self._began, self._run.definition.time_limit
        if limit and age >= limit:
            return Verdict("failed", "time_limit", reason="stopped at its time limit")
        self._sample_memory(now, age)
        self._next_sample = now + min(0.05 + age / 20, 0.2 if self._memory.limit else 0.5)
        return self._out_of_memory()

    def _sample_memory(self, now: float, age: float) -> None:
        # The search reads every process on the host, so it gets a hundredth of one CPU, after the first seconds.
        if now >= self._next_search:
            began = time.process_time()
            self.processes()
            self._next_search = now + max(min(age / 4, 1), (time.process_time() - began) * min(age * 10, 100))
        self._memory.sample(self._known)

    def _out_of_memory(self) -> Verdict | None:
        if not self._memory.exceeded:
            return None
        reason = f"it used {_megabytes(self._memory.peak)} of memory, and asked for {_megabytes(self._memory.limit)}"
        return Verdict("failed", "out_of_memory", reason=reason)

    def _verdict_of(self, code: int) -> Verdict:
        if time.monotonic() - self._began < _SHORT_JOB_SECONDS:
            self._memory.read_kernels_mark()
        if verdict := self._out_of_memory():
            return verdict
        if not code:
            return Verdict("succeeded", exit_code=0)
        # The program's own complaint may have found no room.
        folders = (self._run.definition.workdir, self._layout.folder)
        notes = [disk.full(folder) for folder in folders if disk.is_full(folder)][:1]
        if code < 0:
            how = f"ended by signal {-code} ({signal.strsignal(-code)})"
            return Verdict("failed", "signal", 128 - code, "; ".join([how, *notes]))
        return Verdict("failed", "exit_code", code, "".join(notes))

    def _stop(self, grace: float) -> None:
        if grace and (processes := self.processes()):
            tree.send(processes, signal.SIGTERM)
            tree.send(processes, signal.SIGCONT)
            deadline = time.monotonic() + grace
            while time.monotonic() < deadline and self.processes():
                pause = min(time.monotonic() + 0.1, deadline)
                while time.monotonic() < pause and not (self._adopts and self._childless):
                    self._wait(pause - time.monotonic())
        tree.kill(self.processes)
        self._wait(0)

    def _with_usage(self, verdict: Verdict) -> Verdict:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return verdict._replace(
            cpu_seconds=round(used.ru_utime + used.ru_stime, 3), peak_memory=self._memory.peak or None
        )
