"""Octopus's API: errors inside HTTP 200, 64-bit numbers as text, and zero values left out."""

import re
import uuid

from tests.support.ai_standins.base import Platform, pods
from tests.support.standin import Reply

_API = "/openaiserver/v1"


def _spec(spec_id, name, price, cpu, memory, **more):
    return {"id": spec_id, "name": name, "price": price, "resourceQuantity": {"cpu": cpu, "memory": memory, **more}}


SPECS = {
    "common-pool": [
        _spec("a100-4", "4*A100", 30, "32", "256Gi", **{"nvidia.com/gpu": "4", "rdma/hca": "1"}),
        _spec("a100-1", "1*A100", 8.5, "8", "64Gi", shm="8Gi", **{"nvidia.com/gpu": "1"}),
        _spec("small", "2 cores", 0, "2", "4Gi", shm="1Gi"),
    ],
    "cheap-pool": [_spec("t4-1", "one card", 2, "4", "16Gi", **{"nvidia-t4": "1"})],
    "team-pool": [_spec("npu-8", "8*910", 40, "96", "512Gi", **{"npu.huawei.com/NPU": "8"})],
}


def _lean(value):
    if isinstance(value, dict):
        return {name: _lean(item) for name, item in value.items() if item}
    return [_lean(item) for item in value] if isinstance(value, list) else value


def success(**payload):
    return Reply({"success": True, "payload": _lean(payload), "error": None})


def failure(code, subcode, message):
    return Reply({"success": False, "payload": None, "error": {"code": code, "subcode": subcode, "message": message}})


class Octopus(Platform):
    """Clear `tokens` to let every sign-in run out. Without `ranges`, a log always comes whole."""

    scheme = "octopus"
    spec = {"image": "registry.example.org/trainer:1"}
    settings = {"user": "me@example.org", "password": "the-password", "poll_interval": 0.05}
    bad_credentials = {"password": "another-password"}
    routes = {
        f"POST {_API}/authmanage/token": "sign_in",
        f"GET {_API}/usermanage/user": "user",
        f"GET {_API}/usermanage/user/u1/workspace": "workspaces",
        f"GET {_API}/resourcemanage/resourcespec": "specs",
        f"POST {_API}/trainmanage/trainjob": "create",
        f"GET {_API}/trainmanage/trainjob": "search",
        f"GET {_API}/trainmanage/trainjob/([^/]+)": "get",
        f"POST {_API}/trainmanage/trainjob/([^/]+)/stop": "stop",
        "GET /log/user/trainjob/([^/]+)/task0/([0-9]+)/index.log": "log",
    }
    ranges = True

    def __init__(self):
        super().__init__()
        self.tokens = set()
        self.others = set()
        """The ids of other users' jobs."""

    def refuse(self, request, route):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if route not in ("sign_in", "log") and token not in self.tokens:
            return failure(401, 16005, "token invalid") if token else failure(401, 16001, "not authorized")
        return None

    def sign_in(self, request):
        if request.json() != {"username": self.settings["user"], "password": self.settings["password"]}:
            return failure(401, 16009, "user account authentication failed")
        self.tokens.add(token := uuid.uuid4().hex)
        return success(token=token, expiration="86400")

    def user(self, request):
        return success(user={"id": "u1", "resourcePools": ["common-pool", "cheap-pool"]})

    def workspaces(self, request):
        return success(workspaces=[{"id": "w1", "name": "Team", "resourcePools": ["team-pool"]}])

    def specs(self, request):
        return success(mapResourceSpecIdList={"train": {"resourceSpecs": SPECS[request.param("resourcePool")]}})

    def record(self, job):
        status = job.shown or job.phase.replace("queued", "pending")
        times = {"createdAt": job.created, "startedAt": job.started, "completedAt": job.ended}
        return {**job.request, "id": job.id, "name": job.name, "status": status} | {
            name: str(int(time)) for name, time in times.items() if time
        }

    def create(self, request):
        body = request.json()
        (task,) = body["config"]
        counts = [task[name] for name in ("taskNumber", "minFailedTaskCount", "minSucceededTaskCount")]
        has_image = body.get("imageId") or body.get("imageUrl")
        if not (1 <= len(body["name"]) <= 40 and min(counts) >= 1 and has_image):
            return failure(400, 10003, "invalid request parameter")
        if (body["resourcePool"] == "team-pool") != (request.headers.get("Octopus-Space-Id") == "w1"):
            return failure(400, 15023, "resource pool forbidden")
        if task["resourceSpecId"] not in [spec["id"] for spec in SPECS[body["resourcePool"]]]:
            return failure(400, 10003, "invalid request parameter")
        if any(job.name == body["name"] for job in self.jobs.values()):
            return failure(400, 15011, "repeated job name causes conflict unique key")
        replicas = task["taskNumber"] if body["isDistributed"] else 1
        return success(jobId=self.add(body["name"], body, pods(task["command"], replicas, "TASK0")).id)

    def search(self, request):
        page, size = int(request.param("pageIndex")), int(request.param("pageSize"))
        if page < 1 or not 1 <= size <= 100:
            return failure(400, 10003, "invalid request parameter")
        jobs = [job for job in self.newest_first() if request.param("searchKey", "") in job.name]
        shown = jobs[(page - 1) * size : page * size]
        return success(totalSize=jobs and str(len(jobs)), trainJobs=[self.record(job) for job in shown])

    def get(self, request, job_id):
        if job_id in self.others:
            return failure(401, 16001, "not authorized")
        job = self.jobs.get(job_id)
        return success(trainJob=self.record(job)) if job else failure(404, 10054, "db find empty")

    def stop(self, request, job_id):
        if job_id in self.others:
            return failure(401, 16001, "not authorized")
        if not (job := self.jobs.get(job_id)):
            return failure(404, 10054, "db find empty")
        if not job.live:
            return failure(400, 15007, "the job has ended")
        job.stop()
        return success(stoppedAt="1")

    def log(self, request, job_id, node):
        if not (data := self.log_of(self.jobs[job_id], node)):
            return Reply("<html>404 Not Found</html>", 404)
        if not self.ranges:
            return Reply(data)
        first, last = re.fullmatch(r"bytes=(\d*)-(\d+)", request.headers["Range"]).groups()
        part = data[int(first) : int(last) + 1] if first else data[-int(last) :]
        return Reply(part, 206) if part else Reply("<html>416 Range Not Satisfiable</html>", 416)
