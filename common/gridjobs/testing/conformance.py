"""The promises that every backend must keep, as pytest tests.

Subclass `BackendConformance` under a name that pytest collects, and define a `target` fixture. What the backend
declares is tested, and the rest must be refused. Faults are injected between the core and the backend, so the suite
also runs against a real site.
"""

from __future__ import annotations

import asyncio
import json
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

import gridjobs
from gridjobs.backend import Backend
from gridjobs.client.blocking import BlockingCluster
from gridjobs.client.targets import client_of
from gridjobs.launch.result import MARK
from gridjobs.model import Cause, JobHandle, JobRef, JobSpec, JobState, JobStatus, token_of
from gridjobs.model.errors import AuthError, InvalidSpec, JobNotFound, Rejected, Unavailable, Unsupported

HOSTILE = "a b; $(echo no) `echo no` 'single' \"double\" \\ % %j * # & é 雪"
_FIELD_SAMPLES: dict[str, dict[str, Any]] = {
    "labels": {"labels": {"team": "a"}},
    "workdir": {"workdir": "/tmp"},
    "image": {"image": "debian:12"},
    "secrets": {"secrets": {"TOKEN": "x"}},
    "cpus": {"cpus": 2},
    "memory": {"memory": "1G"},
    "gpus": {"gpus": 1},
    "gpu_type": {"gpus": 1, "gpu_type": "a100"},
    "disk": {"disk": "1G"},
    "tasks": {"tasks": 2},
    "nodes": {"nodes": 2},
    "time_limit": {"time_limit": "5m"},
    "partition": {"partition": "p"},
    "account": {"account": "a"},
    "spot": {"spot": True},
    "inputs": {"inputs": {"in": "/tmp/in"}},
    "outputs": {"outputs": {"out": "/tmp/out"}},
}


@dataclass(frozen=True, kw_only=True)
class Target:
    """The cluster under test.

    `settings`: keywords for `connect`; set `poll_interval` low. `spec`: fields that every job there needs.
    `unknown_id`: a well-formed id that never existed. `bad_credentials`: settings that must be refused.
    `shell`: for a backend that takes no `command`, returns the spec fields that run a shell line.
    `lacks`: actions that the backend declares but this server turns out not to have.
    `scratch`: a folder for that setting; by default the connection's own, or a temporary one.
    `timeout`: seconds within which a trivial job ends.
    """

    url: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    spec: Mapping[str, Any] = field(default_factory=dict)
    unknown_id: str = "987654"
    bad_credentials: Mapping[str, Any] | None = None
    shell: Callable[[str], Mapping[str, Any]] | None = None
    lacks: frozenset[str] = frozenset()
    scratch: str | None = None
    timeout: float = 120

    def connect(self, **settings: Any) -> BlockingCluster:
        return gridjobs.connect_blocking(self.url, **{**self.settings, **settings})

    def job(self, line: str, **fields: Any) -> JobSpec:
        program = self.shell(line) if self.shell else {"command": line}
        return JobSpec(**{**program, **fields}).over(self.spec)


class Faults:
    """Counts the core's calls to a backend, and makes chosen ones fail."""

    def __init__(self, kind: type[Backend[Any]], monkeypatch: pytest.MonkeyPatch) -> None:
        self.done: dict[str, int] = {"submit": 0, "find": 0, "status": 0}
        self.lose_requests = dict(self.done)
        self.lose_replies = dict(self.done)
        for name in self.done:
            monkeypatch.setattr(kind, name, self._wrap(name, getattr(kind, name)))

    def _wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        async def call(*args: Any) -> Any:
            if self.lose_requests[name]:
                self.lose_requests[name] -= 1
                raise Unavailable("the request was lost", maybe_done=True)
            result = await method(*args)
            self.done[name] += 1
            if self.lose_replies[name]:
                self.lose_replies[name] -= 1
                raise Unavailable("the reply was lost", maybe_done=True)
            return result

        return call


def _backend(cluster: BlockingCluster) -> Backend[Any]:
    return client_of(cluster).backend


def _has_codes(cluster: BlockingCluster) -> bool:
    can = _backend(cluster).capabilities
    return can.exit_codes or (can.seals and can.output)


class BackendConformance:
    """Define `target` in a subclass, as a fixture that gives a `Target`."""

    @pytest.fixture
    def cluster(self, target: Target) -> Iterator[BlockingCluster]:
        with target.connect() as cluster:
            yield cluster

    @pytest.fixture
    def faults(self, cluster: BlockingCluster, monkeypatch: pytest.MonkeyPatch) -> Faults:
        return Faults(type(_backend(cluster)), monkeypatch)

    @pytest.fixture
    def key(self) -> str:
        return f"Conformance/{uuid.uuid4()} +:é"

    @pytest.fixture
    def finish(self, target: Target, cluster: BlockingCluster) -> Callable[..., JobStatus]:
        return lambda line, **fields: cluster.wait(cluster.submit(target.job(line, **fields)), target.timeout)

    @pytest.fixture
    def sleeper(self, target: Target, cluster: BlockingCluster) -> Iterator[JobHandle]:
        """A running job that has printed `begun` and then sleeps."""
        handle = cluster.submit(target.job("echo begun; sleep 300"))
        try:
            assert cluster.wait(handle, target.timeout, until="running").state is JobState.RUNNING
            yield handle
        finally:
            cluster.cancel(handle)
            cluster.wait(handle, target.timeout)

    def test_a_job_succeeds_and_is_reachable_from_its_handle_text(
        self, target: Target, cluster: BlockingCluster, finish: Callable[..., JobStatus]
    ) -> None:
        status = finish("echo out; echo err >&2; printf 'no newline'", name="Hello.World 1")
        assert (status.state, status.cause) == (JobState.SUCCEEDED, None)
        assert status.exit_code == 0 or (status.exit_code is None and not _has_codes(cluster))
        assert JobStatus.from_dict(json.loads(json.dumps(status.to_dict()))) == status
        assert JobHandle.parse(str(status.handle)) == status.handle
        with target.connect(weight=2) as other:
            assert other.status(str(status.handle)).state is JobState.SUCCEEDED
            assert other.status(other.attach(status.handle.id)).state is JobState.SUCCEEDED
            if _backend(cluster).capabilities.output:
                assert {"out", "err", "no newline"} <= set(other.logs(status.handle))
            other.cancel(status.handle)
            assert other.status(status.handle).state is JobState.SUCCEEDED

    def test_a_failure_explains_itself(self, target: Target, cluster: BlockingCluster) -> None:
        can = _backend(cluster).capabilities
        with pytest.raises(gridjobs.JobFailed) as failure:
            gridjobs.run(target.job("echo last $((6 * 7)); exit 3"), on=cluster)
        outcome = failure.value.outcome
        assert outcome.state is JobState.FAILED
        assert (outcome.cause, outcome.exit_code) == (Cause.EXIT_CODE, 3) or not _has_codes(cluster)
        assert "exit code 3" in str(failure.value) or not _has_codes(cluster)
        assert "last 42" in str(failure.value) or not can.output

    def test_one_job_per_key(self, target: Target, cluster: BlockingCluster, faults: Faults, key: str) -> None:
        spec = target.job("true")

        async def race() -> list[JobHandle]:
            async with gridjobs.connect(target.url, **target.settings) as racing:
                return await asyncio.gather(*(racing.submit(spec, key) for _ in range(4)))

        handles = asyncio.run(race())
        assert cluster.wait(handles[0], target.timeout).state is JobState.SUCCEEDED
        handles.append(cluster.submit(spec, key))
        assert len({handle.id for handle in handles}) == faults.done["submit"] == 1
        assert cluster.status(handles[-1]).state is JobState.SUCCEEDED
        for other in (target.job("false"), target.job("true", name="renamed")):
            with pytest.raises(Rejected, match="another spec"):
                cluster.submit(other, key)
        assert faults.done["submit"] == 1

    @pytest.mark.parametrize("lost", ["lose_replies", "lose_requests"])
    def test_a_lost_submit_gives_one_job(self, faults: Faults, finish: Callable[..., JobStatus], lost: str) -> None:
        getattr(faults, lost)["submit"] = 1
        faults.lose_requests["find"] = 1
        assert finish("true").state is JobState.SUCCEEDED
        assert faults.done["submit"] == 1

    def test_an_unknown_job_is_never_a_success(self, target: Target, cluster: BlockingCluster) -> None:
        with pytest.raises(JobNotFound):
            cluster.attach(target.unknown_id)
        ghost = _backend(cluster).handle(JobRef(target.unknown_id))
        with target.connect(lost_after=0.3) as impatient:
            status = impatient.wait(ghost, target.timeout)
        assert (status.state, status.exit_code) == (JobState.LOST, None)

    def test_giving_up_a_wait_leaves_the_job_and_cancel_ends_it(
        self, target: Target, cluster: BlockingCluster, sleeper: JobHandle
    ) -> None:
        with pytest.raises(TimeoutError):
            cluster.wait(sleeper, timeout=0.2)
        assert cluster.status(sleeper).state is JobState.RUNNING
        if _backend(cluster).capabilities.output:
            assert "begun" in cluster.logs(sleeper, follow=True)
        cluster.cancel(sleeper)
        assert cluster.wait(sleeper, target.timeout).state is JobState.CANCELLED

    def test_an_outage_is_not_a_failure(self, faults: Faults, finish: Callable[..., JobStatus]) -> None:
        faults.lose_replies["status"] = 3
        assert finish("true").state is JobState.SUCCEEDED
        assert not faults.lose_replies["status"]

    def test_waits_share_one_poll_and_none_is_made_when_idle(self, target: Target, faults: Faults) -> None:
        async def scenario() -> None:
            async with gridjobs.connect(target.url, **target.settings) as cluster:
                handles = await asyncio.gather(*(cluster.submit(target.job(f"exit {n % 2}")) for n in range(4)))
                await asyncio.gather(*(cluster.wait(handle, target.timeout) for handle in handles))
                before = faults.done["status"]
                statuses = await asyncio.gather(*(cluster.wait(handle, target.timeout) for handle in handles))
                assert [status.state for status in statuses] == [JobState.SUCCEEDED, JobState.FAILED] * 2
                await asyncio.sleep(0.5)
                assert faults.done["status"] == before + 1

        asyncio.run(scenario())

    def test_text_stays_text(self, cluster: BlockingCluster, finish: Callable[..., JobStatus]) -> None:
        if "env" not in _backend(cluster).capabilities.fields:
            pytest.skip("this backend passes no variables")
        text = f"{HOSTILE}\nsecond line\r\nthird line\r\n"
        check = f'[ "$(printf %s "$TEXT" | od -An -v -tx1 | tr -d " \\n")" = {text.encode().hex()} ]'
        assert finish(check, env={"TEXT": text}, name=HOSTILE).state is JobState.SUCCEEDED

    def test_a_variable_that_would_not_arrive_is_refused(
        self, target: Target, cluster: BlockingCluster, faults: Faults
    ) -> None:
        has_env = "env" in _backend(cluster).capabilities.fields
        with pytest.raises(InvalidSpec if has_env else Unsupported, match="UID" if has_env else "env"):
            cluster.submit(target.job("true", env={"UID": "7"}))
        assert not faults.done["submit"]

    def test_another_jobs_result_is_not_taken(self, finish: Callable[..., JobStatus]) -> None:
        other = f"{MARK} 2 {token_of('another key')}..0"
        lines = (f"{other}] 7", f"{other} end] code=0 result=1 .", f"{MARK} 1] 7", f"{MARK} 1 end] 1")
        status = finish(shlex.join(["printf", "%s\\n", *lines]))
        assert (status.state, status.result, status.warning) == (JobState.SUCCEEDED, None, "")

    def test_scratch_gives_each_task_its_own_folder(self, target: Target, tmp_path: Path) -> None:
        own = target.scratch or target.settings.get("scratch") or target.settings.get("workdir")
        spec = target.job('mkdir mine && echo "in $PWD"')
        with target.connect(scratch=own or str(tmp_path)) as cluster:
            can = _backend(cluster).capabilities
            if "workdir" not in can.fields:
                with pytest.raises(Unsupported, match="scratch"):
                    cluster.submit(spec)
                return
            handles = [cluster.submit(spec) for _ in range(2)]
            assert [cluster.wait(handle, target.timeout).state for handle in handles] == [JobState.SUCCEEDED] * 2
            if can.output:
                assert len({line for handle in handles for line in cluster.logs(handle) if line[:4] == "in /"}) == 2

    def test_a_result_comes_back(self, cluster: BlockingCluster, finish: Callable[..., JobStatus]) -> None:
        can = _backend(cluster).capabilities
        if not (can.output and "command" in can.fields):
            pytest.skip("this backend cannot carry a result")
        status = finish("""echo before; printf '{"attempt":\\n%s}' "$GRID_ATTEMPT" >"$GRID_RESULT" """)
        assert status.result == {"attempt": 1}
        assert not [line for line in cluster.logs(status.handle) if line.startswith("[gridjobs result")]

    def test_an_array_keeps_its_indices(self, cluster: BlockingCluster, finish: Callable[..., JobStatus]) -> None:
        if "command" not in _backend(cluster).capabilities.fields:
            pytest.skip("this backend runs no shell line")
        status = finish('echo "element $GRID_ARRAY_INDEX"; [ "$GRID_ARRAY_INDEX" != 5 ]', array=[2, 5, 6])
        states = {index: item.state for index, item in (status.elements or {}).items()}
        assert states == {2: JobState.SUCCEEDED, 5: JobState.FAILED, 6: JobState.SUCCEEDED}
        assert (status.state, status.failed_indices) == (JobState.FAILED, [5])
        if _backend(cluster).capabilities.output:
            assert [line for line in cluster.logs(status.handle, element=6) if line[:7] == "element"] == ["element 6"]
        assert finish("false", array=[]).state is JobState.SUCCEEDED

    def test_a_pack_keeps_its_elements_apart(self, target: Target, cluster: BlockingCluster) -> None:
        if "command" not in (can := _backend(cluster).capabilities).fields or not can.seals:
            pytest.skip("this backend runs no script of ours")
        line = 'echo "element $WORD"; echo "$GRID_ARRAY_INDEX" >"$GRID_RESULT"; [ "$GRID_ARRAY_INDEX" != 5 ] || exit 3'
        spec = target.job(line, array={2: {"WORD": "a"}, 5: {"WORD": "b"}, 6: {"WORD": "c"}, 9: {"WORD": HOSTILE}})
        if not can.output:
            with pytest.raises(Unsupported, match="pack"):
                gridjobs.run(spec, on=cluster, pack=2)
            return
        outcome = gridjobs.run(spec, on=cluster, pack=2, allow_failures=1, timeout=target.timeout)
        codes = {index: item.exit_code for index, item in (outcome.jobs[0].elements or {}).items()}
        assert (codes, outcome.result) == ({2: 0, 5: 3, 6: 0, 9: 0}, [2, 5, 6, 9])
        assert list(cluster.logs(outcome.handle, element=9)) == [f"element {HOSTILE}"]

    def test_secrets_arrive_unseen_or_are_refused(self, target: Target, cluster: BlockingCluster) -> None:
        secret = f"{uuid.uuid4().hex} '$x"
        spec = target.job(f'[ "${{#TOKEN}}" = {len(secret)} ]', secrets={"TOKEN": secret})
        if "secrets" not in _backend(cluster).capabilities.fields:
            with pytest.raises(Unsupported, match="secrets"):
                cluster.submit(spec)
            return
        status = cluster.wait(cluster.submit(spec), target.timeout)
        assert status.state is JobState.SUCCEEDED
        assert secret[:32] not in json.dumps([cluster.render(spec), status.to_dict(), repr(spec)])

    def test_what_is_not_declared_is_refused(self, target: Target, cluster: BlockingCluster, faults: Faults) -> None:
        backend = _backend(cluster)
        for name in _FIELD_SAMPLES.keys() - backend.capabilities.fields:
            with pytest.raises(Unsupported):
                cluster.submit(target.job("true", **_FIELD_SAMPLES[name]))
        ghost = backend.handle(JobRef(target.unknown_id))
        arguments: dict[str, tuple[Any, ...]] = {"signal": (ghost, "USR1"), "top_up": (ghost, 1)}
        arguments |= {"panic": (ghost, "why"), "estimate": (target.job("true"),)}
        arguments |= dict.fromkeys(("hold", "release", "suspend", "resume", "requeue", "delete"), (ghost,))
        arguments |= dict.fromkeys(("jobs", "history", "capacity"), ())
        for action in arguments.keys() - backend.capabilities.actions:
            with pytest.raises(Unsupported, match=action):
                getattr(cluster, action)(*arguments[action])
        assert not faults.done["submit"]

    def test_listings_capacity_and_diagnosis(
        self, target: Target, cluster: BlockingCluster, sleeper: JobHandle
    ) -> None:
        actions = _backend(cluster).capabilities.actions - target.lacks
        for action in actions & {"jobs", "history"}:
            deadline = time.monotonic() + target.timeout
            while sleeper.id not in [s.handle.id for s in getattr(cluster, action)(state="running", since="1h")]:
                assert time.monotonic() < deadline, f"{action}() never showed the job"
                time.sleep(0.2)
            assert len(getattr(cluster, action)(limit=1)) == 1
        assert "capacity" not in actions or cluster.capacity().pools

        async def diagnose() -> list[Any]:
            async with client_of(cluster) as connected:
                return [check async for check in connected.session.backend.diagnose()]

        checks = asyncio.run(diagnose())
        assert checks
        assert not [check for check in checks if check.ok is False]

    def test_bad_credentials_submit_nothing(self, target: Target, faults: Faults) -> None:
        if target.bad_credentials is None:
            pytest.skip("this connection has no credentials")
        with replace(target, settings={**target.settings, **target.bad_credentials}).connect() as refused:
            with pytest.raises(AuthError) as error:
                refused.submit(target.job("true"))
            secrets = client_of(refused).settings.secret_fields()
        assert not faults.done["submit"]
        assert not [name for name in secrets if str(target.bad_credentials.get(name, "\0")) in str(error.value)]
