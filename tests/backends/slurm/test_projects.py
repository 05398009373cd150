"""docs/guides/projects.md on real Slurm. The nodes have Python 3.13, no pip, no network and no sight of the project."""

import asyncio
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import gridjobs
from gridjobs import JobSpec
from tests.support.docs import blocks, run_examples
from tests.support.projects import OFFLINE, example_project, wheel, write

pytestmark = pytest.mark.slow
URL = "slurm+ssh://me@login.example.org"


def test_the_guide(routes, monkeypatch):
    route = routes("24-ssh-root")
    settings = {**route.settings, "scratch": f"{route.workdir}/scratch", "defaults": OFFLINE}
    with example_project() as project:
        monkeypatch.chdir(project)
        monkeypatch.syspath_prepend(project)
        words = shlex.split(blocks("docs/guides/projects.md", "sh")[0].replace(URL, route.url))
        given = (
            f"--set={name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()
        )
        words[4:6] = given
        done = subprocess.run([Path(sys.executable).with_name("gridjobs"), *words[1:]], capture_output=True, text=True)
        assert done.stdout == "Accuracy 0.9 on Python 3.13\n", done.stderr

        write(project, {"data/liver.reads": "gattaca", "data/lung.reads": "cattag"})
        replace = {f'"{URL}", scratch="/scratch/me"': "url, **settings"}
        names = run_examples("docs/guides/projects.md", replace, url=route.url, settings=settings)
        assert names["deep"][1] == pytest.approx(names["accuracy"](names["Config"](6)), abs=0.02)
        assert names["shallow"].result() < 0.7
        assert [(project / f"results/{name}.calls").read_text() for name in ("liver", "lung")] == ["GATTACA", "CATTAG"]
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
