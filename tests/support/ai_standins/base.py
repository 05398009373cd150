"""What the stand-ins have in common: routes, and a table of jobs."""

import re
import time
from dataclasses import dataclass, field

from tests.support.standin import JobProcess, LoopbackServer, Reply


@dataclass
class Job:
    """`shown`, if set, is the native state that is reported whatever the job does."""

    id: str
    name: str
    request: dict
    commands: list
    created: float = field(default_factory=time.time)
    processes: list = field(default_factory=list)
    stopped: bool = False
    shown: str | None = None
    ended: float | None = None

    def start(self):
        if not self.processes and not self.stopped:
            self.processes = [JobProcess(argv, env) for argv, env in self.commands]

    def stop(self):
        self.stopped = True
        for process in self.processes:
            process.kill()

    @property
    def phase(self):
        codes = [process.exit_code for process in self.processes]
        if not self.stopped and (not codes or None in codes):
            return "running" if codes else "queued"
        self.ended = self.ended or time.time()
        return "stopped" if self.stopped else "failed" if any(codes) else "succeeded"

    @property
    def live(self):
        return self.phase in ("queued", "running")

    @property
    def started(self):
        return self.processes[0].started_at if self.processes else None


def pods(command, count, task):
    """Return what Kubernetes runs for a Volcano task. It takes `$$` in a command for an escaped `$`."""
    hosts = {f"VC_{task}_HOSTS": ",".join(f"pod-{index}" for index in range(count))}
    argv = ["sh", "-c", command.replace("$$", "$")]
    return [(argv, {"VC_TASK_INDEX": str(index), **hosts}) for index in range(count)]


class Platform(LoopbackServer):
    """`routes` maps `METHOD pattern` to a method's name. While `paused`, new jobs stay queued.

    `refusal`, if set, is the reply to every create. `trouble(request, route)` may return a reply to give instead.
    A job's log shows only `log_lag` seconds after its end, if that is set.
    """

    scheme = ""
    routes = {}
    spec = {}
    log_lag = 0

    def __init__(self):
        super().__init__()
        self.http_url = self.url
        self.url = f"{self.scheme}+{self.http_url}"
        self.jobs = {}
        self.paused = False
        self.refusal = None
        self.trouble = lambda request, route: None
        self.next_id = 1001

    def __exit__(self, *details):
        super().__exit__(*details)
        for job in self.jobs.values():
            for process in job.processes:
                process.close()

    def handle(self, request):
        with self.lock:
            for route, name in self.routes.items():
                if match := re.fullmatch(route, f"{request.method} {request.path}"):
                    refused = self.trouble(request, name) or self.refuse(request, name)
                    refused = refused or (name == "create" and self.refusal)
                    return refused or getattr(self, name)(request, *match.groups())
        return Reply("no such route", 404)

    def refuse(self, request, route):
        """Return the reply to a request that is not signed in."""

    def program(self, line):
        """Return the spec fields that run a shell line."""
        return {"command": line}

    def add(self, name, request=None, commands=()):
        job = Job(str(self.next_id), name, request or {}, list(commands))
        self.next_id += 1
        self.jobs[job.id] = job
        if not self.paused:
            job.start()
        return job

    def log_of(self, job, node=0):
        is_late = self.log_lag and (job.live or time.time() < job.ended + self.log_lag)
        return job.processes[int(node)].output if job.processes and not is_late else b""

    def resume(self):
        with self.lock:
            self.paused = False
            for job in self.jobs.values():
                job.start()

    def newest_first(self):
        return list(self.jobs.values())[::-1]
