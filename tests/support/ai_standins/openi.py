"""The API of OpenI's web front end, as far as other clients show it."""

import json
import re
import sys

from tests.support.ai_standins.base import Platform
from tests.support.standin import Reply

_API = "/api/v1"
_FIELDS = ("id", "acc_card_type", "acc_cards_num", "cpu_cores", "mem_gi_b", "unit_price")
SPECS = {
    "GPU": [(237, "A100", 1, 8, 64, 9), (210, "V100", 1, 8, 32, 6), (211, "V100", 4, 32, 128, 24)],
    "NPU": [(328, "ASCEND910", 1, 24, 256, 3)],
}


def success(**data):
    return Reply({"code": 0, "msg": "ok", "data": data})


def failure(code, words):
    return Reply({"code": code, "msg": words})


class OpenI(Platform):
    """`files` is the repository; `limit` is how many live tasks the account may have."""

    scheme = "openi"
    spec = {"image": "registry.example.org/trainer:1"}
    settings = {"repository": "me/project", "token": "the-token", "poll_interval": 0.05}
    bad_credentials = {"token": "another-token"}
    routes = {
        f"GET {_API}/repos/me/project": "repository",
        f"GET {_API}/ai_task/creation/required": "offer",
        f"POST {_API}/me/project/ai_task/create": "create",
        f"GET {_API}/ai_task/my_list": "search",
        f"GET {_API}/ai_task": "get",
        f"POST {_API}/ai_task/stop": "stop",
        f"GET {_API}/ai_task/log/download": "log",
    }
    limit = 1000

    def __init__(self):
        super().__init__()
        self.files = {}

    def program(self, line):
        source = f"import os; os.execlp('sh', 'sh', '-c', {line!r})"
        path = next((path for path, text in self.files.items() if text == source), f"jobs/{len(self.files)}.py")
        self.files[path] = source
        return {"script_path": path}

    def refuse(self, request, route):
        signed_in = request.headers.get("Authorization") == f"Bearer {self.settings['token']}"
        return None if signed_in else Reply({"message": "token is required"}, 401)

    def has_room(self):
        return sum(job.live for job in self.jobs.values()) < self.limit

    def repository(self, request):
        return Reply({"full_name": "me/project", "default_branch": "master"})

    def offer(self, request):
        specs = [dict(zip(_FIELDS, row, strict=True)) for row in SPECS.get(request.param("compute_source"), [])]
        if (request.param("job_type"), request.param("cluster_type")) != ("TRAIN", "C2Net"):
            return failure(9001, "param error")
        return success(specs={"all": specs or None}, can_create_more=self.has_room(), allowed_worker_num=[1, 2])

    def create(self, request):
        body = request.json()
        if not re.fullmatch(r"[a-z0-9_-]{3,36}", body["display_job_name"]) or body["cluster"] != "C2Net":
            return failure(9001, "param error")
        if body["spec_id"] not in [row[0] for row in SPECS[body["compute_source"]]]:
            return failure(2003, "Specification not available")
        if not self.has_room():
            return failure(2004, "You have already a running or waiting task, can not create more")
        args = [f"--{item['label']}={item['value']}" for item in json.loads(body["params"])["parameter"]]
        source = self.files.get(body["boot_file"]) if body["branch_name"] == "master" else None
        commands = [([sys.executable, "-IS", "-c", source, *args], {})] if source else []
        job = self.add(body["display_job_name"], body, commands)
        job.shown = None if source else "CREATED_FAILED"
        return success(id=int(job.id), status="PREPARING")

    def record(self, job):
        status = job.shown or job.phase.replace("queued", "waiting").upper()
        times = {"created_unix": job.created, "start_time": job.started, "end_time": job.ended}
        detail = "centerPending" if status == "WAITING" else ""
        return {"id": int(job.id), "display_job_name": job.name, "status": status, "detailed_status": detail} | {
            name: int(time or 0) for name, time in times.items()
        }

    def search(self, request):
        page, size = int(request.param("page")), int(request.param("pageSize", 10))
        shown = self.newest_first()[(page - 1) * size : page * size]
        return success(tasks=[{"task": self.record(job)} for job in shown], total=len(self.jobs), page=page)

    def get(self, request):
        if not (job := self.jobs.get(request.param("id"))):
            return failure(2001, "AI task not exists")
        reason = "Fail to load code" if job.shown == "CREATED_FAILED" else ""
        return success(
            task={**self.record(job), "failed_reason": reason, "description": job.request.get("description", "")}
        )

    def stop(self, request):
        if not (job := self.jobs.get(request.param("id"))):
            return failure(9001, "param error")
        if job.live and job.shown != "PREPARING":
            job.stop()
        return success(**self.record(job))

    def log(self, request):
        data = self.log_of(self.jobs[request.param("id")])
        return Reply(data, headers={"Content-Type": "application/octet-stream"}) if data else Reply('""', 404)
