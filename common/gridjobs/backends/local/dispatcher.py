"""The one process for each state folder that starts queued jobs and records how they end. It exits when idle.

It holds no state of its own: if it is killed, jobs run on, and the next client or ending job starts another.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import sqlite3
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from gridjobs.backends.local import disk, tree
from gridjobs.backends.local.daemon import Inbox, tell
from gridjobs.backends.local.records import Definition, Verdict
from gridjobs.backends.local.scheduling import Holder, decide
from gridjobs.backends.local.store import ACTIVE, Layout, Store, private
from gridjobs.backends.local.supervisor import Run, supervise

_IDLE_SECONDS = 3
_PRUNE_SECONDS = 3600
_LOG_BYTES = 2**20
_VERDICT_BYTES = 1024
_LOST = Verdict("lost", reason="its supervisor died, so nobody saw how it ended; what was left of it has been killed")


def main() -> None:
    layout = Layout(Path(sys.argv[2]))
    if os.fork():
        os._exit(0)
    # What the submitter ignored or blocked would be passed on to every job.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    os.umask(0o022)
    tree.adopt_orphans()
    with contextlib.closing(Store(layout)) as store:
        # A client that came while we were leaving counts on us, so look again once the lock is let go.
        while _serve(store) and store.has_work():
            pass


def _serve(store: Store) -> bool:
    """Work until idle. Return False if this is, or has become, none of our business."""
    with open(store.layout.lock, "a", opener=private) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        with contextlib.closing(Inbox(Inbox.open(store.layout.bell))) as inbox:
            dispatcher = _Dispatcher(store)
            dispatcher.step()
            _detach_output(store.layout)
            busy_at = time.monotonic()
            while time.monotonic() - busy_at < _IDLE_SECONDS:
                inbox.wait(1)
                if inbox.erased:
                    return False
                try:
                    if not dispatcher.step():
                        continue
                except (OSError, sqlite3.OperationalError) as error:
                    # A full disk or too many processes: the jobs stay as they are until it passes.
                    if disk.is_to_blame(error, store.layout):
                        disk.release_reserve(store.layout)
                        store.shrink()
                    else:
                        with contextlib.suppress(OSError):
                            traceback.print_exc()
                    time.sleep(1)
                busy_at = time.monotonic()
            store.prune()
    return True


def _detach_output(layout: Layout) -> None:
    with open(layout.log, "a", opener=private) as log:
        if log.tell() > _LOG_BYTES:
            log.truncate(0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


class _Dispatcher:
    def __init__(self, store: Store) -> None:
        self._store, self._layout = store, store.layout
        self._definitions: dict[int, Definition] = {}
        self._own_runs: set[str] = set()
        self._pruned_at = time.monotonic()

    def step(self) -> bool:
        """Record what has ended and start what fits. Say whether there is work left."""
        store = self._store
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        ended = [(row, verdict) for row in self._active() if (verdict := self._verdict(row))]
        with store.writing():
            for row, verdict in ended:
                if verdict is _LOST and self._was_left_unstarted(row["run"]):
                    store.put_back(row["job"], row["element"])
                else:
                    store.end(row["job"], row["element"], verdict)
        for row, _ in ended:
            self._own_runs.discard(row["run"])
            shutil.rmtree(self._layout.runs / row["run"], ignore_errors=True)
        while self._start_some():
            pass
        if time.monotonic() - self._pruned_at > _PRUNE_SECONDS:
            self._pruned_at = time.monotonic()
            store.prune()
        return store.has_work()

    def _active(self) -> list[sqlite3.Row]:
        columns = "job, element, run, devices, cancelled"
        return self._store.rows(f"SELECT {columns} FROM elements JOIN jobs ON id = job WHERE {ACTIVE}")

    def _verdict(self, row: sqlite3.Row) -> Verdict | None:
        run = row["run"]
        # In this order: a supervisor writes its verdict and then exits.
        alive = tell(self._layout.orders(run), "cancel" if row["cancelled"] else "")
        if verdict := self._layout.read_verdict(run):
            return verdict
        if alive:
            return None
        # Where orphans are adopted, the only processes that are under us but under no supervisor are strays.
        tree.kill(lambda: tree.marked(run, tree.descendants()))
        return _LOST

    def _was_left_unstarted(self, run: str) -> bool:
        # Not one of our own, or a supervisor that cannot begin would be made again without end.
        return run not in self._own_runs and self._layout.unstarted(run).exists()

    def _start_some(self) -> bool:
        """Start a batch, small enough for any limit on open files. Say whether more could start."""
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as unrecorded:
            with self._store.writing():
                starts = self._decide()
                runs = [run for holder in starts[:32] if (run := self._claim(holder))]
                for run in runs:
                    unrecorded.callback(shutil.rmtree, self._layout.runs / run.id, ignore_errors=True)
                # Opened ahead of the commit, so that whoever sees an element running finds someone listening.
                fifos = [self._open_orders(run, opened) for run in runs]
            unrecorded.pop_all()
            # The start is on record first: after a crash just here, the next dispatcher queues the element again.
            for job in {run.job for run in runs if run.secrets}:
                if self._next_element(job) is None:
                    self._layout.secrets(job).unlink(missing_ok=True)
            for run, fifo in zip(runs, fifos, strict=True):
                self._fork(run, fifo)
        return len(starts) > len(runs)

    def _decide(self) -> list[Holder]:
        store = self._store
        jobs = {row["id"]: row for row in store.rows("SELECT id, held, waiting FROM jobs WHERE ended IS NULL")}
        known = self._definitions
        self._definitions = {
            job: known.get(job) or Definition.loads(store.rows("SELECT definition FROM jobs WHERE id = ?", job)[0][0])
            for job in jobs
        }
        # No more elements can start than there are CPUs, and counting on would make a large array quadratic.
        most = max((definition.limit.cpus for definition in self._definitions.values()), default=0) + 1
        count = "SELECT count(*) FROM (SELECT 1 FROM elements WHERE state = 'queued' AND job = id LIMIT ?)"
        queued = store.rows(f"SELECT id, ({count}) FROM jobs WHERE ended IS NULL AND NOT held", most)
        running = [Holder(row["job"], row["devices"].split()) for row in self._active()]
        decision = decide(self._definitions, {row[0]: row[1] for row in queued if row[1]}, running)
        changed = [(reason, job) for job, reason in decision.reasons.items() if reason != jobs[job]["waiting"]]
        store.db.executemany("UPDATE jobs SET waiting = ? WHERE id = ?", changed)
        return decision.starts

    def _next_element(self, job: int) -> int | None:
        query = "SELECT min(element) FROM elements INDEXED BY elements_by_state WHERE state = 'queued' AND job = ?"
        element: int | None = self._store.rows(query, job)[0][0]
        return element

    def _claim(self, holder: Holder) -> Run | None:
        job, definition = holder.job, self._definitions[holder.job]
        element = self._next_element(job)
        assert element is not None
        try:
            secrets = json.loads(self._layout.secrets(job).read_bytes()) if definition.has_secrets else {}
        except (FileNotFoundError, ValueError):
            self._store.end(job, element, Verdict("failed", "never_started", reason="its stored secrets are gone"))
            return None
        run = Run(os.urandom(12).hex(), job, element, holder.devices, definition, secrets)
        self._store.db.execute(
            "UPDATE elements SET state = 'running', run = ?, devices = ?, started = ? WHERE job = ? AND element = ?",
            (run.id, " ".join(run.devices), time.time(), job, element),
        )
        return run

    def _open_orders(self, run: Run, opened: contextlib.ExitStack) -> int:
        (self._layout.runs / run.id).mkdir(0o700)
        self._layout.unstarted(run.id).touch(0o600)
        with open(self._layout.verdict_draft(run.id), "wb", opener=private) as draft:
            draft.write(b" " * _VERDICT_BYTES)
        os.mkfifo(self._layout.orders(run.id), 0o600)
        fifo = Inbox.open(self._layout.orders(run.id))
        opened.callback(os.close, fifo)
        return fifo

    def _fork(self, run: Run, fifo: int) -> None:
        self._own_runs.add(run.id)
        try:
            if os.fork() == 0:
                self._become_supervisor(run, fifo)
        except OSError as error:
            with self._store.writing():
                verdict = Verdict("failed", "never_started", reason=f"no process could be made for it: {error}")
                self._store.end(run.job, run.element, verdict)

    def _become_supervisor(self, run: Run, fifo: int) -> NoReturn:
        """Never returns, and never touches the database: its connection belongs to the parent."""
        try:
            signal.set_wakeup_fd(-1)
            os.setsid()
            _detach_output(self._layout)
            os.closerange(3, fifo)
            os.closerange(fifo + 1, 1024)
            supervise(self._layout, run, fifo)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
