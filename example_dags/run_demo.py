"""Runs project.py through Airflow on this machine, in a throw-away Airflow home, and prints its result."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent


def run_dag(report: str) -> None:
    """The part that imports Airflow, which reads its settings at that moment and is not quiet."""
    from airflow.utils.db import initdb
    from project import dag

    initdb()
    run = dag.test()
    if run.state != "success":
        sys.exit(f"The DAG run ended as {run.state}")
    ti = run.get_task_instance("best")
    Path(report).write_text(json.dumps([list(ti.xcom_pull(task_ids="score")), ti.xcom_pull(task_ids="best")]))


def main() -> None:
    print("Running example_dags/project.py in Airflow, with this machine as the cluster.")
    print("Two jobs call a function of example_project/ and bring scikit-learn with them...", flush=True)
    with tempfile.TemporaryDirectory(prefix="gridjobs-demo-", ignore_cleanup_errors=True) as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
            "AIRFLOW_HOME": home,
            "AIRFLOW__CORE__DAGS_FOLDER": str(EXAMPLES),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
            "AIRFLOW_CONN_PROJECT": json.dumps({"conn_type": "grid", "extra": {"url": "local://"}}),
            "GRIDJOBS_LOCAL_STATE": f"{home}/jobs",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        }
        report = Path(home, "report.json")
        done = subprocess.run(
            [sys.executable, EXAMPLES / "run_demo.py", report],
            env=env,
            cwd=home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{done.stdout[-8000:]}\nThe demo failed; the end of Airflow's log is above.")
        scores, best = json.loads(report.read_text())
    for score in scores:
        print(f"  accuracy(Config(depth={score['depth']})) = {score['accuracy']:.2f}")
    print(f"The best depth is {best}.")


if __name__ == "__main__":
    run_dag(sys.argv[1]) if sys.argv[1:] else main()
