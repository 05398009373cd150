"""Settings, and what a spec becomes. None of this needs a cluster."""

import json
import subprocess

import pytest

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobHandle, JobSpec, Unsupported
from gridjobs.backends.slurm.request import translate
from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.client import submitter
from gridjobs.families.batch import marks
from gridjobs.families.batch.files import Outputs
from gridjobs.families.batch.request import Site
from gridjobs.model.handle import JobRef
from gridjobs.transport.hosts import LocalHost
from tests.backends.slurm.routes import SLURM
from tests.support.common import GOLDEN, need_root

STORED = json.loads((GOLDEN / "slurm.json").read_text())
SSH = "slurm+ssh://me@login.example.org"
REST = "slurm+https://me@rest.example.org:6820"


def render(url=SSH, settings=None, **fields):
    return gridjobs.connect(url, **{"workdir": "/work", **(settings or {})}).render(JobSpec(**fields))


@pytest.mark.parametrize(
    ("url", "settings", "words"),
    [
        ("slurm://login", {}, "means this host"),
        ("slurm+ssh://", {}, "names no host"),
        (f"{SSH}/scratch", {}, "as scratch"),
        (SSH, {"token": "t"}, "token does not apply"),
        (REST, {"bin_dir": "/opt"}, "bin_dir does not apply"),
        (REST, {"key_file": "~/.ssh/id"}, "key_file is for SSH"),
        (REST, {"files": "/shared"}, "files must be"),
        (REST, {"token": "t", "token_file": "f"}, "only one of"),
        (REST, {"api_version": "v0.0.37"}, "api_version"),
        (f"{REST}?token=t", {}, "not allowed in a URL"),
        (f"{REST}?token_command=id", {}, "not allowed in a URL"),
    ],
)
def test_settings_that_cannot_work_are_refused(url, settings, words):
    with pytest.raises(InvalidSettings, match=words):
        gridjobs.connect(url, **settings)


def test_the_password_box_follows_the_transport():
    assert [SlurmSettings.password_field_for(url) for url in ("slurm://", SSH, REST)] == [None, "password", "token"]


@pytest.mark.parametrize("case", STORED["submitted"])
def test_a_job_is_referred_to_as_in_version_1(case):
    backend = gridjobs.connect(SSH, **case["settings"])._client.backend
    spec = JobSpec(**case["spec"])
    (job,) = submitter.submissions(backend, submitter.Order(spec=spec, key="k"), submitter.resolve(backend, spec), None)
    request = translate(job, backend.settings, Site(home="/home/me", start="/home/me"))
    assert (request.options["job-name"], str(request.ref("41", ""))) == (case["name"], case["ref"])


@pytest.mark.parametrize("case", STORED["handles"])
async def test_a_handle_of_version_1_leads_to_its_output(case):
    (ref,) = JobHandle.parse(case["handle"]).refs
    assert (await Outputs(LocalHost(), SLURM, None)._paths(ref, case["element"]))[0] == case["files"]


async def test_marks_and_cursors_of_version_1(tmp_path):
    assert {name: list(marks.parse(name)) for name in STORED["marks"]} == STORED["marks"]
    (tmp_path / "slurm-41.out").write_text("first\nsecond\n")
    chunk = await Outputs(LocalHost(), SLURM, None).read(
        JobRef("41").having(dir=str(tmp_path)), None, STORED["cursor"], ended=True
    )
    assert chunk.data == b"second\n"


async def test_two_files_are_read_in_whole_lines_and_bounded_chunks(tmp_path):
    outputs, ref = Outputs(LocalHost(), SLURM, None), JobRef("41").having(dir=str(tmp_path), out="o", err="e")
    (tmp_path / "o").write_bytes(b"0123456789\n" * 200_000 + b"half")
    (tmp_path / "e").write_bytes(b"warning\npart")
    chunks = [await outputs.read(ref, None, None, ended=False)]
    while chunks[-1].more:
        chunks.append(await outputs.read(ref, None, chunks[-1].cursor, ended=False))
    assert max(len(chunk.data) for chunk in chunks) <= 2**20
    assert b"".join(chunk.data for chunk in chunks) == b"0123456789\n" * 200_000 + b"warning\n"
    assert (await outputs.read(ref, None, chunks[-1].cursor, ended=True)).data == b"half\npart\n"


async def test_a_file_that_all_elements_share_is_shown_once_and_gives_no_result(tmp_path):
    outputs, ref = Outputs(LocalHost(), SLURM, None), JobRef("41", indices=(1, 2)).having(dir=str(tmp_path), out="all")
    (tmp_path / "all").write_text("text\n[gridjobs result 1] 1\n[gridjobs result 1 end] 2\n")
    assert [await outputs.tail(ref, element, 1000) for element in (1, 2)] == [b"text\n", b""]


def test_nothing_is_asked_for_that_the_user_did_not_name():
    names = {word.partition("=")[0] for word in render(script="#!/bin/sh\n#SBATCH --mem-per-cpu=1G\n")["command"][1:]}
    assert names == {"--mem-per-cpu", "--job-name", "--chdir", "--output", "--export", "--ignore-pbs"}
    assert not [name for name in render(REST, command="true")["job"] if name.startswith(("memory", "time", "tres"))]


def test_the_parts_of_a_capped_array_run_in_turn():
    backend = gridjobs.connect(SSH, workdir="/work")._client.backend
    spec = JobSpec(command="true", array=4, max_parallel=1, options={"slurm": {"dependency": "afterok:7"}})
    _, second = submitter.submissions(backend, submitter.Order(spec=spec, key="k"), spec, 2)
    second = type(second)(**{**vars(second), "after": JobRef("41")})
    options = translate(second, backend.settings, Site(max_array_size=2)).options
    assert (options["array"], options["dependency"]) == ("0-1%1", "afterok:7,afterany:41")


def test_containers_by_runtime():
    pyxis = render(settings={"container_runtime": "pyxis"}, command="true", image="nvcr.io#nvidia/pytorch", tasks=2)
    assert "srun --kill-on-bad-exit=1" in pyxis["script"]
    assert "--container-image=nvcr.io#nvidia/pytorch" in pyxis["script"]
    on_disk = render(settings={"container_runtime": "singularity"}, command="true", image="~/tool.sif")["script"]
    saved = '${GRID_CHECKPOINT_DIR:+--bind "$GRID_CHECKPOINT_DIR"}'
    assert f'singularity exec --bind "$PWD" --bind "$GRID_TMP" {saved} --pwd "$PWD" "$HOME"/tool.sif' in on_disk


def test_burst_buffer_lines_stay_where_slurm_reads_them():
    assert (
        render(script="#!/bin/sh\n#DW jobdw capacity=1GB\ntrue")["script"].splitlines()[1] == "#DW jobdw capacity=1GB"
    )


@pytest.mark.parametrize(
    ("url", "fields", "error", "words"),
    [
        (SSH, {"labels": {"a": "b"}}, Unsupported, "comment"),
        (SSH, {"workdir": "/a\\b"}, InvalidSpec, "backslash"),
        (SSH, {"options": {"slurm": {"export": "ALL,A B=1"}}}, InvalidSpec, "not a variable name"),
        (REST, {"options": {"slurm": {"clusters": "c2"}}}, Unsupported, "clusters"),
        (REST, {"inputs": ["/tmp/in"]}, Unsupported, "set files"),
    ],
)
def test_what_cannot_be_honoured_is_refused(url, fields, error, words):
    with pytest.raises(error, match=words):
        render(url, command="true", **fields)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "from_profile"), [("cd /", "1"), ("exec true", "")])
def test_the_job_has_the_sites_module_command_and_survives_the_users_profile(tmp_path, ending, from_profile):
    need_root("a private /etc/profile")
    (tmp_path / "site").write_text('echo Welcome; module() { export LOADED="$2"; }\n')
    (tmp_path / ".profile").write_text(f"export MINE=1; {ending}\n")
    (tmp_path / "passwd").write_text(f"root:x:0:0::{tmp_path}:/bin/bash\n")
    script = '#!/bin/bash\necho "$LOADED"; module load second; echo "$LOADED $PWD $MINE"'
    (tmp_path / "job").write_text(
        render(settings={"workdir": str(tmp_path)}, script=script, setup="module load first")["script"]
    )
    line = "mount --bind site /etc/profile && mount --bind passwd /etc/passwd && env -i SLURM_JOB_ID=41 /bin/sh job"
    done = subprocess.run(["unshare", "--mount", "sh", "-c", line], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"first\nsecond {tmp_path} {from_profile}\n", "")
    assert {"41_.0.start", "41_.0.end"} <= {path.name for path in (tmp_path / ".gridjobs/marks1").iterdir()}
