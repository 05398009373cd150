"""One task of the stand-in: its checks, its run and its views."""

import contextlib
import copy
import re
import shutil
import tempfile
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

from tests.support.mounts import relocate
from tests.support.standin import JobProcess

ENDED = ("COMPLETE", "EXECUTOR_ERROR", "SYSTEM_ERROR", "CANCELED", "PREEMPTED")
_FIELDS = {
    "task": "name description inputs outputs resources executors volumes tags",
    "executors": "image command workdir stdin stdout stderr env ignore_error",
    "inputs": "name description url path type content streamable",
    "outputs": "name description url path path_prefix type",
    "resources": "cpu_cores preemptible ram_gb disk_gb zones backend_parameters backend_parameters_strict",
}


def _known(part, kind, quirks):
    if quirks.camel_case:
        part = {re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", name): value for name, value in part.items()}
    if unknown := part.keys() - set(_FIELDS[kind].split()):
        raise ValueError(f"unknown field {unknown.pop()!r}")
    return dict(part)


def checked(document, quirks):
    task = _known(document, "task", quirks)
    for kind in task.keys() & {"executors", "inputs", "outputs"}:
        task[kind] = [_known(part, kind, quirks) for part in task[kind]]
    if "resources" in task:
        task["resources"] = _known(task["resources"], "resources", quirks)
    if not task.get("executors") or not all(e.get("image") and e.get("command") for e in task["executors"]):
        raise ValueError("each of at least one executor needs an image and a command")
    if not all(path.startswith("/") for path in _paths(task)):
        raise ValueError("paths must be absolute")
    for item in task.get("inputs", ()):
        if bool(item.get("url")) == bool(item.get("content")) or len(item.get("content", "").encode()) > 128 * 1024:
            raise ValueError("an input has either a url or up to 128 KiB of content")
    if not all(isinstance(value, str) for value in task.get("tags", {}).values()):
        raise ValueError("tags are strings")
    if quirks.drops_tags:
        task.pop("tags", None)
    return task


def _paths(task):
    yield from task.get("volumes", ())
    yield from (item["path"] for item in (*task.get("inputs", ()), *task.get("outputs", ())))
    yield from (e[name] for e in task["executors"] for name in ("stdin", "stdout", "stderr") if e.get(name))


def _copy(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    if Path(source).is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


class Task:
    def __init__(self, document, user, server):
        self.id = uuid.uuid4().hex[:20]
        self.document, self.user, self._server = document, user, server
        self.state = "QUEUED"
        self.created = time.time()
        self.node = None
        self.attempts = []
        self._process = None
        self._streams = []
        self._tails = {}
        self._output_at = 0
        self._folder = None

    @property
    def _quirks(self):
        return self._server.quirks

    def _time(self, seconds=None):
        moment = datetime.fromtimestamp(seconds or time.time(), UTC)
        if not self._quirks.nanoseconds:
            return moment.isoformat(timespec="microseconds")
        return moment.astimezone(timezone(timedelta(hours=-8))).strftime("%Y-%m-%dT%H:%M:%S.%f123-08:00")

    def log(self, level, message, **fields):
        if self._quirks.pair_logs:
            pairs = {"level": level, "msg": message, "timestamp": self._time(), "task_attempt": "0", **fields}
            message = " ".join("{}='{}'".format(key, value.replace("'", "\\'")) for key, value in pairs.items())
        elif fields:
            message = f"{message}: {', '.join(fields.values())}"
        self.attempts = self.attempts or [{"logs": [], "outputs": []}]
        self.attempts[-1].setdefault("system_logs", []).append(message)

    def end(self, state, level="error", message=None, **fields):
        """End the task from outside, as the server or its scheduler would."""
        with self._server.lock:
            if self.state in ENDED:
                return
            self.state = state
            if self.attempts:
                self.attempts[-1]["end_time"] = self._time()
            if message and self._quirks.reason_delay:
                threading.Timer(self._quirks.reason_delay, self.log, (level, message), fields).start()
            elif message:
                self.log(level, message, **fields)
            if self._process:
                self._process.kill()

    def start(self, node):
        self.state, self.node = "INITIALIZING", node
        attempt = {"logs": [], "outputs": [], "start_time": self._time(), "metadata": {"hostname": node["hostname"]}}
        self.attempts.append(attempt)
        if self._quirks.pair_logs:
            self.log("info", "Version", Version="stand-in")
        self._folder = tempfile.TemporaryDirectory(prefix="tes-", ignore_cleanup_errors=True)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        task, root = self.document, self._folder.name
        mounts = {path: root + path for path in _paths(task)}
        for path in mounts.values():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        for volume in task.get("volumes", ()):
            Path(root + volume).mkdir(exist_ok=True)
        try:
            for item in task.get("inputs", ()):
                if item.get("url"):
                    _copy(item["url"].removeprefix("file://"), mounts[item["path"]])
                else:
                    Path(mounts[item["path"]]).write_text(relocate(item["content"], mounts))
        except OSError as error:
            return self.end("SYSTEM_ERROR", message="System error", error=f"download failed: {error}")
        failed = False
        for number, executor in enumerate(task["executors"]):
            code = self._execute(number, executor, mounts)
            if code is None:
                return None
            failed |= bool(code) and (self._quirks.ignored_error_fails or not executor.get("ignore_error"))
            if code and not executor.get("ignore_error"):
                break
        try:
            for item in task.get("outputs", ()) if not failed or self._quirks.upload_after_error else ():
                _copy(mounts[item["path"]], item["url"].removeprefix("file://"))
                size = str(Path(mounts[item["path"]]).stat().st_size)
                self.attempts[-1]["outputs"].append({"url": item["url"], "path": item["path"], "size_bytes": size})
        except OSError as error:
            return self.end("SYSTEM_ERROR", message="System error", error=f"upload failed: {error}")
        return self.end("EXECUTOR_ERROR" if failed else "COMPLETE")

    def _execute(self, number, executor, mounts):
        """Return the executor's exit code, or None if the task was ended from outside."""
        streams = [mounts.get(executor.get(n), f"{self._folder.name}/.{number}.{n}") for n in ("stdout", "stderr")]
        stdin = mounts.get(executor.get("stdin"), "/dev/null")
        if executor.get("stdin") and self._quirks.empties_stdin:
            Path(stdin).write_text("")
        command = [relocate(word, mounts) for word in executor["command"]]
        if len(command) == 1 and self._quirks.one_word_by_shell:
            command = ["/bin/sh", "-c", *command]
        redirect = ["/bin/sh", "-c", 'exec <"$1" >"$2" 2>"$3"; shift 3; exec "$@"', "sh", stdin, *streams]
        log = {"start_time": self._time()}
        with self._server.lock:
            if self.state in (*ENDED, "CANCELING"):
                return None
            workdir = executor.get("workdir") and relocate(executor["workdir"], mounts)
            process = self._process = JobProcess([*redirect, *command], executor.get("env"), workdir)
            self.state = "RUNNING"
            self._output_at = time.time() + self._quirks.output_delay
            self._streams.append(streams)
            self.attempts[-1]["logs"].append(log)
        code = process.wait()
        with self._server.lock:
            process.close()
            if process.killed:
                return None
            log.update(exit_code=code, end_time=self._time())
        return code

    def _kept(self, path):
        data = Path(path).read_bytes() if Path(path).exists() else b""
        with contextlib.suppress(UnicodeDecodeError):
            errors = "strict" if self._quirks.drops_bad_tails else "replace"
            self._tails[path] = data[-(self._quirks.tail_bytes or 0) :].decode(errors=errors)
        return self._tails.get(path, "") if time.time() >= self._output_at else ""

    def view(self, view):
        task = {"id": self.id, "state": self.state}
        if view == "FULL" and self._quirks.guess_view and not any("system_logs" in a for a in self.attempts):
            view = "BASIC"
        if view != "MINIMAL":
            task |= copy.deepcopy({**self.document, "creation_time": self._time(self.created), "logs": self.attempts})
        if view == "BASIC":
            for part, name in (
                *((i, "content") for i in task.get("inputs", ())),
                *((a, "system_logs") for a in task["logs"]),
            ):
                part.pop(name, None)
        logs = [log for attempt in task.get("logs", ()) for log in attempt["logs"]]
        for log, (out, err) in zip(
            logs if view == "FULL" and self._quirks.keeps_output else (), self._streams, strict=False
        ):
            log.update(stdout=self._kept(out), stderr=self._kept(err))
        if self._quirks.print_unset:
            for log in logs:
                log.update({"exit_code": 0, "end_time": "", "stdout": "", "stderr": "", **log})
            unset = {"name": "", "creation_time": "", "resources": None, "executors": [], "tags": {}, "logs": []}
            task = {**unset, **task}
        return task

    def close(self):
        self.end("CANCELED")
        if self._folder:
            self._folder.cleanup()
