"""The stand-in's services."""

import contextlib
import email
import itertools
import json
import random
import re
import socket
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import grpc
from google.cloud import batch_v1
from google.cloud.logging_v2 import types as logging_types
from google.longrunning.operations_pb2 import Operation
from grpc import StatusCode as Code

from tests.support.google_batch_standin.filters import compile_filter
from tests.support.google_batch_standin.job import ENDED, JOB, Job
from tests.support.google_batch_standin.rules import broken_rule
from tests.support.standin import LoopbackServer, Reply, once_free

PROJECT, PROJECT_NUMBER, REGION = "test-project", "123456789", "us-central1"
_FAULTS = [(code, False) for code in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED, Code.INTERNAL)]
_FAULTS += [(code, True) for code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)]
_JOB_FIELDS = {
    "labels.": lambda job: job.labels,
    "status.state": lambda job: {state.value: state.name for state in JOB}.get(job.status.state),
    "createTime": lambda job: job.create_time.ToNanoseconds(),
}
_LOG_FIELDS = {
    "labels.": lambda entry: entry.labels,
    "logName": lambda entry: entry.log_name,
    "textPayload": lambda entry: entry.text_payload,
    "timestamp": lambda entry: entry.timestamp.ToNanoseconds(),
}


@dataclass
class Quirks:
    """What Google's pages or public reports say can happen, and what nobody has confirmed either way."""

    project_number: bool = True  # in the names of replies
    page_cap: int = 500
    max_filter: int = 2000
    no_time_filter: bool = False
    list_delay: float = 0
    unreachable: bool = False
    replay: str = "original"  # the answer to a request id that was seen before: "original" or "exists"
    cancel_twice_errs: bool = True  # CancelJob on a job that has ended or is being cancelled
    stop_delay: float = 0.05  # for which a job is being cancelled or deleted
    id_rest: float = 0  # for which a deleted job's id stays taken
    tasks_unknown: bool = False
    barriers_break: bool = True  # a task that has failed frees those that wait for it
    reads_per_minute: int = 15_000
    quota_counts_jobs: bool = False
    log_calls_per_minute: int | None = None
    log_delay: float = 0
    withheld_lines: str = ""  # those that hold this text do not show yet
    log_page_cap: int = 1000
    empty_log_pages: bool = False  # every other page is empty, and has a token
    log_severity: str = "INFO"
    same_log_time: bool = False  # lines that were printed together share a timestamp


class Refusal(Exception):
    """Its arguments are a status code and a message."""


class _Storage(LoopbackServer):
    def __init__(self, root):
        super().__init__()
        self._root = root

    def _object(self, request, bucket):
        """A look at an object, or an upload of the multipart kind."""
        if request.method == "POST":
            head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
            about, content = (
                part.get_payload(decode=True) for part in email.message_from_bytes(head + request.body).get_payload()
            )
            name = json.loads(about)["name"]
            if (self._root / bucket).exists():
                (self._root / bucket / name).parent.mkdir(parents=True, exist_ok=True)
                (self._root / bucket / name).write_bytes(content)
        else:
            name = unquote(request.path.rpartition("/")[2])
        return (
            Reply({"name": name})
            if (self._root / bucket / name).exists()
            else Reply({"error": {"message": "none"}}, 404)
        )

    def handle(self, request):
        if bucket := re.search(r"/b/([^/]+)/o\b", request.path):
            return self._object(request, bucket[1])
        name = request.json()["name"] if request.method == "POST" else request.path.rpartition("/")[2]
        if request.method == "POST":
            if (self._root / name).exists():
                return Reply({"error": {"message": "the bucket exists"}}, 409)
            (self._root / name).mkdir(parents=True)
        return Reply({"name": name}) if (self._root / name).exists() else Reply({"error": {"message": "none"}}, 404)


class BatchStandIn:
    """`url` and `settings` are for `gridjobs.connect`. While `paused`, jobs stay queued until a test moves them.

    `calls` holds each call's method and time. Faults are planned with `fail`, or drawn at `fault_rate`;
    `made` holds their codes.
    """

    def __init__(self, tls=None, seed=0, **quirks):
        self._tls, self.authorizations = tls, set()
        self.quirks = Quirks(**quirks)
        self.lock = threading.RLock()
        self.jobs, self.created, self.secrets, self.calls = {}, [], {}, []
        self.fault_words = "the stand-in was told to fail"
        self.paused, self.fault_rate, self.made = False, 0, []
        self.reads_with_lines_withheld = 0
        self._entries, self._planned, self._requests, self._freed, self._reads = [], [], {}, {}, []
        self._random, self._serial = random.Random(seed), itertools.count()
        self._folder = tempfile.TemporaryDirectory(prefix="batch-", ignore_cleanup_errors=True)
        self.root = Path(self._folder.name)
        (self.root / "tmp").mkdir()
        self.storage = _Storage(self.root / "gs")
        self.endpoint = f"127.0.0.1:{self._bind('127.0.0.1:0')}"
        self.url = f"gcpbatch://{PROJECT}/{REGION}"
        self.settings = {
            "endpoint": self.endpoint,
            "storage_endpoint": f"127.0.0.1:{self.storage.port}",
            "insecure": True,
            "poll_interval": 0.05,
            "log_delay": 0,
            "log_calls_per_minute": 6000,
        }

    def _bind(self, address):
        self._server = grpc.server(ThreadPoolExecutor(8), self._handlers(), options=[("grpc.so_reuseport", 0)])
        return (
            self._server.add_secure_port(address, self._tls) if self._tls else self._server.add_insecure_port(address)
        )

    @contextlib.contextmanager
    def down(self):
        """Take no connections for a while. Jobs run on."""
        self._server.stop(0).wait()
        # Bound and not listening, so that nobody else is given the port meanwhile.
        with socket.socket() as holder:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            once_free(lambda: holder.bind(("127.0.0.1", int(self.endpoint.rpartition(":")[2]))))
            yield
        self._bind(self.endpoint)
        self._server.start()

    def __enter__(self):
        self._server.start()
        self.storage.__enter__()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()
        self.storage.__exit__()
        for job in self.created:
            job.stop()
        self._folder.cleanup()

    def fail(self, method, code, times=1, after=False):
        """Answer a method with an error, `after` it has taken effect or instead."""
        self._planned += [(method, code, after)] * times

    @property
    def faults_made(self):
        return len(self.made)

    def count(self):
        return Counter(method for method, _ in self.calls)

    def bucket(self, name):
        (self.root / "gs" / name).mkdir(parents=True, exist_ok=True)
        return self.root / "gs" / name

    def folder_of(self, volume):
        if volume.HasField("nfs"):
            return self.root / "nfs" / volume.nfs.server / volume.nfs.remote_path.strip("/")
        return self.root / "gs" / volume.gcs.remote_path

    def log(self, lines, labels):
        with self.lock:
            now = time.time_ns()
            for line in lines:
                entry = logging_types.LogEntry.pb()(
                    log_name=f"projects/{PROJECT}/logs/batch_task_logs",
                    insert_id=f"{next(self._serial):012d}",
                    labels=labels,
                    text_payload=line,
                    severity=self.quirks.log_severity,
                )
                entry.timestamp.FromNanoseconds(now if self.quirks.same_log_time else time.time_ns())
                # Delays differ, so that entries become visible out of order.
                self._entries.append((now / 1e9 + self.quirks.log_delay * self._random.random(), entry))

    def _handlers(self):
        def handlers(types, **methods):
            return {
                name: grpc.unary_unary_rpc_method_handler(
                    lambda request, context, name=name, method=method: self._serve(name, method, request, context),
                    getattr(types, f"{name}Request").pb().FromString,
                )
                for name, method in methods.items()
            }

        batch = handlers(
            batch_v1,
            CreateJob=self._create,
            GetJob=lambda request: self._job(request.name).message,
            ListJobs=self._list,
            ListTasks=self._tasks,
            CancelJob=self._cancel,
            DeleteJob=self._delete,
        )
        logs = handlers(logging_types, ListLogEntries=self._log_entries)
        return [
            grpc.method_handlers_generic_handler("google.cloud.batch.v1.BatchService", batch),
            grpc.method_handlers_generic_handler("google.logging.v2.LoggingServiceV2", logs),
        ]

    def _fault(self, name):
        if plan := next((plan for plan in self._planned if plan[0] == name), None):
            self._planned.remove(plan)
            return plan[1:]
        return self._random.choice(_FAULTS) if self._random.random() < self.fault_rate else (None, False)

    def _serve(self, name, method, request, context):
        try:
            with self.lock:
                self.calls.append((name, time.monotonic()))
                self.authorizations.add(dict(context.invocation_metadata()).get("authorization"))
                code, after = self._fault(name)
                self.made += [code.name] if code else []
                reply = method(request).SerializeToString() if code is None or after else None
            if code is not None:
                raise Refusal(code, self.fault_words)
        except Refusal as refusal:
            context.abort(*refusal.args)
        return reply

    def _check_parent(self, name):
        if not name.startswith(tuple(f"projects/{p}/locations/{REGION}" for p in (PROJECT, PROJECT_NUMBER))):
            raise Refusal(Code.PERMISSION_DENIED, f"Permission denied on {name}")

    def _read(self, count=1):
        now = time.monotonic()
        self._reads = [read for read in self._reads if read[0] > now - 60] + [(now, count)]
        if sum(count for _, count in self._reads) > self.quirks.reads_per_minute:
            raise Refusal(Code.RESOURCE_EXHAUSTED, "Quota exceeded for read requests per minute")

    def _job(self, name):
        self._check_parent(name)
        self._read()
        if (job := self.jobs.get(name.split("/")[5])) is None:
            raise Refusal(Code.NOT_FOUND, f"Resource '{name}' was not found")
        return job

    def add(self, job_id, message):
        """Create a job from a raw `Job`, as a client would."""
        if rule := broken_rule(job_id, message, REGION):
            raise Refusal(Code.INVALID_ARGUMENT, rule)
        project = PROJECT_NUMBER if self.quirks.project_number else PROJECT
        with self.lock:
            job = self.jobs[job_id] = Job(self, f"projects/{project}/locations/{REGION}/jobs/{job_id}", message)
            self.created.append(job)
            buckets = [v.gcs.remote_path.split("/")[0] for v in job.group.task_spec.volumes if v.HasField("gcs")]
            if missing := [name for name in buckets if not (self.root / "gs" / name).exists()]:
                job.move(JOB.FAILED, f" Job failed due to: the bucket {missing[0]} does not exist")
            elif not self.paused:
                job.start()
        return job

    def _create(self, request):
        self._check_parent(request.parent)
        if request.request_id and not uuid.UUID(request.request_id).int:
            raise Refusal(Code.INVALID_ARGUMENT, "request_id must not be zero")
        if request.request_id in self._requests and self.quirks.replay == "original":
            return self._requests[request.request_id].message
        taken = request.job_id in self.jobs or time.time() < self._freed.get(request.job_id, 0)
        if taken or request.request_id in self._requests:
            raise Refusal(Code.ALREADY_EXISTS, f"Resource '{request.parent}/jobs/{request.job_id}' already exists")
        job = self._requests[request.request_id or object()] = self.add(request.job_id, request.job)
        return job.message

    @staticmethod
    def _filter(text, fields, limit):
        try:
            if len(text) > limit:
                raise ValueError("the filter is too long")
            return compile_filter(text, fields)
        except ValueError as error:
            raise Refusal(Code.INVALID_ARGUMENT, str(error)) from None

    @staticmethod
    def _page(items, key, request, size, descending=False):
        """A token is the last key, so that new items do not shift the pages."""
        items = sorted(items, key=key, reverse=descending)
        if after := request.page_token.rstrip("+"):
            items = [item for item in items if (key(item) < after if descending else key(item) > after)]
        return items[:size], key(items[size - 1]) if len(items) > size else ""

    def _list(self, request):
        self._check_parent(request.parent)
        quirks = self.quirks
        if request.order_by not in ("", "name", "name desc", "create_time", "create_time desc"):
            raise Refusal(Code.INVALID_ARGUMENT, "order_by is name or create_time")
        fields = {name: get for name, get in _JOB_FIELDS.items() if name != "createTime" or not quirks.no_time_filter}
        wanted, newest = self._filter(request.filter, fields, quirks.max_filter), time.time() - quirks.list_delay
        jobs = [job.message for job in self.jobs.values() if job.message.create_time.ToNanoseconds() <= newest * 1e9]

        def key(job):
            return job.name if request.order_by.startswith("name") else f"{job.create_time.ToNanoseconds()}{job.name}"

        size = min(request.page_size or 100, quirks.page_cap)
        page, token = self._page(filter(wanted, jobs), key, request, size, request.order_by.endswith("desc"))
        self._read(max(len(page), 1) if quirks.quota_counts_jobs else 1)
        if quirks.unreachable:
            return batch_v1.ListJobsResponse.pb()(unreachable=[REGION])
        return batch_v1.ListJobsResponse.pb()(jobs=page, next_page_token=token)

    def _tasks(self, request):
        job = self._job(request.parent)
        if self.quirks.tasks_unknown or not request.parent.endswith("/taskGroups/group0"):
            raise Refusal(Code.NOT_FOUND, "the task group was not found")
        # A token holds the size that was used, which is at most 500, and goes with no other.
        used, (before, _, request.page_token) = min(request.page_size or 500, 500), request.page_token.partition(" ")
        if before and int(before) != (request.page_size or 500):
            raise Refusal(Code.INVALID_ARGUMENT, "pagesize field is invalid. mismatching token page size error")
        page, token = self._page(job.tasks, lambda task: task.name, request, min(used, self.quirks.page_cap))
        return batch_v1.ListTasksResponse.pb()(tasks=page, next_page_token=token and f"{used} {token}")

    def _wind_down(self, job, state, then):
        job.move(state)
        job.stop()
        timer = threading.Timer(self.quirks.stop_delay, then)
        timer.daemon = True
        timer.start()

    def cancel(self, job):
        self._wind_down(job, JOB.CANCELLATION_IN_PROGRESS, lambda: job.move(JOB.CANCELLED))

    def _cancel(self, request):
        job = self._job(request.name)
        if job.state not in (*ENDED, JOB.CANCELLATION_IN_PROGRESS, JOB.DELETION_IN_PROGRESS):
            self.cancel(job)
        elif self.quirks.cancel_twice_errs:
            raise Refusal(Code.FAILED_PRECONDITION, "the job cannot be cancelled in its state")
        return Operation(name=f"operations/{uuid.uuid4()}")

    def _delete(self, request):
        job = self._job(request.name)

        def erase():
            with self.lock:
                self.jobs.pop(job.id, None)
                self._freed[job.id] = time.time() + self.quirks.id_rest

        self._wind_down(job, JOB.DELETION_IN_PROGRESS, erase)
        return Operation(name=f"operations/{uuid.uuid4()}")

    def _log_entries(self, request):
        quirks, reply = self.quirks, logging_types.ListLogEntriesResponse.pb()
        recent = sum(name == "ListLogEntries" and at > time.monotonic() - 60 for name, at in self.calls)
        if quirks.log_calls_per_minute and recent > quirks.log_calls_per_minute:
            raise Refusal(Code.RESOURCE_EXHAUSTED, "Quota exceeded for read requests per minute")
        projects = [[f"projects/{name}"] for name in (PROJECT, PROJECT_NUMBER)]
        if list(request.resource_names) not in projects or request.page_size > 1000:
            raise Refusal(Code.INVALID_ARGUMENT, "name the project, and at most 1000 entries")
        wanted, now = self._filter(request.filter, _LOG_FIELDS, 20_000), time.time()
        if quirks.empty_log_pages and not request.page_token.endswith("+"):
            return reply(next_page_token=f"{request.page_token}+")
        found = [entry for visible, entry in self._entries if visible <= now and wanted(entry)]
        shown = [
            entry for entry in found if not quirks.withheld_lines or quirks.withheld_lines not in entry.text_payload
        ]
        self.reads_with_lines_withheld += len(shown) < len(found)
        page, token = self._page(
            shown,
            lambda entry: f"{entry.timestamp.ToNanoseconds()}{entry.insert_id}",
            request,
            min(request.page_size or 50, quirks.log_page_cap),
            request.order_by == "timestamp desc",
        )
        return reply(entries=page, next_page_token=token)
