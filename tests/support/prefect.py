"""A real Prefect server on loopback, with real workers and flow processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import httpx
import psutil

from tests.support.common import ROOT, apt_install, cannot_start, eventually, free_port

BIN = Path(sys.executable).parent
FLOWS = ROOT / "tests" / "prefect" / "flows"
PATIENCE = 1200
# Nothing is reported to Prefect's makers, by the server or by any client.
QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
}


def stop(process):
    """End a process that a test started, gently at first."""
    with contextlib.suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


class PrefectServer:
    """Threads may share it. It speaks plain JSON to the API, so it depends on no setting of this process."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.api = f"http://127.0.0.1:{self.port}/api"
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("PREFECT")},
            **QUIET,
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PREFECT_HOME": str(folder / "home"),
            "PREFECT_API_URL": self.api,
            "PREFECT_WORKER_QUERY_SECONDS": "2",
            "PREFECT_WORKER_PREFETCH_SECONDS": "1",
            "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "2",
        }
        self._http = httpx.Client(base_url=self.api, timeout=120)
        self._processes = []

    def start(self, *command, env=None, cwd=None):
        """Start a program of this environment. What it prints goes to the file `.log` of the result."""
        log = self.folder / f"{uuid.uuid4().hex[:8]}-{command[0]}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                # A shell's background jobs ignore SIGINT, which is what a worker stops itself with.
                ["env", "--default-signal=INT", BIN / command[0], *map(str, command[1:])],
                env={**self.env, **(env or {})},
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.log = log
        self._processes.append(process)
        return process

    def _serve(self, database):
        (self.folder / "home").mkdir()
        services = ("SCHEDULER", "LATE_RUNS", "PAUSE_EXPIRATIONS", "TRIGGERS", "EVENT_PERSISTER", "FOREMAN")
        env = {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in services}
        env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = database
        env["PREFECT_SERVER_DATABASE_TIMEOUT"] = env["PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT"] = "60"
        where = ("--host", "127.0.0.1", "--port", self.port)
        server = self.start("prefect", "server", "start", *where, "--analytics-off", "--no-ui", env=env)

        def answers():
            with contextlib.suppress(httpx.TransportError):
                return self._http.get("/health").is_success

        eventually(lambda: server.poll() is not None or answers(), PATIENCE, 0.3, "the Prefect server")
        if server.poll() is not None:
            cannot_start(f"Prefect did not start: {server.log.read_text()[-1000:]}")

    def call(self, method, path, body=None):
        def attempt():
            with contextlib.suppress(httpx.ReadError, httpx.RemoteProtocolError):
                reply = self._http.request(method, path, json=body)
                return reply.status_code != 503 and reply

        reply = eventually(attempt, PATIENCE, 0.5, f"{method} {path}")
        assert reply.is_success, f"{method} {path}: {reply.text}"
        return reply.json() if reply.content else None

    def listed(self, what, **filters):
        found = []
        while page := self.call("POST", f"/{what}/filter", {**filters, "offset": len(found)}):
            found += page
        return found

    def worker(self, pool, *options, env=None, kind="grid"):
        """Run `prefect worker start`, which also makes the pool. `work-pool create` would ask GitHub."""
        command = ("worker", "start", "--pool", pool, "--type", kind, "--install-policy", "never", *options)
        worker = self.start("prefect", *command, env=env)
        eventually(lambda: worker.poll() is not None or "started!" in worker.log.read_text(), PATIENCE, 0.3)
        assert worker.poll() is None, worker.log.read_text()
        return worker

    def launch(self, entrypoint, pool, parameters=None, path=FLOWS, **job_variables):
        """Deploy a flow and schedule one run of it."""
        name = uuid.uuid4().hex[:8]
        deployment = {
            "name": name,
            "flow_id": self.call("POST", "/flows/", {"name": name})["id"],
            "entrypoint": entrypoint,
            "path": str(path),
            "work_pool_name": pool,
            "enforce_parameter_schema": False,
            "job_variables": job_variables,
        }
        deployment_id = self.call("POST", "/deployments/", deployment)["id"]
        body = {"parameters": parameters or {}, "state": {"type": "SCHEDULED"}}
        return FlowRun(self, self.call("POST", f"/deployments/{deployment_id}/create_flow_run", body)["id"])

    def script(self, entrypoint, env=None, **parameters):
        """Call a flow in a process of its own, without a deployment. `value_of` gives what it returned."""
        file, _, name = entrypoint.partition(":")
        code = (
            "import asyncio, inspect, json, runpy, sys\n"
            f"value = runpy.run_path({str(FLOWS / file)!r})[{name!r}](**json.loads(sys.argv[1]))\n"
            "print('value:', json.dumps(asyncio.run(value) if inspect.iscoroutine(value) else value))"
        )
        return self.start("python", "-c", code, json.dumps(parameters), env=env)

    def run_in(self, process, after=0):
        """Return the flow run of a process that `script` started: the first, past `after` characters of its log."""
        beginning = re.compile(r"Beginning flow run '(.*?)'")
        name = eventually(lambda: beginning.search(process.log.read_text(), after), PATIENCE)[1]
        return FlowRun(self, self.listed("flow_runs", flow_runs={"name": {"any_": [name]}})[0]["id"])

    def save(self, block, name):
        """Save a block, and return its id."""
        from prefect.settings import PREFECT_API_URL, temporary_settings

        with temporary_settings({PREFECT_API_URL: self.api}):
            return str(block.save(name))

    @staticmethod
    def value_of(process):
        code = process.wait(PATIENCE)
        printed = process.log.read_text()
        assert code == 0, printed[-5000:]
        return json.loads(next(line for line in printed.splitlines() if line.startswith("value: "))[7:])

    def close(self):
        for process in self._processes[::-1]:
            stop(process)
        self._http.close()


class FlowRun:
    def __init__(self, server, run_id):
        self.server = server
        self.id = str(run_id)

    def read(self):
        return self.server.call("GET", f"/flow_runs/{self.id}")

    def history(self):
        states = self.server.call("GET", f"/flow_run_states/?flow_run_id={self.id}")
        return sorted(states, key=lambda state: state["timestamp"])

    def set_state(self, kind, **fields):
        return self.server.call("POST", f"/flow_runs/{self.id}/set_state", {"state": {"type": kind, **fields}})

    def cancel(self):
        self.set_state("CANCELLING")

    def until(self, name, saying=""):
        """Return the run's state once it has this name, and `saying` in its message."""

        def check():
            state = self.read()["state"]
            ended = state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
            assert state["name"] == name or not ended, f"{state['name']}: {state['message']}\n{self.log()[-4000:]}"
            return state["name"] == name and saying in (state["message"] or "") and state

        return eventually(check, PATIENCE, 2, f"the state {name} {saying}")

    def until_told(self, name, saying):
        """Like `until`, for a last state. Its message may yet change, as the worker learns more."""
        self.until(name)
        try:
            eventually(lambda: saying in self.read()["state"]["message"], PATIENCE, 1)
        except AssertionError:
            assert saying in self.read()["state"]["message"]

    def log(self, logger=None):
        entries = self.server.listed("logs", logs={"flow_run_id": {"any_": [self.id]}}, sort="TIMESTAMP_ASC")
        return "\n".join(entry["message"] for entry in entries if logger in (None, entry["name"]))

    def until_logged(self, text, times=1):
        return eventually(lambda: (log := self.log()).count(text) >= times and log, PATIENCE, 2, f"{text!r} in the log")

    def artifacts(self, kind):
        return self.server.listed("artifacts", artifacts={"flow_run_id": {"any_": [self.id]}, "type": {"any_": [kind]}})


@contextlib.contextmanager
def postgres():
    """Give the URL of a new database. On SQLite, a few workers and flows at once stall the server for minutes."""
    apt_install("postgresql")
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    folder, port = tempfile.mkdtemp(prefix="postgres-", dir="/tmp"), free_port()
    who = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    if os.geteuid() == 0:
        shutil.chown(folder, "postgres")
        who["user"] = "postgres"
    initdb = ["--auth=trust", "--username=prefect", "--no-sync", "--encoding=UTF8", "--no-locale"]
    subprocess.run([programs / "initdb", *initdb, folder], check=True, **who)
    options = ["-F", "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-c", "jit=off"]
    database = subprocess.Popen([programs / "postgres", "-D", folder, *options], **who)
    try:
        ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        eventually(lambda: subprocess.run(ready).returncode == 0, PATIENCE, 0.2, "PostgreSQL")
        yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
    finally:
        stop(database)
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def prefect_server(folder):
    with postgres() as database, contextlib.closing(PrefectServer(folder)) as server:
        server._serve(database)
        yield server
