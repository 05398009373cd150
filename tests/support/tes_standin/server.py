"""The stand-in's API, and a first-fit scheduler like Funnel's."""

import base64
import json
import re
import threading
import time
from urllib.parse import unquote

from tests.support.standin import LoopbackServer, Reply
from tests.support.tes_standin.quirks import FUNNEL
from tests.support.tes_standin.task import ENDED, Task, checked

_RESOURCES = {"cpu_cores": "cpus", "ram_gb": "ram_gb", "disk_gb": "disk_gb"}
_PAGE = Reply("<html>dashboard</html>", headers={"Content-Type": "text/html"})


def _error(status, message):
    return Reply({"error": message}, status)


class TesStandIn(LoopbackServer):
    """`url` and `settings` are for `gridjobs.connect`, and `http_url` for other clients.

    `users` maps names to passwords. While `paused`, no task starts.
    """

    def __init__(self, quirks=FUNNEL, token=None, users=None):
        super().__init__()
        self.quirks, self.token, self.users = quirks, token, users or {}
        self.http_url, self.url = self.url, f"tes+{self.url}"
        self.settings = {"poll_interval": 0.05, "defaults": {"image": "debian:12"}}
        self.settings |= {"token": token} if token else {}
        self.tasks = {}
        self.nodes = {}
        self.paused = False
        self._closed = threading.Event()
        self.add_node("node-1", cpus=64, ram_gb=256)

    def __enter__(self):
        threading.Thread(target=self._schedule, daemon=True).start()
        return super().__enter__()

    def __exit__(self, *_):
        self._closed.set()
        super().__exit__()
        for task in list(self.tasks.values()):
            task.close()

    def add_node(self, name, cpus, ram_gb, disk_gb=100.0, **fields):
        resources = {"cpus": cpus, "ram_gb": ram_gb, "disk_gb": disk_gb}
        node = {"id": name, "hostname": f"{name}.example.org", "state": "ALIVE", "zone": "", "preemptible": False}
        self.nodes[name] = {**node, "resources": resources, **fields}

    def lose_node(self, name):
        with self.lock:
            for task in self._placed(self.nodes.pop(name)):
                task.end("SYSTEM_ERROR", "info", "Cleaning up Task assigned to dead/gone node", nodeID=name)

    def add(self, document, user=None):
        with self.lock:
            task = Task(checked(document, self.quirks), user, self)
            self.tasks[task.id] = task
        return task

    def _placed(self, node):
        return [task for task in self.tasks.values() if task.node is node and task.state not in ENDED]

    def _available(self, node):
        asked = [task.document.get("resources", {}) for task in self._placed(node)]
        return {n: node["resources"][n] - sum(a.get(field, 0) for a in asked) for field, n in _RESOURCES.items()}

    def _fits(self, task, node):
        wanted, free = task.document.get("resources", {}), self._available(node)
        return (
            node["state"] == "ALIVE"
            and all(free[name] > 0 and free[name] >= wanted.get(field, 0) for field, name in _RESOURCES.items())
            and (wanted.get("preemptible") or not node["preemptible"])
            and (not node["zone"] or node["zone"] in (wanted.get("zones") or [node["zone"]]))
        )

    def _schedule(self):
        while not self._closed.wait(0.02):
            with self.lock:
                queued = [] if self.paused else [task for task in self.tasks.values() if task.state == "QUEUED"]
                for task in queued[: self.quirks.schedule_chunk]:
                    if node := next((node for node in self.nodes.values() if self._fits(task, node)), None):
                        task.start(node)

    def _user(self, request):
        """Return who is asking, or None if the sign-in is refused."""
        header = request.headers.get("authorization")
        for user, password in self.users.items():
            if header == "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode():
                return user
        return "" if header == f"Bearer {self.token}" or not (self.token or self.users) else None

    def handle(self, request):
        if (user := self._user(request)) is None:
            return _error(401, "invalid credentials")
        if self.quirks.dashboard and request.headers.get("accept", "").startswith("text/html"):
            return _PAGE
        match = re.fullmatch(r"(.*?)/(service-info|nodes|tasks)(?:/([^/:]+)(:cancel)?)?", request.path)
        if not match or match[1] not in self.quirks.prefixes or (match[2] == "nodes" and not self.quirks.has_nodes):
            return _PAGE if self.quirks.dashboard else _error(404, "no such route")
        with self.lock:
            if match[2] == "service-info":
                kind = {"group": "org.ga4gh", "artifact": "tes", "version": "1.1.0"}
                who = {"name": "Example", "url": "https://example.org"}
                return Reply({"id": "stand-in", "name": "TES", "type": kind, "organization": who, "version": "1"})
            if match[2] == "nodes":
                return Reply({"nodes": [{**node, "available": self._available(node)} for node in self.nodes.values()]})
            if match[3]:
                return self._one(request, user, unquote(match[3]), cancel=bool(match[4]))
            if request.method == "GET":
                return self._list(request, user)
            try:
                return Reply({"id": self.add(request.json(), user).id})
            except ValueError as error:
                return _error(400, str(error))

    def _one(self, request, user, task_id, cancel):
        if (task := self.tasks.get(task_id)) is None:
            return _error(404, "task not found")
        view = request.param("view", "MINIMAL")
        if (self.quirks.own_tasks_only and task.user != user) or view not in ("MINIMAL", "BASIC", "FULL"):
            return _error(500, "permission denied, or no such view")
        if not cancel:
            return Reply(task.view(view))
        if task.state in ENDED:
            return _error(400, "the task has ended") if self.quirks.cancel_ended_errs else Reply({})
        if self.quirks.cancel_at_once:
            task.end("CANCELED")
        else:
            task.state = "CANCELING"
            threading.Timer(0.1, task.end, ["CANCELED"]).start()
        return _error(500, "the compute backend could not cancel") if self.quirks.cancel_errs else Reply({})

    def _list(self, request, user):
        quirks, view = self.quirks, request.param("view", "MINIMAL")
        size = int(request.param("page_size", 256))
        if size >= 2048 and not quirks.token_on_full_page:
            return _error(400, "page_size must be under 2048")
        if view == "MINIMAL" and quirks.minimal_lists_fail and self.tasks:
            return _error(500, "index out of range")
        query = {name: values for name, values in request.query.items() if name not in quirks.ignored_filters}
        values = [*query.get("tag_value", ()), *[""] * len(query.get("tag_key", ()))]
        tags = dict(zip(query.get("tag_key", ()), values, strict=False))

        def wanted(task):
            own = task.document.get("tags", {})
            return (
                all(key in own and value in ("", own[key]) for key, value in tags.items())
                and task.state in query.get("state", [task.state])
                and task.document.get("name", "").startswith(query.get("name_prefix", [""])[0])
                and time.time() - task.created >= quirks.list_delay
                and (task.user == user or not quirks.own_tasks_only)
            )

        ids = list(self.tasks)[:: -1 if quirks.newest_first else 1]
        after = ids.index(token) + 1 if (token := request.param("page_token")) else 0
        tasks, size = [self.tasks[i] for i in ids[after:] if wanted(self.tasks[i])], min(size, quirks.page_cap)
        view = "MINIMAL" if quirks.bare_lists else "BASIC" if tags and quirks.guess_view and view == "MINIMAL" else view
        reply = {"tasks": [task.view(view) for task in tasks[:size]]}
        if quirks.reply_bytes and (length := len(json.dumps(reply))) > quirks.reply_bytes:
            return _error(500, f"grpc: received message larger than max ({length} vs. {quirks.reply_bytes})")
        if len(tasks) > size or (len(tasks) == size and quirks.token_on_full_page):
            reply["next_page_token"] = tasks[size - 1].id
        return Reply({"next_page_token": "", **reply} if quirks.print_unset else reply)
