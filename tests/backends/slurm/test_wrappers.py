"""Login nodes that print their own text, wrap Slurm's commands or allow little else."""

import contextlib
import shutil
import uuid
from datetime import UTC, datetime

import pytest

import gridjobs
from gridjobs import InvalidSettings, JobSpec, JobState, Rejected, Unavailable
from tests.backends.slurm.routes import finish
from tests.support.common import eventually
from tests.support.sshd import sshd

pytestmark = pytest.mark.slow
BANNER = "printf '\\033[1mWelcome!\\033[0m Job 7|RUNNING; please try again later\\n2026\\nquota: '"
TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"


@pytest.fixture
def login(slurm, routes):
    """Gives a connection to a login node whose commands are wrapped in the given shell lines."""

    def connect(server=None, **wrappers):
        server = server or stack.enter_context(sshd(slurm))
        for name, body in wrappers.items():
            server.install(name, f'#!/bin/sh\nreal() {{ /usr/bin/{name} "$@"; }}\nhere={server.bin}\n{body}\n')
        workdir = routes("24-commands-root").settings["workdir"]
        return server, gridjobs.connect(
            server.url(), **server.settings, workdir=workdir, poll_interval=0.3, retry_for=30
        )

    with contextlib.ExitStack() as stack:
        yield connect


async def test_banners_and_start_up_files_confuse_nothing(login, slurm):
    noisy = f'{BANNER}; {BANNER} >&2; real "$@"; code=$?; echo; echo 42; exit $code'
    server, cluster = login(**dict.fromkeys(("sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo"), noisy))
    exports = "export SLURM_TIME_FORMAT=relative SQUEUE_USERS=nobody SLURM_JWT=expired FROM_LOGIN=1"
    (server.home() / ".bashrc").write_text(f"{BANNER}; {exports}\n")
    async with cluster:
        spec = JobSpec(command='echo "$KEY${FROM_LOGIN}"; exit 3', array=2, secrets={"KEY": "s"}, name="a^|^b")
        handle = await cluster.submit(spec, key := uuid.uuid4().hex)
        status = await cluster.wait(handle)
        assert (status.name, status.exit_code, [line async for line in cluster.logs(handle)]) == (
            "a^|^b",
            3,
            ["[0] s", "[1] s"],
        )
        assert await cluster.submit(spec, key) == handle
        assert len((await cluster.capacity()).pools) == 5
        with pytest.raises(Rejected, match="nvalid partition") as refusal:
            await cluster.submit(JobSpec(command="true", partition="nowhere"))
        assert "Welcome" not in str(refusal.value)


@pytest.mark.parametrize(
    "first",
    [f'real "$@" >/dev/null; {TIMED_OUT}', TIMED_OUT, 'real "$@" >/dev/null; echo 2026'],
    ids=["queued", "not queued", "id swallowed"],
)
async def test_an_unclear_answer_from_sbatch_gives_one_job(login, slurm, first):
    _, cluster = login(sbatch=f'if mkdir $here/once 2>/dev/null; then {first}; else real "$@"; fi')
    name = uuid.uuid4().hex
    async with cluster:
        handle = await cluster.submit(JobSpec(command="true", name=name, partition="closed"))
        assert list(slurm.jobs_named(name)) == [handle.id]
        await cluster.cancel(handle)


async def test_a_job_that_lands_on_another_cluster_is_followed_there(login):
    """The wrappers play a second cluster, c2, which alone knows the job."""
    only_there = """
case "$*" in --version) real "$@"; exit ;; *--clusters=c2*) ;; *) echo 'error: not on this cluster' >&2; exit 1 ;; esac
for word; do shift; [ "$word" = --clusters=c2 ] || set -- "$@" "$word"; done
echo 'CLUSTER: c2'; real "$@"
"""
    _, cluster = login(
        sbatch='echo "$(real --parsable "$@");c2"', **dict.fromkeys(("squeue", "sacct", "scancel"), only_there)
    )
    async with cluster:
        handle = await cluster.submit(JobSpec(command="true", partition="closed"))
        assert handle.id.isdigit()
        await cluster.cancel(str(handle))
        assert (await cluster.wait(await cluster.attach(f"{handle.id};c2"))).state is JobState.CANCELLED


async def test_a_maintenance_notice_is_not_an_empty_queue(login, slurm):
    _, cluster = login(squeue="echo 'The cluster is under maintenance'")
    name = uuid.uuid4().hex
    async with gridjobs.Cluster(cluster._client.settings.model_copy(update={"retry_for": 0})) as impatient:
        with pytest.raises(Unavailable, match="maintenance"):
            await impatient.submit(JobSpec(command="true", name=name), key=name)
    assert not slurm.jobs_named(name)


async def test_a_sites_own_refusal_is_passed_on(login):
    _, cluster = login(sbatch="echo 'Please give --account.' >&2; exit 1")
    async with cluster:
        with pytest.raises(Rejected, match="Please give --account"):
            await cluster.submit(JobSpec(command="true"))


async def test_a_site_that_allows_only_plain_commands_and_lies_in_another_time_zone(login):
    in_zone = 'TZ=XXX-9 real "$@"'
    _, cluster = login(env="echo 'Not allowed' >&2; exit 1", squeue=in_zone, sacct=in_zone, scontrol=in_zone)
    async with cluster:
        status, output = await finish(cluster, command="echo plain")
    assert output == ["plain"]
    assert abs((datetime.now(UTC) - status.submitted_at).total_seconds()) < 1800


async def test_missing_commands_are_named(tmp_path):
    async with gridjobs.connect("slurm://", bin_dir=str(tmp_path)) as cluster:
        with pytest.raises(InvalidSettings, match="set bin_dir"):
            await cluster.jobs()


@pytest.mark.parametrize("known_from", ["a note", "the history"])
async def test_a_key_is_found_from_a_new_process_on_the_cluster_that_the_site_chose(login, slurm, known_from):
    """The wrappers play a local cluster that is empty, and a second one, c2, which gets every job."""
    routed = """
for word; do
  shift
  case $word in --clusters=c2 | --allclusters) there=1 ;; --version) real $word; exit ;; *) set -- "$@" "$word" ;; esac
done
if [ -n "$there" ]; then real "$@" | sed 's/\\^|\\^lab\\^|\\^/^|^c2^|^/'; else real "$@" | head -n 1; fi
"""
    _, cluster = login(sbatch='echo "$(real --parsable "$@");c2"', squeue=routed, sacct=routed, scancel=routed)
    spec = JobSpec(command="true", name=(name := uuid.uuid4().hex))
    async with cluster:
        handle = await cluster.submit(spec, name)
        await cluster.wait(handle)
    changes = {"accounting": False}
    if known_from == "the history":
        changes = {}
        shutil.rmtree(f"{cluster._client.settings.workdir}/.gridjobs/clusters1")
        eventually(lambda: f"COMPLETED|{name}" in slurm.run("sacct", "-nPX", f"-j{handle.id}", "-ostate,jobname"))
    async with gridjobs.Cluster(cluster._client.settings.model_copy(update=changes)) as other:
        assert await other.submit(spec, name) == handle
    assert list(slurm.jobs_named(name)) == [handle.id]
