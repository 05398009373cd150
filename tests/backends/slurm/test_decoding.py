"""Reading what Slurm says, also the shapes and states that the labs cannot produce."""

import subprocess

import pytest
from hypothesis import given, strategies as st

from gridjobs import Cause, JobHandle, JobState
from gridjobs.backends.slurm import patterns
from gridjobs.backends.slurm.capacity import capacity_of, gpus_in
from gridjobs.backends.slurm.commands import decode as commands
from gridjobs.backends.slurm.commands.suite import failure
from gridjobs.backends.slurm.records import Node, Partition, Record, expand_hosts, parse_tasks, parse_tres
from gridjobs.backends.slurm.rest import decode as rest
from gridjobs.backends.slurm.states import fate
from gridjobs.families.batch.records import by_task
from gridjobs.families.batch.statuses import status_of
from gridjobs.model.array import format_indices
from gridjobs.model.handle import JobRef
from gridjobs.transport.hosts import Completed
from tests.backends.slurm.routes import SLURM

HANDLE = JobHandle("slurm", (JobRef("41"),))


def number(value):
    return {"set": value is not None, "infinite": False, "number": value or 0}


@pytest.mark.parametrize(
    ("words", "state", "cause"),
    [
        ("OUT_OF_MEMORY", JobState.FAILED, Cause.OUT_OF_MEMORY),
        ("TIMEOUT", JobState.FAILED, Cause.TIME_LIMIT),
        ("PREEMPTED", JobState.FAILED, Cause.PREEMPTED),
        ("BOOT_FAIL", JobState.FAILED, Cause.NODE_FAILURE),
        ("FAILED", JobState.FAILED, Cause.UNKNOWN),
        ("CANCELLED", JobState.CANCELLED, None),
        ("COMPLETED COMPLETING", JobState.RUNNING, None),
        ("COMPLETING", JobState.RUNNING, None),
        ("PENDING COMPLETING", JobState.QUEUED, None),
        ("NODE_FAIL REQUEUED", JobState.QUEUED, None),
        ("RUNNING CONFIGURING", JobState.QUEUED, None),
        ("RUNNING STOPPED", JobState.SUSPENDED, None),
        ("RUNNING BRAND_NEW_FLAG", JobState.RUNNING, None),
        ("CANCELLED REVOKED", JobState.RUNNING, None),
    ],
)
def test_the_state_decides_although_the_exit_code_is_0(words, state, cause):
    status = status_of(
        SLURM, HANDLE.refs[0], {None: Record(id="41", state=tuple(words.split()), exit_code=0, nodes="n1")}, {}
    )
    assert (status.state, status.cause, status.exit_code) == (state, cause, None)


def test_an_unknown_state_is_not_final_and_is_shown():
    status = status_of(SLURM, HANDLE.refs[0], {None: rest.job({"job_id": 41, "job_state": ["HIBERNATING"]})}, {})
    assert (status.state.ended, status.reason) == (False, "Slurm's state is HIBERNATING")


@pytest.mark.parametrize(
    "fields",
    [
        {"job_state": "FAILED", "exit_code": 768, "array_job_id": 0, "array_task_id": None, "end_time": 9},
        {"job_state": "FAILED", "exit_code": number(768), "array_job_id": number(0), "end_time": number(9)},
        {
            "job_state": ["FAILED"],
            "exit_code": {"status": ["ERROR"], "return_code": number(3), "signal": {"id": number(None), "name": ""}},
            "array_task_id": number(None),
            "end_time": number(9),
            "step_id": {"sluid": "s1"},
        },
    ],
    ids=["v0.0.38", "v0.0.39", "v0.0.45"],
)
def test_each_dialect_gives_the_same_record(fields):
    assert rest.job({"job_id": 41, **fields}) == Record(id="41", state=("FAILED",), exit_code=3, ended=9)


def table(columns, *rows):
    return "".join("".join(f"{row.get(name, '')}^|^" for name in columns) + "\n" for row in ({}, *rows))


def test_usage_is_the_time_of_all_steps_and_the_memory_of_the_largest():
    job = {"JobIDRaw": "41", "JobID": "41", "State": "COMPLETED", "TotalCPU": "1-00:01:02", "NodeList": "n1"}
    steps = [
        {"JobIDRaw": f"41.{step}", "State": "COMPLETED", "TRESUsageInTot": f"cpu=00:00:01,mem={memory}"}
        for step, memory in (("batch", "2048"), ("0", "3K"))
    ]
    (by_command,) = commands.past(table(commands.PAST_COLUMNS, job, *steps))
    steps = [
        {
            "state": ["COMPLETED"],
            "time": {"total": {"seconds": 43231, "microseconds": 0}},
            "tres": {"requested": {"total": [{"type": "mem", "count": memory}]}},
        }
        for memory in (2048, 3072)
    ]
    by_rest = rest.past_job({"job_id": 41, "state": {"current": ["COMPLETED"]}, "steps": steps})
    assert {(r.cpu_seconds, r.peak_memory, r.accounted) for r in (by_command, by_rest)} == {(86462, 3072, True)}


def test_a_list_of_tasks_that_was_cut_short_covers_all_that_have_not_started():
    waiting = Record(id="41", array_id="41", state=("PENDING",), tasks=parse_tasks("1,3,..."))
    started = Record(id="42", array_id="41", state=("RUNNING",), tasks=(0,))
    assert by_task(JobRef("41", indices=(0, 1, 3, 8)), [started, waiting]) == {0: started} | dict.fromkeys(
        (1, 3, 8), waiting
    )


def test_host_lists_and_cards():
    assert expand_hosts("gpu[08-10,7],r[1-2]n[1-2],solo") == (
        *("gpu08", "gpu09", "gpu10", "gpu7"),
        *("r1n1", "r1n2", "r2n1", "r2n2", "solo"),
    )
    assert gpus_in("gpu:a100:4(S:0-1),gpu:1g.5gb:2(IDX:0,2),shard:8,gpu:(null):1,gpu:2080:3,gpu:5") == {
        "a100": 4,
        "1g.5gb": 2,
        "2080": 3,
        "": 6,
    }


def test_free_capacity_leaves_out_what_cannot_be_used():
    def node(state, gres="gpu:a100:4", used="gpu:a100:1(IDX:0)"):
        sizes = {"cpus": 8, "used_cpus": 2, "memory": 10, "used_memory": 0}
        return Node(name="n", partitions=("p",), state=state, gres=gres, gres_used=used, **sizes)

    nodes = [node("MIXED"), node("IDLE+POWERED_DOWN"), node("IDLE+DRAIN"), node("DOWN"), node("IDLE", "", "")]
    cards, plain = capacity_of([Partition(name="p", up=True, default=True, max_seconds=None)], nodes).pools
    assert (cards.gpu_type, cards.gpus, cards.free_gpus, cards.free_cpus) == ("a100", 16, 6, 12)
    assert (plain.gpu_type, plain.gpus, plain.free_cpus) == (None, 0, 6)


@given(st.sets(st.integers(0, 500), min_size=1))
def test_tasks_are_read_from_ranges_and_from_masks(tasks):
    mask = hex(sum(1 << task for task in tasks))
    assert parse_tasks(f"[{format_indices(tasks)}%2]") == parse_tasks(mask) == tuple(sorted(tasks))


@given(st.text().filter(lambda text: "^|^" not in text), st.text(st.characters(exclude_characters="\n")))
def test_no_banner_and_no_name_changes_a_row(banner, name):
    row = {"JobID": "41", "State": "RUNNING", "Name": f"x{name}x"}
    (record,) = commands.queue(banner + table(commands.QUEUE_COLUMNS, row) + banner)
    assert (record.id, record.state, record.name) == ("41", ("RUNNING",), row["Name"])


def test_only_the_rows_that_have_changed_are_read_again():
    known = {}
    waiting, running = ({"JobID": "2", "State": state} for state in ("PENDING", "RUNNING"))
    before = commands.queue(table(commands.QUEUE_COLUMNS, {**waiting, "JobID": "1"}, waiting), known=known)
    after = commands.queue(table(commands.QUEUE_COLUMNS, {**waiting, "JobID": "1"}, running), known=known)
    assert after[0] is before[0]
    assert (after[1].state, list(known.values())) == (("RUNNING",), after)


@given(st.text("0123456789,-[]%:=xKMG.n²", max_size=12))
def test_the_small_parsers_take_any_text(text):
    assert len(expand_hosts(text)) <= 100_000
    assert all(task >= 0 for task in parse_tasks(text) or ())
    assert all(amount is None or amount >= 0 for amount in parse_tres(f"cpu={text},mem={text}"))
    assert all(count >= 0 for count in gpus_in(f"gpu:{text}").values())


@given(st.lists(st.sampled_from(["%j", "%A", "%3a", "%%", "%u", "%q", "a b", "$x", "'", "-"]), min_size=1, max_size=6))
def test_a_pattern_names_the_same_file_here_and_in_the_job(parts):
    pattern = "".join(parts)
    env = {"SLURM_JOB_ID": "42", "SLURM_ARRAY_JOB_ID": "41", "GRID_ARRAY_INDEX": "7", "USER": "me"}
    in_job = subprocess.check_output(["/bin/sh", "-c", f"printf %s {patterns.to_shell(pattern)}"], env=env, text=True)
    assert in_job == patterns.expand(pattern, job="42", array="41", index=7, user="me", node="", name="")


@pytest.mark.parametrize(
    ("code", "said", "unclear"),
    [
        (1, "sbatch: error: Slurm job queue full, sleeping and retrying\nsbatch: error: Socket timed out", True),
        (1, "sbatch: error: Batch job submission failed: Unexpected message received", True),
        (137, "sbatch: Setting account: lab", True),
        (1, "sbatch: error: Give --account and try again\nsbatch: error: Invalid account", False),
    ],
)
def test_only_a_clear_refusal_counts_as_not_submitted(code, said, unclear):
    assert failure(Completed(code, b"", said.encode()), "take the job").maybe_done is unclear


@pytest.mark.parametrize(("user", "state"), [("labuser", JobState.FAILED), ("root", JobState.CANCELLED)])
def test_a_cancel_during_the_launch_is_not_taken_for_a_failed_node(user, state):
    record = Record(id="1", state=("CANCELLED",), user=user, nodes="lab1", cancelled_by="0", unlaunched=True)
    assert fate(record).state is state
