"""A script makes the same job through gridjobs, on every transport, as real sbatch makes of it."""

import asyncio
import re
import subprocess
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

import pytest

import gridjobs
from gridjobs import InvalidSpec, JobSpec, Unsupported
from tests.support.common import eventually
from tests.support.docs import run_examples
from tests.support.slurm import slurm_lab
from tests.support.sshd import sshd

pytestmark = pytest.mark.slow
CASES = {path.stem: path.read_bytes().decode() for path in sorted(Path(__file__).with_name("cases").glob("*.sh"))}
REFUSED = {name: CASES.pop(name) for name in ("en-dash", "unquoted-space", "single-dash-long", "old-workdir")}
# What sbatch is given in place of a file that it refuses or misreads.
CLEAN = {
    "crlf": CASES["crlf"].replace("\r", ""),
    "bom": CASES["bom"][1:],
    "blank-before-shebang": CASES["blank-before-shebang"].lstrip(),
    "mem-fraction": CASES["mem-fraction"].replace("1.5G", "1536M"),
}
# One job on each line; " | " starts another #SBATCH line.
HEADERS = r"""
--comment="two  words # and 'more'" | --mail-user=a\#b@example.org --mail-type=begin | --mail-type=END,TIME_LIMIT_80
--comment=a\\c'"'d --mail-type=ALL,ARRAY_TASKS
--part=short --cpus-per-t 2 --tasks-per-node=2 -HJ clustered
--comment | on-the-next-line -c2 -c3 "" -c4
-p main,short -t 1-2 --time-min=1:30 -A science -q high
-t UNLIMITED --mem=0 --nice
--mem=1500K --tmp=0 --nice=7 --mincpus=3 --no-requeue
-n 4 -c 2 --mem-per-cpu=100 --requeue
-N 1-2 -n 4
-N 2 -n 1
-N 1 --ntasks-per-node=4 -c 2
-n 4 --ntasks-per-node=4
--ntasks-per-core=1 --ntasks-per-socket=1 -n 1
--sockets-per-node=1 --threads-per-core=1 -N 1
--hint=nomultithread -c 2
--cores-per-socket=1
-B 1:*:1
--gres=gpu:1 --gres-flags=enforce-binding --mem-per-gpu=1G
--gres=gpu --cpus-per-gpu=2 --gres-flags=disable-binding
--gres=none
-G 2
--gpus=fake:2 --gpu-bind=closest --gpu-freq=high
--gpus-per-node=fake:2 -N 1
--gpus-per-task=1 -n 2 -c 2
--gpus-per-socket=1 --sockets-per-node=1
--gpus=2 --ntasks-per-gpu=2
-C lab --prefer=lab -L tool:2
-C lab --batch=lab
-w lab1
-x lab1 -p closed
--exclusive
--exclusive=user
--oversubscribe -k
--overcommit -n 4
--contiguous --reboot
--begin=now+1hour --deadline=now+2days -t 5
--begin=2037-01-02T03:04:05
-d afterok:1 --kill-on-invalid-dep=yes
-d afterany:1?afternotok:1 --kill-on-invalid-dep=no
--reservation=later --wckey=key --priority=5
-o out/%j.log -e /tmp/%u-%j.err -i /dev/zero --open-mode=append
-D /tmp -o plain.out
--array=3,1,7-9 -o %A_%a.out
--signal=B:USR1@90 -t 10
--hold --priority=5
--signal=10 --spread-job --use-min-nodes
--switches=1@2:00 --delay-boot=3
-m cyclic -n 2 --mem-bind=local --cpu-freq=high
--acctg-freq=task=5 --profile=task --wait-all-nodes=1
--network=fast
--export=ALL,A=1 --ignore-pbs
--propagate=STACK
""".strip().splitlines()
NEWER_HEADERS = [
    r"--comment=a\ b",
    "--tres-per-task=cpu=2,gres/gpu=1 -n 2",
    "--extra=note --oom-kill-step=1",
    "--exclusive=topo",
]
# What each REST dialect has to refuse by name. All else must give the same job.
CANNOT = {
    "trixie": {"--cores-per-socket", "--propagate"},
    "bookworm": {
        "--overcommit",
        "--contiguous",
        "--distribution",
        "--network",
        "--propagate",
        "--signal",
        "--batch",
        "--switches",
    },
}
# These tell one submission from another, not one request from another.
OF_ONE_RUN = r"JOB_?ID|JOB_NAME|JOB_GPUS|_PID|_TIME|SUBMIT_|EXPORT_ENV|GET_USER_ENV|SLURM_CONF|PRIO_PROCESS"
INCIDENTAL = {
    *("JobId", "ArrayJobId", "HetJobId", "HetJobIdSet", "Command", "AllocNode:Sid", "Reason", "Priority"),
    *("SubmitTime", "AccrueTime", "LastSchedEval", "Scheduler", "StartTime", "EndTime"),
}


@pytest.fixture(scope="module", params=["trixie", "bookworm"])
def lab(request):
    """A cluster that starts no job, as a request changes once it is granted."""
    with slurm_lab(
        request.param, SLURM_LAB_CONF="Licenses=tool:9\nNodeName=lab2 CPUs=4 RealMemory=9000 State=FUTURE"
    ) as started:
        started.release = request.param
        started.run(
            "sh",
            "-ec",
            """for name in main short; do scontrol update PartitionName=$name State=DOWN; done
            scontrol update PartitionName=closed Nodes=lab1,lab2
            scontrol create reservation ReservationName=later StartTime=now+9days Duration=9 Users=root Nodes=lab1
            sacctmgr -i add qos high
            sbatch --hold --wrap true""",
        )
        yield started


def scripts_for(lab):
    headers = HEADERS + (NEWER_HEADERS if lab.release == "trixie" else [])
    directives = {header: header.replace(" | ", "\n#SBATCH ") for header in headers}
    return CASES | {header: f"#!/bin/sh\n#SBATCH -J row\n#SBATCH {text}\ntrue\n" for header, text in directives.items()}


def sbatch(lab, script):
    command = [lab.folder / "bin/sbatch", "--parsable"]
    return subprocess.run(command, input=script, text=True, capture_output=True, cwd=lab.workdir)


def described(lab):
    """Return what the controller shows of each job, as one mapping for each component."""
    jobs = {}
    for text in lab.run("scontrol", "--details", "--oneliner", "show", "job").splitlines():
        fields = dict(re.findall(r"(?:^| )([A-Z][\w:/-]*)=(.*?) *(?= [A-Z][\w:/-]*=|$)", text))
        job_id = fields.get("HetJobId", fields["JobId"])
        fields["JobName"] = fields["JobName"].split("-")[0] if re.match(r"form|row|clu", fields["JobName"]) else ""
        for name in ("StdOut", "StdErr"):
            fields[name] = re.sub(rf"(?<![0-9]){job_id}(?=[_.])", "ID", fields.get(name, "").rpartition("/")[2])
            fields[name] = fields[name] if "HetJobId" not in fields else ""
        # A time that was given from now on differs by when each was submitted.
        fields["EligibleTime"] = fields["EligibleTime"].replace("Unknown", fields["SubmitTime"])
        for name in ("EligibleTime", "Deadline"):
            fields[name] = _from_submission(fields[name], fields["SubmitTime"])
        fields["Priority given"] = (
            fields["Priority"] if int(fields["Priority"]) < 10 and int(fields["Priority"]) != 1 else ""
        )
        jobs.setdefault(job_id, {})[fields.get("HetJobOffset")] = {
            k: v for k, v in fields.items() if k not in INCIDENTAL
        }
    return jobs


def _from_submission(moment, submitted):
    if not moment[0].isdigit() or moment.startswith("2037"):
        return moment
    return round((datetime.fromisoformat(moment) - datetime.fromisoformat(submitted)) / timedelta(minutes=30))


@pytest.fixture(scope="module")
def by_sbatch(lab):
    done = {name: sbatch(lab, CLEAN.get(name, script)) for name, script in scripts_for(lab).items()}
    failed = [f"{name}: {result.stderr}" for name, result in done.items() if result.returncode]
    assert not failed, "".join(failed)
    return {name: result.stdout.strip() for name, result in done.items()}


@pytest.fixture(params=["rest", "commands", "ssh"])
def way(request, lab):
    """A transport's name, URL and settings."""
    common = {"workdir": str(lab.workdir)}
    if request.param == "ssh":
        with sshd(lab, shell="/bin/sh") as server:
            yield "ssh", server.url(), common | server.settings
    elif request.param == "rest":
        yield "rest", lab.url, lab.settings
    else:
        yield "commands", "slurm://", common | {"bin_dir": str(lab.folder / "bin")}


async def test_the_same_job(lab, by_sbatch, way):
    transport, url, settings = way
    scripts = scripts_for(lab)
    async with gridjobs.connect(url, **settings) as cluster:
        submits = (cluster.submit(JobSpec(script=script)) for script in scripts.values())
        handles = dict(zip(scripts, await asyncio.gather(*submits, return_exceptions=True), strict=True))
        jobs = described(lab)
        for script in REFUSED.values():
            assert sbatch(lab, script).returncode
            with pytest.raises(InvalidSpec, match="line [23] "):
                await cluster.submit(JobSpec(script=script))
        assert described(lab).keys() == jobs.keys()
    differences, refused = [], set()
    for name, handle in handles.items():
        if isinstance(handle, Unsupported) and transport == "rest":
            refused.add(name if name == "hetjob" else re.search(r"--[\w-]+", str(handle))[0])
        elif isinstance(handle, Exception):
            differences.append(f"{name}: {handle!r}")
        else:
            theirs, ours = jobs[by_sbatch[name]], jobs[handle.id]
            assert theirs.keys() == ours.keys(), name
            for part in theirs:
                differences += [
                    f"{name}: {field} is {ours[part].get(field)!r}, not {theirs[part].get(field)!r}"
                    for field in sorted(theirs[part].keys() | ours[part].keys())
                    if ours[part].get(field) != theirs[part].get(field)
                ]
    assert not differences, "\n".join(differences)
    assert refused == (CANNOT[lab.release] | {"hetjob"} if transport == "rest" else set())


@pytest.mark.parametrize(
    "header",
    [
        "-N 1 --ntasks-per-node=2 -c 2 --gpus-per-node=1 --mem=100",
        "-n 2 --gpus-per-task=1 --mem-per-gpu=100 --hint=nomultithread --open-mode=append",
        "-G 1 --cpus-per-gpu=2 --mem-per-cpu=100",
    ],
)
async def test_over_rest_the_job_gets_the_variables_that_sbatch_sets(lab, header):
    def script(name):
        path = lab.workdir / f"{name}-{abs(hash(header))}"
        return path, f"#!/bin/sh\n#SBATCH -p low -t 1 {header}\nenv >{path}.part; mv {path}.part {path}\n"

    def variables(path):
        eventually(path.exists)
        found = dict(re.findall(r"^(SLURM_\w+)=(.*)$", path.read_text(), re.MULTILINE))
        return {name: value for name, value in found.items() if not re.search(OF_ONE_RUN, name)}

    (theirs, for_sbatch), (ours, for_us) = script("sbatch"), script("rest")
    assert sbatch(lab, for_sbatch).returncode == 0
    async with gridjobs.connect(lab.url, **lab.settings) as cluster:
        await cluster.submit(JobSpec(script=for_us))
    assert not set(variables(ours).items()) ^ set(variables(theirs).items())


def test_the_manual(slurm):
    with sshd(slurm) as server:
        url = f"{server.url('labuser')}?{urlencode(server.settings | {'poll_interval': 0.2})}"
        for page in ("docs/clusters/ssh.md", "docs/clusters/sbatch.md"):
            outcome = run_examples(page, replace={"slurm+ssh://me@login.example.org": url})["outcome"]
        assert (server.home("labuser") / f"slurm-{outcome.handle.id}.out").read_text() == "sample-7 on 4 CPUs\n"
    shown = slurm.run("scontrol", "show", "job", outcome.handle.id)
    assert "MinMemoryCPU=1.50G" in shown or "MinMemoryCPU=1536M" in shown
    assert "Comment=second pass" in shown
