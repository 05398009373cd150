"""Limits, signals, and what happens when processes die."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gridjobs import JobSpec, Rejected
from gridjobs.backends.local import backend, tree
from gridjobs.backends.local.dispatcher import _Dispatcher
from gridjobs.backends.local.store import Layout, Store
from tests.backends.local.helpers import (
    PYTHON,
    alive,
    background,
    finish,
    gated,
    keepers_of,
    kill_dispatcher,
    lines_in,
    processes_in,
    until,
)
from tests.support.common import eventually

# Four processes: one plain, one deaf to SIGTERM, one in its own session, and one that has also lost its parent and
# its variables, where the system lets us find such a one.
SPRAWL = f"""
echo $$ >>pids
(trap '' TERM; exec sleep 600) & echo $! >>pids
detach="import os, sys; os.setsid(); print(os.getpid(), flush=True); os.execv('/bin/sleep', ['sleep', '600'])"
{PYTHON} -Sc "$detach" >>pids &
({"env -i" if sys.platform == "linux" else ""} {PYTHON} -Sc "$detach" >>pids &)
{until("go")}
"""


def test_cancel_ends_the_whole_tree(local):
    handle = local.submit(JobSpec(command=SPRAWL))
    processes = processes_in("pids", 4)
    local.cancel(handle)
    assert local.wait(handle, 60).state == "cancelled"
    assert not any(map(alive, processes))


def test_a_job_that_ends_leaves_nothing_behind(local):
    handle = local.submit(JobSpec(command=SPRAWL))
    processes = processes_in("pids", 4)
    Path("go").touch()
    assert local.wait(handle, 60).state == "succeeded"
    assert not any(map(alive, processes))
    eventually(lambda: not list(Path("state").glob("*/runs/*")))


def test_a_cancelled_job_may_clean_up_and_is_no_success(connect):
    local = connect(kill_after=120)
    handle = local.submit(
        JobSpec(command=f"trap 'echo tidied; exit 0' TERM; echo >up; {until('never')}", array=5, cpus=4)
    )
    lines_in("up")
    local.cancel(handle)
    assert {element.state for element in local.wait(handle, 60).elements.values()} == {"cancelled"}
    assert "[0] tidied" in list(local.logs(handle))


def test_a_job_whose_supervisor_died_is_lost_and_frees_its_share(local):
    bystander = local.submit(gated("end"))
    handle = local.submit(JobSpec(command=SPRAWL, cpus=3))
    following = local.submit(JobSpec(command="true", cpus=3))
    processes = processes_in("pids", 4)
    keepers_of(processes[0])[0].kill()
    status = local.wait(handle, 60)
    assert (status.state, status.exit_code) == ("lost", None)
    assert "supervisor died" in status.reason
    assert not any(map(alive, processes))
    assert local.wait(following, 60).state == "succeeded"
    Path("end").touch()
    assert local.wait(bystander, 60).state == "succeeded"


def test_after_all_our_processes_died_the_next_client_clears_up(local):
    handle = local.submit(JobSpec(command=SPRAWL.replace("env -i", ""), cpus=4))
    following = local.submit(JobSpec(command="true"))
    processes = processes_in("pids", 4)
    for keeper in reversed(keepers_of(processes[0])):
        keeper.kill()
    assert local.wait(handle, 60).state == "lost"
    assert not any(map(alive, processes))
    assert local.wait(following, 60).state == "succeeded"


def test_the_queue_goes_on_without_dispatcher_or_client(local):
    handle = local.submit(JobSpec(command=f"echo $$ >>pids; {until('go')}; exit 7", cpus=4))
    local.submit(JobSpec(command="echo >>next"))
    _, dispatcher = keepers_of(*processes_in("pids"))
    dispatcher.kill()
    eventually(lambda: not alive(dispatcher))
    Path("go").touch()
    lines_in("next")
    assert local.wait(handle, 60).exit_code == 7
    assert len(lines_in("pids")) == 1


@pytest.mark.slow
def test_a_job_outlives_the_killing_of_its_submitters_tree_and_session(local):
    program = (
        "import gridjobs, sys, time\n"
        "print(gridjobs.connect_blocking().submit(gridjobs.JobSpec(command=sys.argv[1])).id, flush=True)\n"
        "time.sleep(600)"
    )
    command = [sys.executable, "-c", program, f"echo >up; {until('go')}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as submitter:
        job = submitter.stdout.readline().strip()
        lines_in("up")
        for child in psutil.Process(submitter.pid).children(recursive=True):
            child.kill()
        assert submitter.pid not in {os.getsid(process.pid) for process in background()}
        os.killpg(submitter.pid, signal.SIGKILL)
        assert submitter.stdout.read() == "", "nobody may hold the submitter's output open"
    Path("go").touch()
    assert local.wait(local.attach(job), 60).state == "succeeded"
    eventually(lambda: not background(), what="the dispatcher to exit when idle")


@pytest.mark.slow
def test_a_job_outlives_the_job_that_submitted_it(local, tmp_path):
    program = (
        "import gridjobs, sys\n"
        f"gridjobs.connect_blocking('local://{tmp_path}/inner').submit(gridjobs.JobSpec(command=sys.argv[1]))"
    )
    assert finish(local, [sys.executable, "-c", program, f"{until('go')}; echo >done"]).state == "succeeded"
    Path("go").touch()
    assert lines_in("done")


def test_deleting_the_state_folder_ends_jobs_and_background_processes(local):
    old = local.submit(JobSpec(command="echo $$ >pids; sleep 600"))
    (job,) = processes_in("pids")
    everything = [job, *keepers_of(job)]
    eventually(lambda: shutil.rmtree("state", ignore_errors=True) or not Path("state").exists())
    eventually(lambda: not any(map(alive, everything)))
    new = local.submit(gated("go"))
    assert new.id == old.id
    local.cancel(old)
    Path("go").touch()
    assert local.wait(new, 60).state == "succeeded"


def test_the_search_that_macos_uses_finds_a_job_by_variable_and_session():
    command = "env -i sleep 600 & echo $!; wait"
    environment = {**os.environ, tree.RUN_VARIABLE: (run := os.urandom(12).hex())}
    with subprocess.Popen(
        ["sh", "-c", command], env=environment, stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        child = int(job.stdout.readline())
        found = {process.pid for process in tree.marked(run)}
        os.killpg(job.pid, signal.SIGKILL)
    assert found == {job.pid, child}


def test_a_job_is_no_stray_when_a_second_look_at_its_supervisor_misses_it(monkeypatch):
    """psutil leaves out all that is below a process which ends while it looks."""
    children = psutil.Process.children
    monkeypatch.setattr(
        psutil.Process, "children", lambda self, **how: children(self, **how) if self.pid == os.getpid() else []
    )
    command = ["sh", "-c", "sleep 600 & echo $!; wait", "", tree.TITLE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as supervisor:
        job = int(supervisor.stdout.readline())
        found = {process.pid for process in tree.descendants()}
        os.killpg(supervisor.pid, signal.SIGKILL)
    assert not found & {supervisor.pid, job}


def test_the_time_limit_ends_a_job_even_if_it_then_exits_0(local):
    status = finish(local, f"trap 'exit 0' TERM; {until('never')}", time_limit="0.3s")
    assert (status.state, status.cause) == ("failed", "time_limit")


def python(program):
    return [sys.executable, "-Sc", program]


@pytest.mark.parametrize("then", ["time.sleep(600)", "os._exit(0)"])
def test_a_job_that_needs_300m_and_asks_for_200_is_out_of_memory(local, then):
    program = f"""
import mmap, os, time
data = mmap.mmap(-1, 300 * 2**20, mmap.MAP_PRIVATE)
if os.path.exists('/sys/kernel/mm/transparent_hugepage'): data.madvise(mmap.MADV_NOHUGEPAGE)
data[::4096] = b'x' * (len(data) // 4096)
{then}
"""
    status = finish(local, python(program), memory="200M")
    assert (status.state, status.cause) == ("failed", "out_of_memory")
    assert "asked for 200M" in status.reason
    assert status.usage.peak_memory > status.usage.memory == 200 * 2**20


def test_the_memory_of_all_processes_counts_together(local):
    program = "import os, time; os.fork(); os.fork(); data = b'x' * 40 * 2**20; time.sleep(600)"
    assert finish(local, python(program), memory="100M").cause == "out_of_memory"


@pytest.mark.slow
def test_memory_that_workers_share_counts_once_and_usage_is_reported(local):
    program = """
import os, time
data = b'x' * 60 * 2**20
while time.process_time() < 0.2: pass
for _ in range(4):
    if not os.fork(): time.sleep(0.7); os._exit(0)
for _ in range(4): os.wait()
"""
    status = finish(local, python(program), memory="170M")
    assert status.state == "succeeded"
    assert status.usage.peak_memory > 55 * 2**20
    assert status.usage.cpu_seconds >= 0.19


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports mapped pages apart")
@pytest.mark.parametrize(
    "then",
    [
        pytest.param("os._exit(0)", id="too briefly for a sample"),
        pytest.param("data = b'x' * 20 * 2**20; os.fork(); os.fork(); time.sleep(1)", id="beside shared memory"),
    ],
)
def test_a_mapped_file_does_not_count_as_memory(local, then):
    Path("big").write_bytes(b"x" * 120 * 2**20)
    program = f"""
import mmap, os, time
pages = mmap.mmap((file := open('big')).fileno(), 0, access=mmap.ACCESS_READ)
pages[::4096]
{then}
"""
    status = finish(local, python(program), memory="70M")
    assert status.state == "succeeded", status.reason


def test_a_signal_is_told_from_an_exit_code(local):
    killed, exited = finish(local, "kill -KILL $$"), finish(local, "exit 137")
    assert (killed.cause, exited.cause, exited.exit_code) == ("signal", "exit_code", 137)
    assert "signal 9" in killed.reason


def test_suspend_resume_and_signal(local):
    handle = local.submit(JobSpec(command=f"trap 'exit 42' USR1; echo $$ >pids; {until('never')}"))
    (job,) = processes_in("pids")
    local.suspend(handle)
    assert local.status(handle).state == "suspended"
    eventually(lambda: job.status() == psutil.STATUS_STOPPED)
    local.resume(handle)
    assert local.status(handle).state == "running"
    local.signal(handle, "USR1")
    assert local.wait(handle, 60).exit_code == 42
    with pytest.raises(Rejected, match="not running"):
        local.signal(handle, "USR1")


def test_a_suspended_job_can_be_cancelled(local):
    handle = local.submit(JobSpec(command="echo $$ >pids; exec sleep 600"))
    (job,) = processes_in("pids")
    local.suspend(handle)
    eventually(lambda: job.status() == psutil.STATUS_STOPPED)
    local.cancel(handle)
    assert local.wait(handle, 60).state == "cancelled"


def test_ranks_meet_and_each_has_its_own_card(connect):
    program = """
import json, os, socket, time
address, me = (os.environ['GRID_HEAD_ADDR'], int(os.environ['GRID_HEAD_PORT'])), os.environ['GRID_RANK']
mine = me + ':' + os.environ['CUDA_VISIBLE_DEVICES']
if me == '0':
    server = socket.create_server(address)
    open('listening', 'w').close()
    with open(os.environ['GRID_RESULT'], 'w') as file:
        json.dump(sorted([mine, *(server.accept()[0].recv(9).decode() for _ in range(2))]), file)
else:
    while not os.path.exists('listening'): time.sleep(0.02)
    socket.create_connection(address).sendall(mine.encode())
"""
    status = finish(connect(gpus=3), python(program), tasks=3, gpus=1, setup="echo >>setup")
    assert status.result == ["0:0", "1:1", "2:2"], json.dumps(status.to_dict())
    assert len(lines_in("setup")) == 1


def test_one_failing_rank_ends_the_others(local):
    status = finish(local, "[ $GRID_RANK = 1 ] && exit 5; sleep 600", tasks=2)
    assert (status.cause, status.exit_code) == ("exit_code", 5)


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_start_that_a_dead_dispatcher_only_recorded_is_taken_back(local, monkeypatch, cancelled):
    with monkeypatch.context() as patch:
        patch.setattr(backend, "wake_dispatcher", lambda *_, **__: None)
        patch.setattr(_Dispatcher, "_fork", lambda *_: None)
        handle = local.submit(JobSpec(command="echo >>ran"))
        with contextlib.closing(Store(Layout(Path("state").absolute()))) as store:
            _Dispatcher(store)._start_some()
        assert local.status(handle).state == "running"
        if cancelled:
            local.cancel(handle)
    assert local.wait(handle, 60).state == ("cancelled" if cancelled else "succeeded")
    assert not Path("ran").exists() if cancelled else len(lines_in("ran")) == 1


@pytest.mark.slow
def test_each_job_runs_once_although_dispatchers_keep_being_killed(local):
    handle = local.submit(JobSpec(command="echo $GRID_ARRAY_INDEX >>ran; exit $((GRID_ARRAY_INDEX % 2))", array=80))
    for count in range(10, 70, 10):
        eventually(lambda count=count: sum(e.state.ended for e in local.status(handle).elements.values()) >= count)
        kill_dispatcher()
    elements, ran = local.wait(handle, 120).elements, [int(line) for line in lines_in("ran")]
    assert len(ran) == len(set(ran))
    for index, element in elements.items():
        assert (index in ran, element.exit_code) == (True, index % 2)
