"""A DAG run and its tasks, as tests see them in Airflow's database and logs."""

import contextlib
import json
import os
import re

from tests.support.common import eventually

ENDED = ("success", "failed", "skipped", "upstream_failed")
PATIENCE = int(os.environ.get("GRIDJOBS_TEST_PATIENCE", 2400))
_TEXT_ENTRY = re.compile(r"^\[(\d{4}-\S+)\] \{\S+\} \w+ - ", re.MULTILINE)


def _entries(text):
    """Yield (time, message) of a log file: JSON lines, or Airflow 2's text, where an error is a traceback's end."""
    if text.startswith("["):
        parts = _TEXT_ENTRY.split(text)[1:]
        for time, message in zip(parts[::2], parts[1::2], strict=True):
            message, *errors = re.split(r"\nTraceback \(most recent call last\):\n(?: .*\n)+", message[:-1])
            yield time, message
            yield from ((time, re.sub(r"^[\w.]+\.(?=\w+:)", "", error)) for error in errors[-1:])
        return
    for line in text.splitlines():
        with contextlib.suppress(ValueError):  # The last line may be half written.
            entry = json.loads(line)
            time = entry.get("timestamp", "")
            yield time, entry["event"]
            yield from (
                (time, f"{error['exc_type']}: {error['exc_value']}") for error in entry.get("error_detail") or ()
            )


class DagRun:
    def __init__(self, airflow, dag_id, run_id):
        self.airflow, self.dag_id, self.run_id = airflow, dag_id, run_id
        self.path = f"dags/{dag_id}/dagRuns/{run_id}"

    def rows(self, table, where="true", *values):
        query = f"select * from {table} where dag_id = ? and run_id = ? and {where}"
        return self.airflow.sql(query, self.dag_id, self.run_id, *values)

    def task(self, task_id, map_index=-1):
        return Task(self, task_id, map_index)

    def wait(self, expected="success"):
        """Wait for the run to end in the expected state."""
        ended = eventually(lambda: self.rows("dag_run", "state in ('success', 'failed')"), PATIENCE, 0.5, self.path)
        failed = self.rows("task_instance", "state = 'failed'")
        logs = [self.task(row["task_id"], row["map_index"]).log()[-3000:] for row in failed[:3]]
        assert ended[0]["state"] == expected, "\n\n".join(logs)
        return self

    def mark(self, state):
        self.airflow.call("PATCH", self.path, {"state": state})

    def delete(self, once):
        self.airflow.call("DELETE", self.wait(once).path)


class Task:
    def __init__(self, run, task_id, map_index):
        self.run, self.task_id, self.map_index = run, task_id, map_index
        self.path = f"{run.path}/taskInstances/{task_id}" + (f"/{map_index}" if map_index >= 0 else "")

    def _rows(self, table):
        return self.run.rows(table, "task_id = ? and map_index = ?", self.task_id, self.map_index)

    @property
    def row(self):
        return next(map(dict, self._rows("task_instance")), {"state": None, "try_number": 0})

    def wait(self, state, try_number=1):
        """Wait for a try to reach a state. Ending in another fails at once."""

        def reached():
            row = self.row
            if row["try_number"] >= try_number and row["state"] in (state, *ENDED):
                assert (row["state"], row["try_number"]) == (state, try_number), self.log()[-4000:]
                return True
            return False

        try:
            eventually(reached, PATIENCE, 0.3, f"{self.path} to be {state} in try {try_number}")
        except AssertionError as error:
            error.add_note(f"It is {self.row['state']} in try {self.row['try_number']}")
            raise
        return self

    def lines(self, try_number="*", triggerers=True):
        """Return the messages of the task's log, from workers and triggerers, in order of time."""
        folder = (
            self.run.airflow.home / f"logs/dag_id={self.run.dag_id}/run_id={self.run.run_id}/task_id={self.task_id}"
        )
        folder = folder / f"map_index={self.map_index}" if self.map_index >= 0 else folder
        entries = []
        for path in folder.glob(f"attempt={try_number}.log{'*' * triggerers}"):
            with contextlib.suppress(FileNotFoundError):
                entries += _entries(path.read_text())
        return [message for _, message in sorted(entries, key=lambda entry: entry[0])]

    def links(self):
        links = self.run.airflow.call("GET", f"{self.path}/links")
        return links.get("extra_links", links)

    def log(self, try_number="*"):
        return "\n".join(self.lines(try_number))

    def wait_for_line(self, text, try_number="*"):
        eventually(lambda: text in self.log(try_number), PATIENCE, 0.5, f"{text!r} in the log of {self.path}")
        return self

    def xcom(self, key="return_value"):
        value = next((row["value"] for row in self._rows("xcom") if row["key"] == key), None)
        return json.loads(bytes(value)) if isinstance(value, memoryview) else value

    def clear(self):
        if self.row["state"] == "success":
            # Or the scheduler, which has just seen the success, ends the run after the clear.
            self.run.wait()
        if self.run.airflow.is_2 and self.row["state"] == "running":
            # Its REST API says that it has cleared a running task, and stores nothing.
            date = self.run.rows("dag_run")[0]["execution_date"].isoformat()
            self.run.airflow.cli("tasks", "clear", self.run.dag_id, "-t", self.task_id, "-s", date, "-e", date, "--yes")
            return
        body = {
            "dry_run": False,
            "only_failed": False,
            "reset_dag_runs": True,
            "dag_run_id": self.run.run_id,
            "task_ids": [self.task_id],
        }
        self.run.airflow.call("POST", f"dags/{self.run.dag_id}/clearTaskInstances", body)

    def mark(self, state):
        self.run.airflow.call(
            "PATCH", self.path, {"new_state": state} | ({"dry_run": False} if self.run.airflow.is_2 else {})
        )
