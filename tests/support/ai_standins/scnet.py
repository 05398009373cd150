"""SCNet's sign-in and batch-job API, as far as other clients show it."""

import hmac
import re
import tempfile
import time
import uuid
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import parse_qsl

from tests.support.ai_standins.base import Platform
from tests.support.standin import Reply

_API = "/hpc/openapi/v2"
_FIELDS = ("queueName", "queNodes", "queNcpus", "queFreeNcpus", "queMaxPPN", "queMaxGpuPN", "queMaxDcuPN")
QUEUES = [
    ("dcu", "20", "640", "320", "32", "0", "4"),
    ("gpu", "4", "256", "64", "64", "8", "0"),
    ("cpu", "100", "6400", "128", "64", "0", "-1"),
]
_PAST = {"succeeded": "statC", "failed": "statD", "stopped": "statDE"}


def success(data):
    return Reply({"code": "0", "msg": "success", "data": data})


def failure(code, words):
    return Reply({"code": code, "msg": words, "data": None})


def _stamp(seconds):
    return seconds and f"{datetime.fromtimestamp(seconds, timezone(timedelta(hours=8))):%Y-%m-%d %H:%M:%S}"


def _form(request):
    return dict(parse_qsl(request.body.decode()))


class SCNet(Platform):
    """An ended job is `statC` in the live list for `linger` seconds, and in the history while `accounting` is on.

    `public_url` is the address that the region is said to have.
    """

    scheme = "scnet"
    spec = {"time_limit": "10m"}
    settings = {"user": "me", "access_key": "AK", "secret_key": "the-secret-key", "poll_interval": 0.05}
    bad_credentials = {"secret_key": "another-key"}
    routes = {
        "POST /api/user/v3/tokens": "sign_in",
        "GET /ac/openapi/v2/center": "center",
        f"GET {_API}/cluster": "schedulers",
        f"GET {_API}/queuenames/users/acme": "queues",
        f"POST {_API}/apptemplates/BASIC/BASE/job": "create",
        f"GET {_API}/jobs": "live",
        f"GET {_API}/historyjobs": "history",
        f"DELETE {_API}/jobs": "stop",
        f"POST {_API}/file/content": "content",
    }
    linger = 300
    accounting = True
    regions = {"11250": "East"}

    def __init__(self):
        super().__init__()
        self.tokens = set()
        self.public_url = self.http_url
        self._home = tempfile.TemporaryDirectory(prefix="scnet-", ignore_cleanup_errors=True)
        self.home = self._home.name

    def __exit__(self, *details):
        super().__exit__(*details)
        self._home.cleanup()

    def refuse(self, request, route):
        signed_in = route == "sign_in" or request.headers.get("token") in self.tokens
        return None if signed_in else failure("10008", "no permission")

    def sign_in(self, request):
        given = request.headers
        text = f'{{"accessKey":"AK","timestamp":"{given["timestamp"]}","user":"me"}}'
        right = hmac.digest(self.settings["secret_key"].encode(), text.encode(), "sha256").hex()
        if (given["user"], given["accessKey"], given["signature"]) != ("me", "AK", right):
            return failure("10003", "signature check failed")
        self.tokens.add(token := uuid.uuid4().hex)
        rows = [
            ("0", "ac", "for-the-platform"),
            ("9", "Closed", None),
            *((*row, token) for row in self.regions.items()),
        ]
        return success([dict(zip(("clusterId", "clusterName", "token"), row, strict=True)) for row in rows])

    def center(self, request):
        urls = [{"enable": "false", "url": f"{self.http_url}/off"}, {"enable": "true", "url": self.public_url}]
        return success({"hpcUrls": urls, "clusterUserInfo": {"userName": "acme", "homePath": self.home}})

    def schedulers(self, request):
        return success([{"id": 1638523853, "text": "Cluster", "JobManagerType": "SLURM"}])

    def queues(self, request):
        return success([dict(zip(_FIELDS, row, strict=True)) for row in QUEUES])

    def create(self, request):
        body = request.json()
        info = body["mapAppJobInfo"]
        well_formed = all(isinstance(value, str) for value in info.values()) and body["strJobManagerID"] == "1638523853"
        if not well_formed or not re.fullmatch(r"\d+:[0-5]\d:[0-5]\d", info["GAP_WALL_TIME"]):
            return failure("10004", "illegal parameter")
        env = {"HOME": self.home, "SLURM_JOB_ID": str(self.next_id)}
        return success(self.add(info["GAP_JOB_NAME"], info, [(["bash", "-c", info["GAP_CMD_FILE"]], env)]).id)

    def _listed(self, request, rows):
        start = int(request.param("start"))
        return success({"total": len(rows), "list": rows[start : start + int(request.param("limit"))]})

    def live(self, request):
        def row(job):
            state = job.shown or {"queued": "statQ", "running": "statR"}.get(job.phase, "statC")
            known = {"jobStartTime": _stamp(job.started), "reason": "Priority" if state == "statQ" else "None"}
            return {"jobId": job.id, "jobName": job.name, "jobStatus": state, **known}

        jobs = [job for job in self.newest_first() if job.live or job.ended + self.linger > time.time()]
        return self._listed(request, [row(job) for job in jobs])

    def history(self, request):
        def row(job):
            code = 10000 + job.processes[0].exit_code if job.phase == "failed" else 0
            times = {"jobQueueTime": job.created, "jobStartTime": job.started, "jobEndTime": job.ended}
            known = {"jobState": job.shown or _PAST[job.phase], "jobExitStatus": code, "workdir": self.home}
            return {"jobId": job.id, "jobName": job.name, **known, **{name: _stamp(at) for name, at in times.items()}}

        ended = [job for job in self.newest_first() if self.accounting and not job.live]
        rows = [row(job) for job in ended if request.param("jobId") in (None, job.id)]
        span = request.param("startTime"), request.param("endTime")
        return self._listed(request, [row for row in rows if span[0] <= row["jobEndTime"] <= span[1]])

    def stop(self, request):
        form = _form(request)
        jobs = [self.jobs.get(job_id) for job_id in re.findall(r"1638523853,acme:([^:]+):", form["strJobInfoMap"])]
        if form["jobMethod"] != "5" or not all(job and job.live for job in jobs):
            return failure("10004", "illegal parameter")
        for job in jobs:
            job.stop()
        return success({"1638523853": "done"})

    def content(self, request):
        form = _form(request)
        path = Path(form["dirPath"])
        if job := self.jobs.get(form["dirPath"].removeprefix(f"{self.home}/std.out.")):
            data = self.log_of(job) or (b"" if job.started and not self.log_lag else None)
        else:
            data = path.read_bytes() if path.is_relative_to(self.home) and path.is_file() else None
        if data is None or form["rollDirection"] != "DOWN":
            return success({"success": "false", "errmsg": "no such file", "data": None})
        lines = data.decode(errors="replace").splitlines()
        page = lines[(int(form["triggerNum"]) - 1) * 1000 :][:1000]
        sizes = {"allLineTotal": len(lines), "totalTriggerTimes": -(-len(lines) // 1000)}
        return success({"success": "true", "data": "\n".join(page), **sizes})
