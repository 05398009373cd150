"""ModelArts' training API. Where the real answer is not known, as for a missing job, it gives an unhelpful one."""

import hashlib
import hmac
import re
from urllib.parse import quote, unquote

from tests.support.ai_standins.base import Platform, pods
from tests.support.standin import Reply

PHASES = {"queued": "Pending", "running": "Running", "succeeded": "Completed", "failed": "Failed"}
PHASES["stopped"] = "Terminated"


def _flavor(name, kind, cores, gigabytes, most, **card):
    info = {"cpu": {"arch": "x86", "core_num": cores}, "memory": {"size": gigabytes, "unit": "GB"}, **card}
    billing = {"code": name, "unit_num": 1}
    return {"flavor_id": name, "flavor_type": kind, "max_num": most, "flavor_info": info, "billing": billing}


FLAVORS = [
    _flavor("ascend.1", "Ascend", 4, 16, 8, npu={"unit_num": "1", "product_name": "Ascend-Snt9"}),
    _flavor("v100.8", "GPU", 64, 512, 4, gpu={"unit_num": 8, "product_name": "NVIDIA-V100"}),
    _flavor("v100.1", "GPU", 8, 64, 4, gpu={"unit_num": 1, "product_name": "NVIDIA-V100"}),
    _flavor("cpu.8", "CPU", 8, 32, 16),
    _flavor("cpu.2", "CPU", 2, 8, 16),
]


def error(status, code, words):
    return Reply({"error_code": code, "error_msg": words}, status, {"X-Request-Id": "r-1"})


class ModelArts(Platform):
    scheme = "modelarts"
    spec = {"image": "team/trainer:1"}
    settings = {"project_id": "project1", "access_key": "AK", "secret_key": "the-secret-key", "poll_interval": 0.05}
    bad_credentials = {"secret_key": "another-key"}
    routes = {
        "POST /v2/project1/training-jobs": "create",
        "POST /v2/project1/training-job-searches": "search",
        "GET /v2/project1/training-job-flavors": "flavors",
        "GET /v2/project1/training-jobs/([^/]+)": "get",
        "POST /v2/project1/training-jobs/([^/]+)/actions": "stop",
        "GET /v2/project1/training-jobs/([^/]+)/tasks/worker-([0-9]+)/logs/preview": "preview",
    }
    preview_bytes = 5 * 2**20

    def refuse(self, request, route):
        claim = r"SDK-HMAC-SHA256 Access=AK, SignedHeaders=(\S+), Signature=(\w+)"
        if match := re.fullmatch(claim, request.headers.get("Authorization", "")):
            names = match[1].split(";")
            parts = [
                request.method,
                "/".join(quote(unquote(part), safe="~") for part in request.path.split("/")) + "/",
                "&".join(f"{name}={quote(value, safe='~')}" for name, (value,) in sorted(request.query.items())),
                *(f"{name}:{request.headers[name]}" for name in names),
                "",
                match[1],
                hashlib.sha256(request.body).hexdigest(),
            ]
            digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()
            text = f"SDK-HMAC-SHA256\n{request.headers['X-Sdk-Date']}\n{digest}"
            right = hmac.digest(self.settings["secret_key"].encode(), text.encode(), "sha256").hex()
            if match[2] == right and {"host", "x-sdk-date"} <= set(names):
                return None
        return error(401, "APIGW.0301", "Incorrect IAM authentication information: verify aksk signature fail")

    def record(self, job):
        phase = job.phase
        status = {"phase": job.shown or PHASES[phase], "secondary_phase": "Queuing" if phase == "queued" else "Running"}
        if job.started:
            status["start_time"] = int(job.started * 1000)
            status["duration"] = int(((job.ended or job.started) - job.started) * 1000) + 1
            status["tasks"] = [f"worker-{index}" for index in range(len(job.processes))]
        if phase == "failed":
            status["task_statuses"] = [
                {"task": task, "exit_code": process.exit_code, "message": "Error" if process.exit_code else ""}
                for task, process in zip(status["tasks"], job.processes, strict=True)
            ]
        metadata = {"id": job.id, "name": job.name, "create_time": int(job.created * 1000)}
        return {**job.request, "metadata": metadata, "status": status}

    def create(self, request):
        body = request.json()
        resource, name = body["spec"]["resource"], body["metadata"]["name"]
        known = resource.get("pool_id") or resource["flavor_id"] in [flavor["flavor_id"] for flavor in FLAVORS]
        if body["kind"] != "job" or not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) or not known:
            return error(400, "ModelArts.0104", "Parameter error")
        job = self.add(name, body, pods(body["algorithm"]["command"], resource["node_count"], "WORKER"))
        return Reply(self.record(job), 201)

    def search(self, request):
        body = request.json()
        page, size = body["offset"], body["limit"]
        if not 1 <= size <= 50:
            return error(400, "ModelArts.0104", "Parameter error")
        space = body.get("workspace_id", "0")
        jobs = [job for job in self.newest_first() if job.request.get("metadata", {}).get("workspace_id", "0") == space]
        items = [self.record(job) for job in jobs[page * size : (page + 1) * size]]
        for item in items:
            item["status"].pop("task_statuses", None)
        return Reply({"total": len(self.jobs), "count": len(jobs), "offset": page, "limit": size, "items": items})

    def flavors(self, request):
        flavors = [row for row in FLAVORS if request.param("flavor_type") in (None, row["flavor_type"])]
        return Reply({"total_count": len(flavors), "flavors": flavors})

    def get(self, request, job_id):
        job = self.jobs.get(job_id)
        return Reply(self.record(job)) if job else error(400, "ModelArts.0104", "Parameter error")

    def stop(self, request, job_id):
        job = self.jobs.get(job_id)
        if not job or not job.live or request.json() != {"action_type": "terminate"}:
            return error(400, "ModelArts.0104", "Parameter error")
        job.stop()
        return Reply(self.record(job), 202)

    def preview(self, request, job_id, node):
        whole = self.log_of(self.jobs[job_id], node)
        shown = whole[-self.preview_bytes :]
        return Reply({"content": shown.decode(errors="replace"), "current_size": len(shown), "full_size": len(whole)})
