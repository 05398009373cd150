"""`requirements`, from a private index on loopback, with real uv and real jobs on local://."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

import gridjobs
from gridjobs import InvalidSpec, JobFailed, JobSpec, Rejected
from gridjobs.client.targets import client_of
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.shipping import packages, pins, snapshot, store as stored
from gridjobs.shipping.on_node.environment import probe
from tests.support.common import GOLDEN
from tests.support.projects import wheel, write

pytestmark = pytest.mark.slow
VERSIONS = 'python -c "import base, tool.more, pytest" 2>/dev/null && exit 9; echo "[$(tool-version), $(base-version)]"'
SPEC = JobSpec(command=f"{VERSIONS} >$GRID_RESULT", requirements=["tool"])


async def jobs_named(cluster, name):
    return await cluster.history(name=name, limit=None)


async def test_tasks_that_start_together_probe_and_build_once(connect, index, tmp_path):
    async with connect() as cluster:
        outcomes = await asyncio.gather(*(gridjobs.arun(SPEC, on=cluster) for _ in range(6)))
        assert [(outcome.result, len(outcome.jobs)) for outcome in outcomes] == [([1.0, 1.0], 1)] * 6
        assert (await cluster.wait(await cluster.submit(SPEC))).result == [1.0, 1.0]
        assert [len(await jobs_named(cluster, f"gridjobs-{chore}")) for chore in ("probe", "build")] == [1, 1]
    assert len(list(tmp_path.glob("scratch/.gridjobs/store-*/v1/environments/*"))) == 1
    on_cluster = ["grep", "-rl", index.PASSWORD, tmp_path / "scratch", tmp_path / "state"]
    assert subprocess.run(on_cluster, capture_output=True).stdout == b""


@pytest.mark.parametrize("kind", ["requirements.txt", "pyproject.toml", "uv.lock", "pylock.toml", "script.py", "pip"])
async def test_each_kind_of_file(connect, index, tmp_path, monkeypatch, kind):
    project = write(
        tmp_path / "project",
        {
            "pyproject.toml": '[project]\nname="p"\nversion="1"\ndependencies=["tool", "base; os_name==\'posix\'"]\n'
            'requires-python=">=3.9"',
            "script.py": '# /// script\n# dependencies = ["tool"]\n# ///\n',
        },
    )
    (project / "requirements.txt").write_bytes(f"\ufeff--index-url {index.address}\r\ntool  # ours\r\n".encode())
    export = ["export", "--no-emit-project", "-o", "pylock.toml"]
    subprocess.run([find_uv_bin(), "-q", *export, "--python", sys.executable], cwd=project, check=True)
    if "lock" in kind:
        wheel(index.folder, "base", "2.0")
    if kind in ("requirements.txt", "pip"):
        monkeypatch.delenv("UV_DEFAULT_INDEX")
    if kind == "pip":
        monkeypatch.setenv("PIP_INDEX_URL", index.address)
    spec = SPEC if kind == "pip" else SPEC.replace(requirements=project / kind)
    assert (await gridjobs.arun(spec, on=connect(platform=probe()))).result == [1.0, 1.0]


async def test_a_retry_gets_the_same_pins_and_a_new_task_the_newest(connect, index, tmp_path, store, log):
    async def attempt(number):
        async with client_of(connect(platform=probe())) as cluster:
            return (await drive(Run(spec, {"site": cluster}, None, store, Turn(try_id=number), log))).checked()

    spec = SPEC.replace(command=f"test $GRID_ATTEMPT = 2 || exit 1; {SPEC.command}")
    with pytest.raises(JobFailed):
        await attempt("1")
    assert "base==1.0 tool==1.0" in log
    wheel(index.folder, "base", "2.0")
    shutil.rmtree(next(tmp_path.glob("scratch/.gridjobs/store-*")))
    assert (await attempt("2")).result == [1.0, 1.0]
    assert (await gridjobs.arun(SPEC, on=connect(platform=probe()))).result == [1.0, 2.0]


@pytest.mark.parametrize("damage", ["file", "file and archive", "file and half the archive"])
async def test_a_half_purged_environment_is_made_again(connect, index, tmp_path, damage):
    spec = SPEC.replace(command=f"python -c 'import tool.more' && {SPEC.command}")
    await gridjobs.arun(spec, on=connect())
    next(tmp_path.glob("scratch/.gridjobs/store-*/v1/unpacked/*/lib/*/*/tool/more.py")).unlink()
    (archive,) = tmp_path.glob("scratch/.gridjobs/store-*/v1/environments/*")
    if "half" in damage:
        archive.write_bytes(archive.read_bytes()[:3000])
    elif "archive" in damage:
        archive.unlink()
    assert (await gridjobs.arun(spec, on=connect())).result == [1.0, 1.0]
    assert archive.stat().st_size > 3000


async def test_what_cannot_be_met_is_named_and_nothing_is_submitted(connect, index):
    wheel(index.folder, "fast", "1.0", tag="cp312-cp312-manylinux_2_34_aarch64")
    async with connect(platform="3.12-aarch64-glibc2.28") as cluster:
        for wanted in ("absent", "tool>=3", "fast"):
            with pytest.raises(InvalidSpec, match=wanted.partition(">")[0]) as error:
                await gridjobs.arun(SPEC.replace(requirements=[wanted]), on=cluster)
            assert index.PASSWORD not in str(error.value)
        with pytest.raises(InvalidSpec, match="for packages, give a list"):
            await gridjobs.arun(SPEC.replace(requirements="numpy"), on=cluster)
        assert await cluster.history() == []
        with pytest.raises(Rejected, match="the packages are for 3.12-aarch64-glibc2.28"):
            await gridjobs.arun(SPEC, on=cluster)
        assert [job.name for job in await cluster.history()] == ["gridjobs-build"]


async def test_the_platform_decides_the_version(index):
    wheel(index.folder, "fast", "1.0", tag="cp313-cp313-manylinux_2_17_aarch64")
    wheel(index.folder, "fast", "2.0", tag="cp313-cp313-manylinux_2_28_aarch64")
    source = pins.Source.read(("fast",))
    found = [await pins.resolve(source, f"3.13-aarch64-glibc2.{minor}") for minor in (26, 43)]
    assert [str(*resolution.pins) for resolution in found] == ["fast==1.0", "fast==2.0"]


async def test_another_build_of_one_version_is_another_environment(connect, index, tmp_path):
    line = "python -c 'import own; print(own.N)' >$GRID_RESULT"
    for number in (1, 2):
        built = wheel(tmp_path / "dist", "own", "1.0", body=f"N = {number}")
        spec = JobSpec(command=line, requirements=[str(built)])
        assert (await gridjobs.arun(spec, on=connect(platform=probe()))).result == number


async def test_a_chore_is_waited_for_like_any_job_and_cancelled_with_its_task(connect, index, store):
    async with connect() as cluster:
        blocker = await cluster.submit(JobSpec(command="sleep 600", cpus=8))
        run = Run(SPEC, {"site": client_of(cluster)}, None, store)
        (watched,) = (await run.advance()).jobs
        assert [job.get("chore") for job in json.loads(store.text)["jobs"]] == [None, "probe"]
        other = asyncio.ensure_future(gridjobs.arun(SPEC, on=cluster))
        await run.cancel()
        assert (await cluster.wait(watched.handle)).state == "cancelled"
        await cluster.cancel(blocker)
        assert (await other).result == [1.0, 1.0]


async def test_nodes_that_reach_an_index_can_install_there(connect, index, tmp_path):
    spec = SPEC.replace(secrets={"UV_DEFAULT_INDEX": index.address}, setup=f"PATH={find_uv_bin()[:-3]}:$PATH")
    assert (await gridjobs.arun(spec, on=connect(install_on_nodes=True))).result == [1.0, 1.0]
    assert not list(tmp_path.glob("scratch/.gridjobs/store-*/v1/packages/*"))


def test_the_store_keeps_its_names(tmp_path):
    pin, platform = pins.Pin("tool", "1.0", "mark", "index"), "3.13-x86_64-glibc2.36"
    assert json.loads((GOLDEN / "store.json").read_text()) == {
        "code": stored.code_name(snapshot.take([str(write(tmp_path, {"a.py": "x = 1\n"}))]).digest),
        "package": stored.package_name(packages.name_of(pin, platform)),
        "environment": stored.environment_name(packages.environment_of((pin,), platform)),
        "platform": stored.platform_name("place"),
    }


async def test_a_folder_that_states_its_needs_is_built_here_and_an_edit_in_it_is_new_work(connect, index, tmp_path):
    project = (
        '[project]\nname="own"\nversion="1.0"\n[build-system]\nrequires=[]\nbuild-backend="build"\nbackend-path=["."]'
    )
    build = "import shutil\ndef build_wheel(to, *_):\n    shutil.copy(NAME, to)\n    return NAME\n"
    build += "NAME = 'own-1.0-py3-none-any.whl'"
    folder = write(tmp_path / "own", {"pyproject.toml": project, "build.py": build})
    spec = JobSpec(command="python -c 'import own; print(own.N)' >$GRID_RESULT", requirements=[str(folder)])
    async with connect() as cluster:
        for number, cached in ((1, False), (None, True), (2, False)):
            if number:
                wheel(folder, "own", "1.0", body=f"N = {number}")
            outcome = await gridjobs.arun(spec, on=cluster, cache=True)
            assert (outcome.result, outcome.cached) == (number or 1, cached)
