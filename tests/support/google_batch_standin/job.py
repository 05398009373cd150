"""One job of the stand-in: its tasks, their runnables and their events."""

import contextlib
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from google.cloud import batch_v1

from tests.support.mounts import relocate
from tests.support.standin import JobProcess

JOB, TASK = batch_v1.JobStatus.State, batch_v1.TaskStatus.State
ENDED = (JOB.SUCCEEDED, JOB.FAILED, JOB.CANCELLED)


class Job:
    """`message` is the raw `Job`, and `tasks` the raw `Task`s."""

    def __init__(self, server, name, message):
        self._server, self.message = server, message
        self.id = name.rpartition("/")[2]
        message.name, message.uid = name, f"{self.id[:17]}-{uuid.uuid4()}"[:46]
        message.create_time.GetCurrentTime()
        message.status.state = JOB.QUEUED
        self.group = group = message.task_groups[0]
        group.name = f"{name}/taskGroups/group0"
        group.task_count = len(group.task_environments) or group.task_count or 1
        group.parallelism = group.parallelism or min(group.task_count, 5_000)
        resource = group.task_spec.compute_resource
        resource.cpu_milli, resource.memory_mib = resource.cpu_milli or 2000, resource.memory_mib or 2000
        self.tasks = [batch_v1.Task.pb()(name=f"{group.name}/tasks/{n}") for n in range(group.task_count)]
        for task in self.tasks:
            task.status.state = TASK.PENDING
        self._barrier = threading.Barrier(group.task_count)
        self._processes = {}
        self._interrupts = {}
        self._stopped = False

    @property
    def state(self):
        return self.message.status.state

    def event(self, description):
        self.message.status.status_events.add(description=description).event_time.GetCurrentTime()
        self.message.update_time.GetCurrentTime()

    def move(self, state, more=""):
        with self._server.lock:
            names = [JOB(value).name if value in list(JOB) else value for value in (self.state, state)]
            self.event(f"Job state is set from {names[0]} to {names[1]} for job {self.message.name}.{more}")
            self.message.status.state = state

    def move_task(self, index, state, code=None):
        with self._server.lock:
            status = self.tasks[index].status
            words = f"Task state is updated from {TASK(status.state).name} to {state.name}"
            words += f" on zones/us-central1-a/instances/{1000 + index}" + (f" with exit code {code}." if code else "")
            event = status.status_events.add(description=words, task_state=state)
            event.event_time.GetCurrentTime()
            if code:
                event.task_execution.exit_code = code
            counts = self.message.status.task_groups["group0"].counts
            counts[TASK(status.state).name] = max(counts[TASK(status.state).name] - 1, 0)
            counts[state.name] += 1
            status.state = state

    def end_task(self, index, code, element=None):
        """End an array's task as its script would, for a test that moves the job itself."""
        mark = f"{self.message.labels['gridjobs-key']}.{index if element is None else element}.0"
        self.print([f"[gridjobs result 2 {mark} end] code={code} ."], index)
        self.move_task(index, TASK.FAILED if code else TASK.SUCCEEDED, code)

    def conclude(self):
        """End the job as its tasks have."""
        failed = [(n, task) for n, task in enumerate(self.tasks) if task.status.state == TASK.FAILED]
        if not failed:
            return self.move(JOB.SUCCEEDED)
        index, task = failed[0]
        why = f'task with index {index} failed due to the following task event: "{task.status.status_events[-1].description}"'  # noqa: E501
        return self.move(JOB.FAILED, f"Job failed due to task failure. Specifically, {why}")

    def start(self):
        self.move(JOB.SCHEDULED)
        self.move(JOB.RUNNING)
        threading.Thread(target=self._run, daemon=True).start()

    def interrupt(self, code, index=0):
        """End a task's current try with one of the reserved codes."""
        self._interrupts[index] = code

    def stop(self):
        with self._server.lock:
            self._stopped = True
            self._barrier.abort()
            for process in self._processes.values():
                process.kill()

    def _run(self):
        with ThreadPoolExecutor(self.group.parallelism) as pool:
            list(pool.map(self._task, range(len(self.tasks))))
        with self._server.lock:
            if not self._stopped:
                self.conclude()

    def _task(self, index):
        spec = self.group.task_spec
        for attempt in range(spec.max_retry_count + 1):
            if self._stopped:
                return self.move_task(index, TASK.UNEXECUTED)
            self.move_task(index, TASK.RUNNING)
            code = self._try(index, attempt)
            if self._stopped or not code:
                return self.move_task(index, TASK.FAILED if self._stopped else TASK.SUCCEEDED)
            retry = attempt < spec.max_retry_count
            for policy in spec.lifecycle_policies:
                retry &= (code in policy.action_condition.exit_codes) == (policy.action == policy.RETRY_TASK)
            self.move_task(index, TASK.PENDING if retry else TASK.FAILED, code)
            if not retry:
                break
        return self._barrier.abort() if self._server.quirks.barriers_break else None

    def _try(self, index, attempt):
        spec, code = self.group.task_spec, 0
        deadline = time.monotonic() + (spec.max_run_duration.seconds or 10**6)
        with contextlib.ExitStack() as background:
            for runnable in spec.runnables:
                if self._stopped or code >= 50000 or (code and not runnable.always_run):
                    continue
                if runnable.HasField("barrier"):
                    try:
                        self._barrier.wait()
                    except threading.BrokenBarrierError:
                        code = 50000
                    continue
                try:
                    process = self._spawn(runnable, index, attempt)
                except (OSError, KeyError):
                    code = code or 127
                    continue
                background.callback(process.close)
                if not runnable.background:
                    limit = min(deadline, time.monotonic() + (runnable.timeout.seconds or 10**6))
                    own = self._watch(process, index, attempt, limit)
                    code = code or (0 if runnable.ignore_exit_status and own < 50000 else own)
        return code

    def _spawn(self, runnable, index, attempt):
        group, server = self.group, self._server
        env = {"BATCH_TASK_INDEX": index, "BATCH_TASK_COUNT": group.task_count, "BATCH_TASK_RETRY_ATTEMPT": attempt}
        env["TMPDIR"] = server.root / "tmp"
        if group.require_hosts_file:
            env["BATCH_HOSTS_FILE"] = server.root / "tmp" / f"hosts-{self.message.uid}"
            machines = group.task_count // (group.task_count_per_node or 1)
            with server.lock:
                if not env["BATCH_HOSTS_FILE"].exists():
                    env["BATCH_HOSTS_FILE"].write_text("localhost\n" * machines)
        for layer in (group.task_spec.environment, *group.task_environments[index : index + 1], runnable.environment):
            env |= {**layer.variables, **{name: server.secrets[v] for name, v in layer.secret_variables.items()}}
        mounts = {volume.mount_path: server.folder_of(volume) for volume in group.task_spec.volumes}
        if runnable.HasField("container"):
            container = runnable.container
            bound = [bind.split(":")[0] for bind in container.volumes] or list(mounts)
            mounts = {path: folder for path, folder in mounts.items() if path in bound}
            argv = [*filter(None, [container.entrypoint]), *container.commands]
        else:
            text, path = runnable.script.text, runnable.script.path
            if text:
                path = server.root / "tmp" / uuid.uuid4().hex
                path.write_text(relocate(self._own_tmp(text), mounts))
            argv = [*(text.split("\n")[0][2:].split() if text.startswith("#!") else ["/bin/sh"]), str(path)]
        argv = [relocate(self._own_tmp(word), mounts) for word in argv]
        with server.lock:
            if self._stopped:
                raise OSError("the job has been stopped")
            process = self._processes[index] = JobProcess(argv, {name: str(value) for name, value in env.items()})
        return process

    def _own_tmp(self, text):
        """A machine's /tmp goes with the machine."""
        return text.replace("/tmp/gridjobs-g1", f"{self._server.root}/tmp/gridjobs-g1")

    def _watch(self, process, index, attempt, deadline):
        logged = 0
        while True:
            reserved = self._interrupts.pop(index, None) or (50005 if time.monotonic() > deadline else None)
            if reserved:
                process.kill()
            code, new = process.exit_code, process.output[logged:]
            new = new if code is not None else new[: new.rfind(b"\n") + 1]
            logged += len(new)
            self.print(new.decode(errors="replace").removesuffix("\n").split("\n") if new else [], index, attempt)
            if code is not None:
                return reserved or code
            time.sleep(0.01)

    def print(self, lines, index=0, attempt=0):
        if self.message.logs_policy.destination == batch_v1.LogsPolicy.Destination.CLOUD_LOGGING:
            task_id = f"task/{self.message.uid}-group0-{index}/{attempt}/0"
            self._server.log(lines, {**self.message.labels, "job_uid": self.message.uid, "task_id": task_id})
