"""Jobs that wait for a file, so that tests decide the order of events and never race a clock."""

import contextlib
import shlex
import sys
from pathlib import Path

import psutil

from gridjobs import JobSpec
from gridjobs.backends.local.store import Layout
from tests.support.common import eventually

PYTHON = shlex.quote(sys.executable)


def until(gate):
    return f"until [ -e {gate} ]; do sleep 0.02; done"


def gated(gate, **fields):
    return JobSpec(command=until(gate), **fields)


def finish(cluster, command, **fields):
    return cluster.wait(cluster.submit(JobSpec(command=command, **fields)), 120)


def queued_for(cluster, handle, words):
    eventually(lambda: words in (status := cluster.status(handle)).reason and status.state == "queued", what=words)


def lines_in(name, count=1):
    path = Path(name)
    return eventually(lambda: path.exists() and path.read_text().count("\n") >= count and path.read_text().splitlines())


def processes_in(name, count=1):
    """Return the processes whose ids a job writes into a file."""
    return [psutil.Process(int(pid)) for pid in lines_in(name, count)]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def background(state="state"):
    """Return the dispatcher and the supervisors of a state folder, by age, as their ids wrap round."""
    mark = ["gridjobs-local", str(Path(state).absolute())]
    born = {}
    # Not process_iter, whose cache may still hold the process that had an id before.
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).cmdline()[4:6] == mark:
                born[process] = process.create_time()
    return sorted(born, key=born.get)


def kill_dispatcher(state="state"):
    """Say whether there was one to kill."""
    lock = str(Layout(Path(state).resolve()).lock)

    def has_lock(process):
        return any(file.path == lock for file in process.open_files())

    for process in background(state):
        with contextlib.suppress(psutil.Error):
            if has_lock(process):
                # A new supervisor has it too, until it turns to its job.
                process.suspend()
                if has_lock(process):
                    process.kill()
                    return True
                process.resume()
    return False


def keepers_of(process):
    """Return the supervisor of a job's process, and its dispatcher."""
    ours = background()
    return [parent for parent in process.parents() if parent in ours]
