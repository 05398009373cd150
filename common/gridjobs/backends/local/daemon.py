"""Starting and reaching the background processes.

Each listens on a FIFO. Opening one for writing fails once its reader is gone, so it also tells who is alive, with no
process id that could have been given to another.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from gridjobs.backends.local.store import Layout, NoDispatcher

# An argument of the dispatcher and so of its supervisors: it marks them in `ps`, and for `tree`.
TITLE = "gridjobs-local"
# It takes this copy of gridjobs, and otherwise prefers its own path, so that no user's module hides a standard one.
_START = (
    "import sys, typing; sys.path.insert(0, sys.argv[3]); import gridjobs; sys.path = sys.path[1:] + sys.argv[3:]; "
    "from gridjobs.backends.local.dispatcher import main; main()"
)
_START_SECONDS = 60
_NEEDED_BY_PYTHON = ("PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")


def tell(fifo: Path, line: str = "") -> bool:
    """Send a line, if one is given, and say whether anybody listens."""
    try:
        pipe = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return False
        raise
    try:
        if line:
            with contextlib.suppress(BlockingIOError):
                os.write(pipe, f"{line}\n".encode())
    except BrokenPipeError:
        return False
    finally:
        os.close(pipe)
    return True


def wake_dispatcher(layout: Layout, *, news: bool = True) -> None:
    """See to it that a dispatcher runs. With `news`, it looks at the store at once."""
    if tell(layout.bell, "look" if news else ""):
        return
    paths = [str(Path(__file__).absolute().parents[3]), *filter(os.path.isabs, sys.path)]
    try:
        # The first child forks and exits, so the dispatcher is nobody's descendant. It closes its output when ready.
        started = subprocess.run(
            [sys.executable, "-P", "-c", _START, TITLE, layout.folder, *dict.fromkeys(paths)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={name: os.environ[name] for name in _NEEDED_BY_PYTHON if name in os.environ},
            cwd="/",
            start_new_session=True,
            timeout=_START_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"its dispatcher has not started in {_START_SECONDS} s") from None
    if started.returncode > 0 or b"Traceback" in started.stdout:
        last_words = started.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        raise NoDispatcher(f"its dispatcher does not start: {last_words}")


class Inbox:
    """The reading end of a FIFO. Waiting on it also ends when a child process does."""

    def __init__(self, fifo: int) -> None:
        self._fifo = fifo
        self._signals, self._signalled = os.pipe()
        os.set_blocking(self._signalled, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signalled, warn_on_full_buffer=False)

    @staticmethod
    def open(path: Path) -> int:
        # For writing too, so that there is no end of file between senders.
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    @property
    def erased(self) -> bool:
        """Whether the state folder has been deleted under us."""
        return os.fstat(self._fifo).st_nlink == 0

    def wait(self, seconds: float, *others: int) -> list[str]:
        """Return the lines that came, as soon as there is anything to read."""
        ready, _, _ = select.select([self._fifo, self._signals, *others], [], [], max(seconds, 0))
        if self._signals in ready:
            os.read(self._signals, 4096)
        return os.read(self._fifo, 2**20).decode().splitlines() if self._fifo in ready else []

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for descriptor in (self._fifo, self._signals, self._signalled):
            os.close(descriptor)
