"""docs/guides/projects.md on real Slurm. The nodes have Python 3.13, no pip, no network and no sight of the project."""

import asyncio
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import gridjobs
from gridjobs import JobSpec
from tests.support.docs import blocks
from tests.support.projects import OFFLINE, as_flags, example_project, wheel, write

pytestmark = pytest.mark.slow


def test_the_guide(routes):
    route = routes("24-ssh-root")
    settings = {**route.settings, "scratch": f"{route.workdir}/scratch", "defaults": OFFLINE}
    (line,) = blocks("docs/guides/projects.md", "sh")
    program, *words = shlex.split(line.replace("hpc", shlex.join([route.url, *as_flags(settings)])))
    with example_project() as project:
        command = [Path(sys.executable).with_name(program), *words]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.stdout == "Accuracy 0.9 on Python 3.13\n", done.stderr
    assert len(list(route.workdir.glob("scratch/.gridjobs/store-root/v1/environments/*"))) == 1


async def test_every_transport_and_ranks_as_an_ordinary_user(routes, tmp_path):
    project = write(tmp_path / "project", {"src/word.py": "WORD = 'mine'"})
    line = "python -c 'import json, tool, word; print(json.dumps([tool.VERSION, word.WORD]))' | tee $GRID_RESULT"
    spec = JobSpec(command=line, code=project, requirements=[str(wheel(tmp_path / "dist", "tool", "1.0"))])

    async def scenario(cluster, route):
        specs = (spec, spec.replace(array=2), spec.replace(tasks=2, command=line.partition(" |")[0]))
        one, array, ranks = await asyncio.gather(*(gridjobs.arun(each, on=cluster) for each in specs))
        assert (one.result, array.result) == (["1.0", "mine"], [["1.0", "mine"]] * 2)
        assert [line async for line in cluster.logs(ranks.handle)] == ['["1.0", "mine"]'] * 2

    await routes.each(scenario, ["24-ssh-labuser", "24-rest-root", "22-rest-labuser", "22-commands-root"])


async def test_over_rest_alone_the_code_is_in_the_script(routes, tmp_path):
    route, project = routes("24-rest-root"), write(tmp_path, {"word": "mine"})
    spec = JobSpec(command=f"cp word {route.workdir}", code=project)
    await gridjobs.arun(spec, on=route.connect(files=None))
    assert (route.workdir / "word").read_text() == "mine"
