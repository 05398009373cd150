"""The state folder: one SQLite database, and a folder for each job."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gridjobs.backends.local.records import PLAIN, SCHEMA, Definition, Verdict

VERSION = 1
_STAGING_SECONDS = 86400
ACTIVE = "state IN ('running', 'suspended')"


class UnusableState(Exception):
    """The state folder cannot be used, and waiting will not mend that."""


class NoDispatcher(UnusableState):
    """The dispatcher has ended with an error as it started."""


def private(path: str | Path, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


class Layout:
    """Where things are. All is inside one private folder, so the folder that the user chose is left as it is."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / f"gridjobs-v{VERSION}"
        self.database = self.root / "state.db"
        self.revision = self.root / "revision"
        self.lock = self.root / "dispatcher.lock"
        self.bell = self.root / "dispatcher.fifo"
        self.log = self.root / "dispatcher.log"
        self.reserve = self.root / "reserve"
        self.jobs = self.root / "jobs"
        self.runs = self.root / "runs"
        self.work = self.root / "work"

    def job(self, job: int) -> Path:
        return self.jobs / str(job)

    def script(self, job: int) -> Path:
        return self.job(job) / "job.sh"

    def secrets(self, job: int) -> Path:
        return self.job(job) / "secrets.json"

    def output(self, job: int, element: int) -> Path:
        return self.job(job) / ("output.log" if element == PLAIN else f"output-{element}.log")

    def orders(self, run: str) -> Path:
        return self.runs / run / "orders.fifo"

    def unstarted(self, run: str) -> Path:
        """A mark that lasts from before a run is on record until just before its program starts."""
        return self.runs / run / "unstarted"

    def verdict(self, run: str) -> Path:
        return self.runs / run / "verdict.json"

    def verdict_draft(self, run: str) -> Path:
        """Filled with blanks before the run starts, so that its verdict needs no further room."""
        return self.runs / run / "verdict.draft"

    def read_verdict(self, run: str) -> Verdict | None:
        try:
            written = json.loads(self.verdict(run).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return Verdict(*(written[name] for name in Verdict._fields))

    def prepare(self) -> None:
        """Make what is missing, and see to it that nobody else can read jobs or plant one."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        found = self.root.lstat()
        if found.st_uid != os.geteuid():
            raise UnusableState("it belongs to another user")
        if found.st_mode & 0o077:
            self.root.chmod(0o700)
        if self.database.exists():
            return
        self.jobs.mkdir(0o700, exist_ok=True)
        self.runs.mkdir(0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self.bell, 0o600)
        # Built aside and linked into place, so that nobody meets half a database.
        draft = self.root / f"draft-{os.urandom(8).hex()}"
        draft.touch(0o600)
        try:
            with contextlib.closing(sqlite3.connect(draft)) as db:
                db.executescript(f"BEGIN; {SCHEMA} COMMIT; PRAGMA journal_mode = WAL;")
            with contextlib.suppress(FileExistsError):
                os.link(draft, self.database)
        finally:
            draft.unlink()

    def read_revision(self) -> bytes:
        """Return a mark that differs after each change."""
        try:
            return self.revision.read_bytes()
        except OSError:
            return b""


class Store:
    """One connection, for one thread. Every change is made inside `writing`.

    One that is `alone` shuts out all others, and so needs no room on the disk for the index that they share.
    """

    def __init__(self, layout: Layout, *, alone: bool = False) -> None:
        self.layout, self.alone = layout, alone
        self.db = sqlite3.connect(f"{layout.database.as_uri()}?mode=rw", uri=True, timeout=30, isolation_level=None)
        self.db.row_factory = sqlite3.Row
        try:
            if alone:
                self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if self.db.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise UnusableState("it was written by a newer gridjobs; upgrade to read it")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.db.close()

    def rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        return self.db.execute(query, values).fetchall()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self.db:
            self.db.execute("BEGIN")
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        before = self.db.total_changes
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            yield
        if self.db.total_changes != before:
            with contextlib.suppress(OSError), open(private(self.layout.revision, os.O_WRONLY | os.O_CREAT), "wb") as f:
                f.write(os.urandom(8))

    def shrink(self) -> None:
        """Give the disk back the room of the journal, which otherwise grows to megabytes."""
        with contextlib.suppress(sqlite3.OperationalError):
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def by_token(self, token: str) -> sqlite3.Row | None:
        return next(iter(self.rows("SELECT * FROM jobs WHERE token = ?", token)), None)

    def by_id(self, job: int) -> sqlite3.Row | None:
        return next(iter(self.rows("SELECT * FROM jobs WHERE id = ?", job)), None)

    def elements(self, job: int) -> list[sqlite3.Row]:
        return self.rows("SELECT * FROM elements WHERE job = ? ORDER BY element", job)

    def has_work(self) -> bool:
        """Say whether a dispatcher is needed. Held jobs can wait without one."""
        queued = "SELECT 1 FROM jobs WHERE ended IS NULL AND NOT held"
        return bool(self.rows(f"{queued} UNION ALL SELECT 1 FROM elements WHERE {ACTIVE} LIMIT 1"))

    def add(
        self,
        *,
        token: str,
        fingerprint: str,
        name: str,
        definition: Definition,
        keep_for: float,
        elements: Sequence[int],
        script: str,
        secrets: Mapping[str, str],
    ) -> int:
        job = self.db.execute(
            "INSERT INTO jobs (token, fingerprint, name, definition, submitted, keep_for) VALUES (?, ?, ?, ?, ?, ?)",
            (token, fingerprint, name, definition.dumps(), time.time(), keep_for),
        ).lastrowid
        assert job is not None
        self.db.executemany("INSERT INTO elements (job, element) VALUES (?, ?)", ((job, index) for index in elements))
        # A submitter that died before its commit has left this folder behind.
        shutil.rmtree(self.layout.job(job), ignore_errors=True)
        self.layout.job(job).mkdir(0o700)
        with open(self.layout.script(job), "w", encoding="utf-8", opener=private) as file:
            file.write(script)
            file.flush()
            os.fsync(file.fileno())  # After a power cut, an empty script would pass for a success.
        if secrets:
            # Not in the database, whose journal and free pages would keep them.
            with open(self.layout.secrets(job), "w", opener=private) as file:
                json.dump(dict(secrets), file)
        return job

    def end(self, job: int, element: int, verdict: Verdict) -> None:
        self.db.execute(
            "UPDATE elements SET state = ?, cause = ?, exit_code = ?, reason = ?, ended = ?, cpu_seconds = ?, "
            "peak_memory = ? WHERE job = ? AND element = ?",
            (*verdict._replace(ended=verdict.ended or time.time()), job, element),
        )
        self._close_if_done(job)

    def put_back(self, job: int, element: int) -> None:
        """Take back the start of an element whose program has not run."""
        self.db.execute(
            "UPDATE elements SET state = 'queued', run = NULL, devices = '', started = NULL "
            "WHERE job = ? AND element = ?",
            (job, element),
        )
        if self.rows("SELECT 1 FROM jobs WHERE id = ? AND cancelled", job):
            self.cancel(job)

    def cancel(self, job: int) -> None:
        """End what is queued. The dispatcher stops what runs."""
        self.db.execute("UPDATE jobs SET cancelled = 1 WHERE id = ? AND ended IS NULL", (job,))
        self.db.execute(
            "UPDATE elements SET state = 'cancelled', reason = 'cancelled before it started', ended = ? "
            "WHERE state = 'queued' AND job = ?",
            (time.time(), job),
        )
        self.layout.secrets(job).unlink(missing_ok=True)
        self._close_if_done(job)

    def _close_if_done(self, job: int) -> None:
        live = "state IN ('queued', 'running', 'suspended')"
        if not self.rows(f"SELECT 1 FROM elements INDEXED BY elements_by_state WHERE {live} AND job = ? LIMIT 1", job):
            self.db.execute("UPDATE jobs SET ended = ? WHERE id = ? AND ended IS NULL", (time.time(), job))
            self.layout.secrets(job).unlink(missing_ok=True)

    def forget(self, job: int) -> None:
        """Erase the record of an ended job; `sweep` then erases its files."""
        self.db.execute("DELETE FROM elements WHERE job = ?", (job,))
        self.db.execute("DELETE FROM jobs WHERE id = ?", (job,))

    def sweep(self) -> None:
        """Erase the folders of jobs that have no record."""
        with self.writing():
            known = {str(row["id"]) for row in self.rows("SELECT id FROM jobs")}
            # Renamed under the lock, as a submitter may be given the id of one that died before its commit.
            litter = [
                path.rename(path.with_name(f"gone-{os.urandom(8).hex()}")) if path.name.isdigit() else path
                for path in list(self.layout.jobs.iterdir())
                if path.name not in known
            ]
        for path in litter:
            shutil.rmtree(path, ignore_errors=True)

    def prune(self) -> None:
        with self.writing():
            for row in self.rows("SELECT id FROM jobs WHERE ended + keep_for < ?", time.time()):
                self.forget(row["id"])
        self.sweep()
        used = {os.path.basename(row[0]) for row in self.rows("SELECT json_extract(definition, '$.workdir') FROM jobs")}
        for folder in self.layout.work.glob("*"):
            # Inputs are copied there before their job has a record.
            with contextlib.suppress(FileNotFoundError):
                idle = folder.stat().st_mtime < time.time() - _STAGING_SECONDS
                if idle and folder.name not in used:
                    shutil.rmtree(folder, ignore_errors=True)
