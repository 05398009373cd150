"""What real sites do: other shells, modules, filters, prologs, limits, hidden things and a second cluster.

One lab of two nodes serves them in turn, and each test puts back what it has changed.
"""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import uuid

import pytest

import gridjobs
from gridjobs import Cause, JobSpec, Rejected, Resubmit, Unsupported
from tests.backends.slurm.routes import Route, Routes, finish, until
from tests.support.common import apt_install, eventually, free_port
from tests.support.slurm import LAB, slurm_lab
from tests.support.sshd import sshd

pytestmark = pytest.mark.slow
WAYS = ["24-rest-labuser", "24-ssh-labuser", "24-commands-root"]
AS_A_USER = WAYS[:2]
CONF = """\
JobSubmitPlugins=lua
Prolog=/etc/slurm/prolog
TaskProlog=/etc/slurm/task_prolog
AccountingStorageEnforce=limits
PartitionName=hidden Nodes=lab1,lab2 Hidden=YES"""


@pytest.fixture(scope="module")
def lab():
    containers = {"SLURM_LAB_APPTAINER": "1"} if shutil.which("micromamba") else {}
    with slurm_lab(SLURM_LAB_SITE="1", SLURM_LAB_NODES="2", SLURM_LAB_CONF=CONF, **containers) as lab:
        (lab.workdir / "passwd").write_text(lab.run("cat", "/etc/passwd"))
        lab.run("mount", "--bind", lab.workdir / "passwd", "/etc/passwd")
        for account in ("other", "lab"):
            lab.run("sacctmgr", "-i", "add", "account", account)
            lab.run("sacctmgr", "-i", "add", "user", "labuser", f"account={account}")
        lab.run("sacctmgr", "-i", "modify", "user", "labuser", "set", "defaultaccount=lab")
        lab.run("sacctmgr", "-i", "add", "user", "root", "account=other")
        yield lab


@pytest.fixture(scope="module")
def site(lab):
    with Routes(lambda release: lab) as routes:
        yield routes


@pytest.fixture
def replace_file(lab):
    """Lays another text over a file of the lab, on both nodes, for one test."""
    before = {}

    def replace(path, text):
        path = lab.folder / path
        before.setdefault(path, path.read_text() if path.exists() else None)
        path.write_text(text)

    yield replace
    for path, text in before.items():
        path.unlink() if text is None else path.write_text(text)


@contextlib.contextmanager
def login(lab, shell, files):
    """Give labuser this shell on the first node, and a home folder with these files."""
    home = lab.workdir / uuid.uuid4().hex
    home.mkdir()
    for name, text in files.items():
        (home / name).write_text(text)
    before = (passwd := lab.workdir / "passwd").read_text()
    passwd.write_text(before.replace("::/tmp:/bin/sh", f"::{home}:{shell}"))
    try:
        yield
    finally:
        passwd.write_text(before)


@contextlib.contextmanager
def reconfigured(lab, replace_file, line):
    text = (lab.folder / "etc/slurm.conf").read_text()
    try:
        replace_file("etc/slurm.conf", f"{text}{line}\n")
        lab.stop("slurmctld"), lab.start("slurmctld")
        yield
    finally:
        replace_file("etc/slurm.conf", text)
        lab.stop("slurmctld"), lab.start("slurmctld")


ON_THE_FIRST = {"slurm": {"nodelist": "lab1"}}
ONLY_AT_A_PROMPT = "case $- in *i*) ;; *) return ;; esac\n"


@pytest.mark.parametrize(
    ("shell", "files"),
    [
        ("/bin/bash", {".profile": ". ~/.bashrc", ".bashrc": f"{ONLY_AT_A_PROMPT}echo hi; export FROM='a  b'"}),
        ("/bin/bash", {".profile": "export FROM='a  b'; . ~/.bashrc", ".bashrc": f"{ONLY_AT_A_PROMPT}exec zsh -f"}),
        ("/bin/tcsh", {".cshrc": "echo hi; setenv FROM 'a  b'\n"}),
        ("/bin/zsh", {".zshrc": "echo hi; export FROM='a  b'\n"}),
    ],
    ids=["bashrc", "bashrc that starts zsh", "tcsh", "zsh"],
)
async def test_a_job_has_the_variables_of_its_users_login(lab, site, shell, files):
    async def scenario(cluster, route):
        assert (await finish(cluster, command='echo "$FROM"', options=ON_THE_FIRST))[1] == ["a  b"]

    with login(lab, shell, files):
        await site.each(scenario, AS_A_USER)


async def test_a_module_command_from_the_users_bashrc_works(lab, site):
    async def scenario(cluster, route):
        job = {"setup": "module load x", "command": "module list", "options": ON_THE_FIRST}
        assert (await finish(cluster, **job))[1] == ["own load x", "own list"]

    # By BASH_ENV, the site's own `module` would win, as it would under sbatch.
    own = 'export BASH_ENV=; module() { echo "own $*"; }'
    with login(lab, "/bin/bash", {".profile": ". ~/.bashrc", ".bashrc": own}):
        await site.each(scenario, AS_A_USER)


async def test_modules_variables_and_secrets_reach_a_node_that_has_its_own_tmp(lab, site, replace_file):
    replace_file("etc/task_prolog", "#!/bin/sh\necho export TMPDIR=/run/local\n")
    line = 'echo "$SLURMD_NODENAME $(module -t list 2>&1 | tail -1) $WORD ${#TOKEN}"'
    job = {"setup": "module load null", "nodes": 2, "env": {"WORD": "word"}, "secrets": {"TOKEN": "12345678"}}

    async def scenario(cluster, route):
        assert sorted((await finish(cluster, command=line, **job))[1]) == ["lab1 null word 8", "lab2 null word 8"]

    with login(lab, "/bin/bash", {".profile": "export SLURM_EXPORT_ENV=NONE SRUN_EXPORT_ENV=NONE"}):
        await site.each(scenario, WAYS)


@pytest.mark.parametrize("shell", ["tcsh", "zsh"])
async def test_secrets_code_and_files_travel_under_other_login_shells(lab, shell, tmp_path):
    apt_install(shell)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/run.sh").write_text('[ "$TOKEN" = "$(printf "a\\n!b")" ] && echo same >out')
    spec = JobSpec(
        command="sh run.sh", code=tmp_path / "project", secrets={"TOKEN": "a\n!b"}, outputs=[tmp_path / "out"]
    )
    with sshd(lab, shell=f"/bin/{shell}") as server:
        await gridjobs.arun(spec, on=gridjobs.connect(server.url("labuser"), **server.settings), cache=True)
    assert (tmp_path / "out").read_text() == "same\n"


async def test_a_login_node_without_printenv_still_has_its_home_folder(lab):
    with sshd(lab) as server:
        server.install("printenv", "#!/bin/sh\nexit 127\n")
        async with gridjobs.connect(server.url("labuser"), **server.settings) as cluster:
            assert (await finish(cluster, command="pwd"))[1] == [str(server.home("labuser"))]


async def test_the_sites_variables_fill_what_a_job_leaves_open(lab, site, monkeypatch, caplog):
    async def given(route, settings=None, **fields):
        async with route.connect(weight=uuid.uuid4().int % 10**9, **settings or {}) as cluster:
            await cluster.cancel(handle := await cluster.submit(JobSpec(**{"command": "true", **fields})))
        return [(await route.show(handle.id))[name] for name in ("Account", "Partition")]

    monkeypatch.setenv("SBATCH_ACCOUNT", "other")
    monkeypatch.setenv("SBATCH_PARTITION", "closed")
    with sshd(lab) as server:
        by_ssh, here = Route(lab, server.url("labuser"), server.settings, "labuser"), site("24-commands-root")
        assert await given(by_ssh) == await given(site("24-rest-labuser")) == ["lab", "main"]
        (server.home("labuser") / ".profile").write_text("export SBATCH_ACCOUNT=other")
        (server.home("labuser") / ".bashrc").write_text("export SBATCH_PARTITION=closed")
        for route, own in ((by_ssh, "lab"), (here, "root")):
            assert await given(route) == ["other", "closed"]
            assert await given(route, command=None, script="#!/bin/sh\n#SBATCH -p short\n") == ["other", "short"]
            assert await given(route, {"site_defaults": False}) == [own, "main"]
    assert "the site's SBATCH_ACCOUNT=other" in caplog.text
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    assert await given(here) == ["root", "main"]


async def test_a_key_holds_across_the_default_cluster_and_the_one_that_the_site_names(lab, site, monkeypatch):
    conf, state = lab.workdir / "c2.conf", lab.workdir / "c2"
    own = f"ClusterName=c2\nSlurmctldPort={free_port()}\nStateSaveLocation={state}\nSlurmctldPidFile=/run/c2.pid\n"
    kept = [line for line in (lab.folder / "etc/slurm.conf").read_text().splitlines() if "lua" not in line]
    conf.write_text("\n".join([*kept, own]).replace("ClusterName=lab\n", ""))
    state.mkdir()
    shutil.copy(lab.folder / "etc/gres.conf", lab.workdir)
    spec, route, key = JobSpec(command="true", partition="closed"), site("24-commands-root"), uuid.uuid4().hex
    with subprocess.Popen(
        [LAB, "exec", lab.folder, "/usr/sbin/slurmctld", "-D", "-f", conf], stderr=subprocess.DEVNULL
    ) as other:
        try:
            eventually(
                lambda: not subprocess.run([lab.folder / "bin/squeue", "-Mc2"], capture_output=True).returncode, 300, 1
            )
            async with route.connect() as cluster:
                first = await cluster.submit(spec, f"{key}first")
            monkeypatch.setenv("SLURM_CLUSTERS", "c2")
            async with route.connect() as cluster:
                second = await cluster.submit(spec, f"{key}second")
            async with route.connect() as cluster:
                again = [await cluster.submit(spec, key + name) for name in ("first", "second")]
                assert [(h.id, h.refs[0].get("cluster")) for h in again] == [(first.id, ""), (second.id, "c2")]
                await asyncio.gather(*map(cluster.cancel, again))
                assert [(await cluster.wait(handle, 120)).state for handle in again] == ["cancelled"] * 2
        finally:
            other.kill()
            lab.run("sacctmgr", "-i", "delete", "cluster", "c2", check=False)


async def test_a_step_that_failed_in_a_script_that_went_on_is_named(site):
    async def scenario(cluster, route):
        status, _ = await finish(cluster, script="#!/bin/sh\nsrun -J align sh -c 'kill -9 $$'\nsrun true\n")

        async def warning():
            return (await cluster.status(status.handle)).warning

        assert status.state == "succeeded"
        assert "step 0 (align)" in (status.warning or await until(warning))

    await site.each(scenario, WAYS)


@pytest.mark.parametrize("name", ["INT", "QUIT", "TERM"])
async def test_a_signal_for_the_batch_shell_reaches_its_trap(site, name):
    script = (
        f"#!/bin/bash\n#SBATCH --signal=B:{name}@60\ntrap 'echo told; exit 0' {name}\ntouch ready\nsleep 150 & wait\n"
    )

    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(script=script, time_limit="1h"))
        await until(lambda: asyncio.to_thread((route.workdir / "ready").exists))
        await route.run("scancel", "--batch", f"--signal={name}", handle.id)
        assert (await cluster.wait(handle)).state == "succeeded"
        assert "told" in [line async for line in cluster.logs(handle)]

    await site.each(scenario, WAYS)


async def test_the_parts_of_a_heterogeneous_job_get_what_they_get_under_sbatch(lab, site):
    lines = ("-H -c2 -q normal", "hetjob", "--time=5 --mem=300M -p low", "hetjob", "-n2")
    script = "#!/bin/sh\n" + "".join(f"#SBATCH {line}\n" for line in lines)
    names = ("TimeLimit", "Partition", "CPUs/Task", "NumTasks", "ReqTRES")

    def parts(job_id):
        shown = [lab.show(f"{job_id}+{number}") for number in range(3)]
        lab.run("scancel", job_id)
        return [[part[name] for name in names] for part in shown]

    async def scenario(cluster, route):
        return parts((await cluster.submit(JobSpec(script=script))).id)

    assert await site.each(scenario, WAYS[1:]) == [parts(lab.run("sbatch", "--parsable", input=script).strip())] * 2

    async def beside_them(cluster, route):
        spec, key = JobSpec(command="true"), uuid.uuid4().hex
        assert (await cluster.submit(spec, key)).id == (await cluster.submit(spec, key)).id

    await site.each(beside_them, WAYS[:1])


FILTER = """
function slurm_job_submit(job)
  if job.comment == "refuse" then return slurm.ERROR end
  slurm.log_user("maintenance on Friday")
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


async def test_a_filters_refusal_is_no_outage_and_its_notice_is_logged(lab, site, replace_file, caplog):
    async def scenario(cluster, route):
        with pytest.raises(Rejected, match="submit filter") as refusal:
            await gridjobs.arun(JobSpec(command="true", options={"slurm": {"comment": "refuse"}}), on=cluster)
        assert not refusal.value.maybe_done
        await cluster.submit(JobSpec(command="true"))

    await asyncio.sleep(1)  # Slurm reads the file again when its time of change is a later second.
    replace_file("etc/job_submit.lua", FILTER)
    await site.each(scenario, WAYS)
    assert sum("maintenance on Friday" in message for message in caplog.messages) == len(WAYS)
    await asyncio.sleep(1)


async def test_a_cancel_says_who_it_was(site):
    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(command="touch begun; sleep 600"))
        # Root's cancel of a job that is still being launched looks like a failed launch.
        await until(lambda: asyncio.to_thread((route.workdir / "begun").exists))
        await route.run("scancel", handle.id)

        async def reason():
            return (await cluster.status(handle)).reason == "root cancelled it"

        assert await until(reason)

    await site.each(scenario, WAYS)


@pytest.mark.parametrize(
    ("whose", "limit"), [(("account", "lab"), "GrpSubmitJobs"), (("user", "labuser", "account=lab"), "MaxSubmitJobs")]
)
async def test_a_limit_of_zero_is_a_refusal_also_beside_a_job_of_another_account(lab, site, whose, limit):
    async def scenario(cluster, route):
        other = await cluster.submit(JobSpec(command="true", partition="closed", account="other"))
        with pytest.raises(Rejected, match="submit no jobs"):
            await cluster.submit(JobSpec(command="true"))
        await cluster.cancel(other)

    def controller_has_it():
        return f"{limit}=0(" in lab.run("scontrol", "show", "assoc_mgr", "flags=assoc")

    lab.run("sacctmgr", "-i", "modify", *whose, "set", f"{limit}=0")
    try:
        eventually(controller_has_it)
        await site.each(scenario, AS_A_USER)
    finally:
        lab.run("sacctmgr", "-i", "modify", *whose, "set", f"{limit}=-1")
        eventually(lambda: not controller_has_it())


@pytest.mark.usefixtures("patient_with_accounting")
@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("requeue", [True, False])
async def test_a_failed_prolog_is_a_node_failure_and_the_next_attempt_runs(lab, site, replace_file, way, requeue):
    once = lab.workdir / uuid.uuid4().hex
    replace_file("etc/prolog", f"#!/bin/sh\n! mkdir {once} 2>/dev/null\n")

    async def scenario(cluster, route):
        spec = JobSpec(command="true", name=once.name, options={"slurm": {"requeue": requeue}})
        first, second = (await gridjobs.arun(spec, on=cluster, resubmit=Resubmit(delay=0))).jobs
        assert (first.cause, second.state) == (Cause.NODE_FAILURE, "succeeded")
        assert "PENDING" not in lab.jobs_named(once.name).values()

    try:
        await site.each(scenario, [way])
    finally:
        lab.run("scontrol", "update", "node=lab1,lab2", "state=resume", check=False)


async def test_a_hidden_partition_is_shown_with_its_free_gpus(lab, site):
    async def scenario(cluster, route):
        pool = next(pool for pool in (await cluster.capacity()).pools if pool.partition == "hidden")
        assert (pool.gpus, pool.free_gpus) == (8, 5)

    holder = lab.run(
        "sbatch", "--parsable", "--gres=gpu:3", "-D", "/tmp", "-o", "/dev/null", "--wrap", "sleep 600"
    ).strip()
    try:
        eventually(lambda: lab.show(holder)["JobState"] == "RUNNING", 300, 0.5)
        await site.each(scenario, WAYS)
    finally:
        lab.run("scancel", holder)


async def test_a_site_that_hides_its_nodes_still_takes_retries_placement_and_doctor(lab, site, replace_file, tmp_path):
    async def scenario(cluster, route):
        with pytest.raises(Unsupported, match="does not show its nodes"):
            await cluster.capacity()
        backend = cluster._client.session.backend
        assert not [check async for check in backend.diagnose() if check.ok is False]
        job = gridjobs.backend.Submission(
            spec=JobSpec(command="true"),
            token=f"g1{route.is_rest:d}".ljust(16, "a"),
            fingerprint="a" * 6,
            avoid_nodes=("lab1",),
        )
        assert (await route.show((await backend.submit(job)).id))["ExcNodeList"] == "lab1"
        async with gridjobs.connect(f"local://{tmp_path}", cpus=1) as small:
            assert (await gridjobs.arun(JobSpec(command="true", cpus=2), on=[small, cluster])).handle.backend == "slurm"

    with reconfigured(lab, replace_file, "PrivateData=nodes"):
        await site.each(scenario, AS_A_USER)


async def test_where_sacct_is_denied_the_error_names_the_setting(lab):
    with sshd(lab) as server:
        server.install("sacct", "#!/bin/sh\necho 'sacct: error: Access/permission denied' >&2; exit 1\n")
        async with gridjobs.connect(server.url("labuser"), **server.settings) as cluster:
            with pytest.raises(Rejected, match="accounting=false"):
                await cluster.submit(JobSpec(command="true"), uuid.uuid4().hex)


async def test_a_clock_that_is_two_hours_ahead_finds_the_jobs_of_the_last_minutes(site):
    apt_install("faketime")

    async def scenario(cluster, route):
        status, _ = await finish(cluster, command="true", name=(name := uuid.uuid4().hex))
        program = f"""
import gridjobs
cluster = gridjobs.connect_blocking({route.url!r}, **{route.settings!r})
print([job.handle.id for ask in (cluster.jobs, cluster.history) for job in ask(since="10m", name={name!r})])"""
        words, env = (
            ["faketime", "-f", "+2h", sys.executable, "-c", program],
            {**os.environ, "DONT_FAKE_MONOTONIC": "1"},
        )
        done = await asyncio.to_thread(subprocess.run, words, env=env, capture_output=True, text=True)
        assert done.stdout.strip() == str([status.handle.id] * 2), done.stderr

    await site.each(scenario, AS_A_USER)


async def test_a_page_has_its_total_times_filter_and_a_status_has_slurms_details(site):
    async def scenario(cluster, route):
        name = uuid.uuid4().hex
        done, _ = await finish(cluster, command="true", name=name, tasks=2, nodes=1, time_limit="7m")
        queued = [await cluster.submit(JobSpec(command="true", name=name, partition="closed")) for _ in range(2)]
        pages = [await cluster.jobs(name=name, limit=1), await cluster.history(name=name, limit=1, total=True)]
        assert [(len(page), page.total) for page in pages] == [(1, 3)] * 2
        for wanted, count in (({"started_since": "1h"}, 1), ({"ended_since": "1h"}, 1), ({"ended_until": "1h"}, 0)):
            assert len(await cluster.jobs(name=name, **wanted)) == count
        native = json.loads(json.dumps(done.native))
        assert [native[key] for key in ("time_limit", "task_count", "node_count")] == [7, 2, 1]
        assert (native["batch_host"], native["priority"] >= 0, "slurm-" in native["stdout"]) == (
            done.nodes[0],
            True,
            True,
        )
        await asyncio.gather(*map(cluster.cancel, queued))
        (route.workdir / "own.sh").write_text("#!/bin/sh\n")
        by_hand = await route.run("sbatch", "--parsable", "-H", str(route.workdir / "own.sh"))
        assert (await cluster.status(await cluster.attach(by_hand.strip()))).native["command"].endswith("own.sh")

    await site.each(scenario, WAYS)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="Apptainer is installed with micromamba")
async def test_an_image_runs_under_apptainer(site):
    line = 'test -d /.singularity.d && echo "$WORD" >out && echo 42 >"$GRID_RESULT"; exit $CODE'

    async def scenario(cluster, route):
        good, bad = [
            (await finish(cluster, command=line, image="/opt/lab.sif", env={"WORD": "a  b", "CODE": code}))[0]
            for code in "03"
        ]
        assert (good.result, bad.exit_code, (route.workdir / "out").read_text()) == (42, 3, "a  b\n")

    await site.each(scenario, WAYS[1:])


@pytest.mark.skipif(not shutil.which("micromamba"), reason="Apptainer is installed with micromamba")
async def test_a_later_run_in_a_container_goes_on_from_a_named_checkpoint(site):
    line = 'cd "$GRID_CHECKPOINT_DIR" || exit; [ -e saved ] || { echo 42 >saved; exit 75; }; cat saved >"$GRID_RESULT"'

    async def scenario(cluster, route):
        spec = JobSpec(command=line, image="/opt/lab.sif", time_limit="1h", workdir=str(route.workdir / "elsewhere"))
        checkpoint = {"name": "count", "max_runs": 1}
        with pytest.raises(gridjobs.JobFailed, match="Run it again"):
            await gridjobs.arun(spec, on=cluster, checkpoint=checkpoint)
        assert (await gridjobs.arun(spec, on=cluster, checkpoint=checkpoint)).result == 42

    await site.each(scenario, WAYS[1:2])
