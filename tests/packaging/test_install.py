"""The tutorial and a user's own DAG, each in an environment of its own outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import tutorial
from tests.support.common import ROOT, cannot_start

pytestmark = pytest.mark.slow
UV = ROOT / ".venvs" / "uv" / "bin" / "uv"
PINS = ROOT / "requirements" / "main.txt"
DAG = """
from airflow.sdk import DAG, task
from common.greetings import GREETING

import gridjobs
from airflow_provider_grid.operators import GridJobOperator

with DAG("mine") as dag:

    @task
    def check(outcome):
        print("RESULT", outcome["result"], "FROM", gridjobs.__file__)

    check(GridJobOperator(task_id="job", command=f'echo {GREETING} >"$GRID_RESULT"').output)

if __name__ == "__main__":
    raise SystemExit(dag.test().state != "success")
"""


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not UV.exists():
        cannot_start("`make test` installs uv and fills its cache, from which these tests install")
    return tmp_path_factory.mktemp("user")


@pytest.fixture(scope="module")
def source(folder):
    """The working tree as a git repository of its own, so that what is not yet committed is tested too."""
    source = folder / "source"
    for name in ("common", "airflow_provider_grid", "prefect_grid"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for step in ("init", "add .", "commit -m source"):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *step.split(), cwd=source)
    return source


@pytest.fixture(scope="module")
def wheel(folder, source):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder / "dist", cwd=source)
    return next((folder / "dist").glob("*.whl"))


def test_the_wheel_holds_three_typed_packages_and_the_licence(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"gridjobs", "airflow_provider_grid", "prefect_grid"}
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_tutorial_from_the_wheel_up_to_airflow(wheel, tmp_path):
    """Its steps on real Slurm and under Prefect are among Prefect's tests."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTHONPATH"))}
    env["AIRFLOW__CORE__HOSTNAME_CALLABLE"] = "socket.gethostname"
    replace = {
        "SOURCE=$PWD": f"SOURCE={wheel}",
        "~/gridjobs-tutorial": f"{tmp_path}/tutorial",
        "python3 -m venv": f"{UV} venv --python {sys.executable}",
        "pip install": f"{UV} pip install --offline --constraint {PINS}",
        tutorial.CLUSTER: "local:// --set scratch=$PWD/scratch",
    }
    printed = tutorial.follow([1, 2, 3, 4, 5], tmp_path, env, replace)
    assert "hello" in printed[2].splitlines()
    assert [tutorial.ANSWER in printed[step] for step in (3, 4, 5)] == [True] * 3
    assert not list(tmp_path.glob("tutorial/.venv/lib/*/site-packages/numpy"))


def test_a_users_dag_runs_beside_their_own_common_package(folder, source):
    venv, home = folder / "venv", folder / "airflow"
    run(UV, "venv", "--python", sys.executable, venv)
    package = f"gridjobs[airflow] @ git+{source.as_uri()}"
    run(UV, "pip", "install", "--python", venv, "--offline", "--constraint", PINS, package, cwd=folder)

    (home / "dags" / "common").mkdir(parents=True)
    (home / "dags" / "common" / "__init__.py").touch()
    (home / "dags" / "common" / "greetings.py").write_text("GREETING = 4242\n")
    (home / "dags" / "mine.py").write_text(DAG)
    env = {
        "PATH": f"{venv}/bin:{os.defpath}",
        "HOME": str(folder),
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "DO_NOT_TRACK": "1",
    }
    run(venv / "bin" / "airflow", "db", "migrate", env=env, cwd=folder)
    assert f"RESULT 4242 FROM {venv}" in run(venv / "bin" / "python", home / "dags" / "mine.py", env=env, cwd=folder)
    assert "grid" in run(venv / "bin" / "gridjobs", "--help", env=env, cwd=folder)
