"""`@task.grid` with files beside its DAG, and with values that an XCom cannot hold."""

import runpy

import pytest

from tests.support.projects import write

DAG = """
import datetime, pathlib
from airflow.sdk import DAG, task

class Odd(Exception):
    pass

with DAG("beside") as dag:
    @task.grid(code="lab", inputs=["{sample}.txt"], outputs=["{sample}.out"])
    def read(sample):
        import lab
        pathlib.Path(f"{sample}.out").write_text(lab.WORD + pathlib.Path(f"{sample}.txt").read_text())
        return [float("nan"), pathlib.Path("/a"), datetime.date(2026, 1, 2)]

    @task.grid(serializer="pickle")
    def fail():
        raise Odd(7)

    read("liver"), fail()
"""


@pytest.mark.slow
def test_files_beside_the_dag_and_values(tmp_path, monkeypatch):
    folder = write(tmp_path / "dags", {"dag.py": DAG, "lab/__init__.py": "WORD = 'my '", "liver.txt": "liver"})
    monkeypatch.chdir(tmp_path)
    dag = runpy.run_path(str(folder / "dag.py"))["dag"]
    assert list(map(str, dag.get_task("read").execute({}))) == ["None", "/a", "2026-01-02"]
    assert (tmp_path / "liver.out").read_text() == "my liver"
    with pytest.raises(Exception, match="7") as error:
        dag.get_task("fail").execute({})
    assert (error.type.__name__, "raise Odd(7)" in str(error.value.__cause__)) == ("Odd", True)
