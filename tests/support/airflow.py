"""A real Airflow for tests, as it is shipped, on loopback and PostgreSQL."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import httpx
import psutil

from tests.support.airflow_runs import PATIENCE, DagRun
from tests.support.common import ROOT, eventually, free_port
from tests.support.servers import postgres, redis

NEWEST = "3.3"
RELEASE = os.environ.get("GRIDJOBS_TEST_AIRFLOW", NEWEST)
# Linux shares the CPU by session, and the scheduler shares its part with all the tasks.
_LOCAL_SETTINGS = """
import os
import sys

if {"scheduler", "worker"} & set(sys.argv):
    os.register_at_fork(after_in_child=lambda: os.nice(3))
"""


def offline_settings(home):
    """Return the variables with which Airflow stays inside `home`, and reaches nothing."""
    return {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        "AIRFLOW__METRICS__OTEL_ON": "False",
        "AIRFLOW__METRICS__STATSD_ON": "False",
        "AIRFLOW__TRACES__OTEL_ON": "False",
        "AIRFLOW__OPENLINEAGE__DISABLED": "True",
        "XDG_CACHE_HOME": f"{home}/cache",
    }


def connection_json(url, conn_type="grid", password=None, **settings):
    """Return a connection as an `AIRFLOW_CONN_<ID>` variable holds it."""
    return json.dumps({"conn_type": conn_type, "password": password, "extra": {"url": url, **settings}})


class Airflow:
    """The stack. `dags` are folders, which are copied; `settings` are further environment variables.

    With a `broker`, the port of a Redis, the executor is Celery's.
    """

    def __init__(self, home, dags, database, broker, release, **settings):
        import psycopg2.extras

        self.home, self.release, self._port, self._broker = Path(home), release, free_port(), broker
        self.url = f"http://127.0.0.1:{self._port}"
        self.processes = {}
        self._one_query = threading.Lock()
        self._database = psycopg2.connect(
            host="127.0.0.1", port=database, user="postgres", cursor_factory=psycopg2.extras.RealDictCursor
        )
        self._database.autocommit = True
        self._client = httpx.Client(timeout=300, headers={"Connection": "close"})
        for folder in dags:
            shutil.copytree(folder, self.home / "dags", dirs_exist_ok=True)
        shutil.copytree(ROOT / "example_project", self.home / "example_project")
        (self.home / "config").mkdir()
        (self.home / "config/airflow_local_settings.py").write_text(_LOCAL_SETTINGS)
        (self.home / "webserver_config.py").write_text("AUTH_ROLE_PUBLIC = 'Admin'\nWTF_CSRF_ENABLED = False\n")
        self._settings = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTEST"))},
            **offline_settings(home),
            "PYTHONDONTWRITEBYTECODE": "",
            "GRIDJOBS_LOCAL_STATE": str(self.home / "local"),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg2://postgres@127.0.0.1:{database}/postgres",
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
            "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor" if broker else "LocalExecutor",
            "AIRFLOW__CORE__PARALLELISM": "16" if release == NEWEST else "12",
            "AIRFLOW__CORE__MAX_ACTIVE_TASKS_PER_DAG": "64",
            "AIRFLOW__CELERY__BROKER_URL": f"redis://127.0.0.1:{broker}/0",
            "AIRFLOW__CELERY__SYNC_PARALLELISM": "1",
            "AIRFLOW__GRID__SINGLE_HOST": "True",
            "AIRFLOW__TRIGGERER__QUEUES_ENABLED": str(self.has_queues),
            "AIRFLOW__SCHEDULER__SCHEDULE_AFTER_TASK_EXECUTION": "False",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
            # A slow machine must not pass for a broken one.
            "AIRFLOW__GRID__SHORTEST_DEFERRAL": "30",
            "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "900",
            "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "900",
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
            "AIRFLOW__CELERY__OPERATION_TIMEOUT": "120",
            **settings,
        }

    @property
    def is_2(self):
        return self.release.startswith("2.")

    @property
    def has_queues(self):
        """Whether a triggerer can serve the tasks of one queue alone."""
        return self.release == NEWEST

    @property
    def _python(self):
        return Path(sys.executable) if self.release == NEWEST else ROOT / f".venvs/airflow-{self.release}/bin/python"

    @property
    def _env(self):
        own = {"AIRFLOW__API__BASE_URL": self.url, "AIRFLOW__API__WORKERS": "1"}
        if self.is_2:
            own = {
                "AIRFLOW__API__AUTH_BACKENDS": "airflow.api.auth.backend.default",
                "AIRFLOW__CORE__DAG_FILE_PROCESSOR_TIMEOUT": "900",
                "AIRFLOW__SCHEDULER__MIN_FILE_PROCESS_INTERVAL": "3600",
                "AIRFLOW__WEBSERVER__WORKER_REFRESH_BATCH_SIZE": "0",
                "AIRFLOW__WEBSERVER__WEB_SERVER_MASTER_TIMEOUT": "600",
                "AIRFLOW__WEBSERVER__WEB_SERVER_WORKER_TIMEOUT": "600",
            }
        return {**own, **self._settings, "PATH": f"{self._python.parent}{os.pathsep}{os.environ['PATH']}"}

    @property
    def _commands(self):
        commands = {"scheduler": "scheduler --skip-serve-logs", "triggerer": "triggerer --skip-serve-logs"}
        if self.has_queues and self._settings["AIRFLOW__TRIGGERER__QUEUES_ENABLED"] == "True":
            commands["triggerer"] += " --queues {queue}"
        if self._broker:
            commands["worker"] = "celery worker --skip-serve-logs -c 16 --queues default,fragile,nobody"
        if self.is_2:
            return commands | {"webserver": f"webserver --hostname 127.0.0.1 --port {self._port} --workers 1"}
        server = f"api-server --host 127.0.0.1 --port {self._port}"
        return commands | {"api-server": server, "dag-processor": "dag-processor"}

    def cli(self, *words):
        done = subprocess.run([self._python, "-m", "airflow", *words], env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def up(self):
        self.cli("db", "migrate")
        for name in self._commands:
            self.start(name)
        eventually(self._healthy, PATIENCE, 1, "Airflow to start")
        if not self.is_2:
            token = self.call("GET", f"{self.url}/auth/token")["access_token"]
            self._client.headers["Authorization"] = f"Bearer {token}"

    def upgrade(self):
        """Do as Airflow's manual says: stop it, install the newest, migrate the database, and start it."""
        for name in list(self.processes):
            self.stop(name)
        self.release = NEWEST
        config = (self.home / "airflow.cfg").read_text().splitlines()
        self._settings["AIRFLOW__CORE__FERNET_KEY"] = next(
            line.partition("=")[2].strip() for line in config if line.startswith("fernet_key")
        )
        (self.home / "airflow.cfg").unlink()
        self._client.headers.pop("Authorization", None)
        self.up()

    def _healthy(self):
        for name, process in self.processes.items():
            assert process.poll() is None, self.output(name)[-3000:]
        with contextlib.suppress(httpx.TransportError):
            health = self.call("GET", "health" if self.is_2 else "monitor/health")
            return all(health[part]["status"] == "healthy" for part in ("metadatabase", "scheduler", "triggerer"))
        return False

    def output(self, name):
        return (self.home / f"{name}.out").read_text()

    def start(self, name, queue="default"):
        """Start a component. `triggerer.2` is a second triggerer; with `has_queues`, each serves one queue."""
        words = self._commands[name.partition(".")[0]].format(queue=queue).removesuffix("--queues ").split()
        with (self.home / f"{name}.out").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [self._python, "-m", "airflow", *words],
                env=self._env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def signal(self, name, number):
        """Send a signal to a component and all its children."""
        with contextlib.suppress(psutil.NoSuchProcess):
            top = psutil.Process(self.processes[name].pid)
            for process in (top, *top.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def stop(self, name, gently=False):
        if gently:
            self.processes[name].terminate()
        else:
            self.signal(name, signal.SIGKILL)
        self.processes[name].wait(PATIENCE)
        del self.processes[name]

    def down(self):
        for name in list(self.processes):
            self.stop(name)
        self._client.close()
        self._database.close()

    def call(self, method, path, body=None):
        url = path if "://" in path else f"{self.url}/api/v{1 if self.is_2 else 2}/{path}"
        response = self._client.request(method, url, json=body)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def sql(self, query, *values):
        """Read the database directly: many tests polling the API would take the CPU from the tasks."""
        with self._one_query, self._database.cursor() as cursor:
            cursor.execute(query.replace("%", "%%").replace("?", "%s"), values)
            return cursor.fetchall()

    def add_connection(self, conn_id, url=None, conn_type="grid", password=None, fields=None, **settings):
        """Add or replace a connection. `settings` are its extras, and `fields` such as host and login."""
        if self.sql("select 1 from connection where conn_id = ?", conn_id):
            self.call("DELETE", f"connections/{conn_id}")
        extra = json.dumps({**({"url": url} if url else {}), **settings})
        body = {"connection_id": conn_id, "conn_type": conn_type, "password": password, "extra": extra}
        self.call("POST", "connections", {name: value for name, value in (body | (fields or {})).items() if value})

    def add_pool(self, name, slots, include_deferred=False):
        self.call("POST", "pools", {"name": name, "slots": slots, "include_deferred": include_deferred})

    def trigger(self, dag_id, run_id=None, logical_date=None, **conf):
        """Start a run of a DAG; `conf` overrides its params."""

        def parsed():
            errors = [dict(row) for row in self.sql("select filename, stacktrace from import_error")]
            assert not [error for error in errors if dag_id in error["filename"]], errors
            # Airflow 2 writes these two rows one after the other.
            return self.sql("select 1 from serialized_dag join dag using (dag_id) where dag_id = ?", dag_id)

        eventually(parsed, PATIENCE, 0.5, f"the DAG {dag_id} to be parsed")
        run_id = run_id or uuid.uuid4().hex[:8]
        self.call(
            "POST",
            f"dags/{dag_id}/dagRuns",
            {"dag_run_id": run_id, "conf": conf}
            | ({} if self.is_2 and not logical_date else {"logical_date": logical_date}),
        )
        return DagRun(self, dag_id, run_id)


@contextlib.contextmanager
def airflow_stack(dags=(ROOT / "example_dags", ROOT / "tests" / "airflow" / "dags"), celery=False, **settings):
    """Start an Airflow in a home of its own. With GRIDJOBS_TEST_KEEP set, that is left for a look at the logs."""
    home = Path(tempfile.mkdtemp(prefix=f"gridjobs-airflow-{RELEASE}-"))
    with postgres() as database, redis() if celery else contextlib.nullcontext() as broker:
        airflow = Airflow(home, dags, database, broker, RELEASE, **settings)
        try:
            airflow.up()
            yield airflow
        finally:
            airflow.down()
            # Removing the local backend's state folder also ends its jobs.
            shutil.rmtree(home / "local" if os.environ.get("GRIDJOBS_TEST_KEEP") else home, ignore_errors=True)
