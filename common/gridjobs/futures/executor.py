"""Each call is a task with the whole life cycle, on the shared loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import concurrent.futures.thread
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from gridjobs.backend.registry import DEFAULT_PROFILE
from gridjobs.client import shipper
from gridjobs.client.chores import CHORE_NAMES
from gridjobs.client.inner import ClusterClient
from gridjobs.client.targets import Clusters, client_of, named
from gridjobs.concurrency import block_on, finish, spawn
from gridjobs.concurrency.loop import shared_loop
from gridjobs.lifecycle.elements import Elements, options_for_calls
from gridjobs.lifecycle.policy import Pack, RunOptions
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.lifecycle.steps import Done
from gridjobs.model import JobSpec, JobState, JobStatus, suggest
from gridjobs.model.array import MAX_ELEMENTS
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.arguments import Arguments, discard
from gridjobs.shipping.functions import Shipped, check_serializer
from gridjobs.shipping.snapshot import Snapshot
from gridjobs.shipping.values import Own, value_of

P = ParamSpec("P")
T = TypeVar("T")
_open: weakref.WeakSet[Executor] = weakref.WeakSet()


class _Future(concurrent.futures.Future[T]):
    """It counts as pending to its end, so that `cancel` also ends a job that runs."""

    has_started = False

    def running(self) -> bool:
        return self.has_started and not self.done()


class _Reporter(Reporter):
    def __init__(self, future: _Future[Any]) -> None:
        super().__init__()
        self._future = future

    async def changed(self, cluster: str, status: JobStatus) -> None:
        is_chore = status.name in CHORE_NAMES.values()
        self._future.has_started |= status.state is JobState.RUNNING and not is_chore


class Executor(concurrent.futures.Executor):
    """Runs each call as a job. docs/guides/functions.md describes it.

    `python` is the interpreter on the node. `keywords` are fields of the spec, and options of `gridjobs.run`.
    """

    def __init__(
        self,
        on: Clusters = DEFAULT_PROFILE,
        *,
        python: str | Sequence[str] | None = None,
        serializer: str = "pickle",
        **keywords: Any,
    ) -> None:
        known = {*JobSpec.model_fields, *RunOptions.model_fields} - {"key"}
        for name in sorted(keywords.keys() - known):
            hint = "a key names one job, and each call is one" if name == "key" else suggest(name, known)
            raise InvalidSpec(f"Executor has no keyword {name!r}; {hint}")
        check_serializer(serializer)
        self._python, self._serializer = python, serializer
        self._fields = {name: value for name, value in keywords.items() if name in JobSpec.model_fields}
        self._options = RunOptions(**{name: value for name, value in keywords.items() if name not in self._fields})
        self._clusters = {name: ClusterClient(client_of(target).settings) for name, target in named(on).items()}
        self._bare = JobSpec(**self._fields)
        self._live: set[_Future[Any]] = set()
        self._change = threading.Condition()
        self._is_shut = False
        # Values are unpickled, and callbacks run, off the loop: they are the user's code.
        self._home = concurrent.futures.ThreadPoolExecutor(2, "gridjobs-executor")
        _open.add(self)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        """The arguments and the code are read now, so later changes do not reach the job."""
        return self._start(fn, [(args, kwargs)], self._snapshot())

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """Each job is a pack of `chunksize` calls, or else of the size that the option `pack` gives."""
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        pack = self._options.pack
        if chunksize > 1:
            pack = Pack(size=min(chunksize, MAX_ELEMENTS), slots=pack.slots if pack else 1)
        end, code = None if timeout is None else time.monotonic() + timeout, self._snapshot()
        calls: Iterator[Arguments] = ((args, {}) for args in zip(*iterables, strict=False))
        futures: list[_Future[Any]] = []
        try:
            while chunk := list(itertools.islice(calls, min(pack.size, MAX_ELEMENTS) if pack else 1)):
                futures.append(self._start(fn, chunk, code, pack))
        except BaseException:
            _cancel(futures)
            raise

        def values() -> Iterator[T]:
            futures.reverse()
            try:
                while futures:
                    value = futures[-1].result(None if end is None else end - time.monotonic())
                    futures.pop()
                    yield from value if pack else [value]
            finally:
                _cancel(futures)

        return values()

    def _snapshot(self) -> Snapshot | None:
        """Clusters that differ in their code read it themselves."""
        if not self._bare.code or any("code" in changes for changes in self._options.per_cluster.values()):
            return None
        return shipper.take_snapshot(self._bare, *(cluster.settings for cluster in self._clusters.values()))

    def _start(
        self, fn: Callable[..., Any], calls: Sequence[Arguments], code: Snapshot | None, pack: Pack | None = None
    ) -> _Future[Any]:
        """Without `pack` there is one call. With it, the future's value is an iterator over the calls' values."""
        shipped = Shipped(
            fn, self._serializer, as_task=False, with_project=bool(self._bare.code or self._bare.requirements)
        )
        options = options_for_calls(self._options, pack) if pack else self._options.model_copy(update={"pack": None})
        spec = shipped.spec(
            *() if pack else calls[0], calls=calls if pack else None, python=self._python, fields=self._fields
        )
        future: _Future[Any] = _Future()
        run = Run(spec, self._clusters, options, reporter=_Reporter(future), code=code)
        with self._change:
            if self._is_shut:
                discard(spec)
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._live.add(future)
        shared_loop().call_soon_threadsafe(lambda: spawn(self._see_through(run, spec, shipped, future)))
        return future

    async def _see_through(self, run: Run, spec: JobSpec, shipped: Shipped, future: _Future[Any]) -> None:
        loop, own = asyncio.get_running_loop(), shipped.own if self._serializer == "pickle" else None

        async def work() -> Any:
            try:
                return await drive(run)
            except Exception:
                await finish(run.cancel())
                raise

        def settle() -> None:
            discard(spec)
            try:
                try:
                    done = task.result()
                    value = _values(done, spec, own) if spec.array else value_of(done.with_values(own), own)
                except (Exception, asyncio.CancelledError) as error:
                    future.set_exception(error)
                else:
                    future.set_result(value)
            except concurrent.futures.InvalidStateError:
                # Only now, with its job cancelled, is it done for `wait` and `as_completed`.
                future.set_running_or_notify_cancel()
            finally:
                with self._change:
                    self._live.discard(future)
                    self._change.notify_all()

        task = spawn(work())
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(task.cancel))
        await asyncio.wait([task])
        await loop.run_in_executor(self._home, settle)
        if self._is_shut and not self._live:
            await self._close()

    async def _close(self) -> None:
        for cluster in self._clusters.values():
            await cluster.close()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`cancel_futures` cancels the calls whose jobs have not started. Ctrl-C during the wait cancels them all."""
        with self._change:
            self._is_shut, live = True, list(self._live)
        if cancel_futures:
            _cancel(future for future in live if not future.running())
        try:
            if wait:
                self._wait()
        except BaseException:
            _cancel(live)
            self._wait()
            raise
        finally:
            if not self._live:
                block_on(self._close())

    def _wait(self) -> None:
        with self._change:
            self._change.wait_for(lambda: not self._live)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Any:
        """After an exception nobody is left to take the values, so the jobs are cancelled."""
        if kind is not None:
            with self._change:
                live = list(self._live)
            _cancel(live)
        self.shutdown()
        return False


def _values(done: Done, spec: JobSpec, own: Own | None) -> Iterator[Any]:
    elements = Elements(done)
    for index in spec.array.indices if spec.array else ():
        yield value_of(elements.done(index, has_outputs=bool(spec.outputs)).with_values(own), own)


def _cancel(futures: Iterable[concurrent.futures.Future[Any]]) -> None:
    for future in futures:
        future.cancel()


def _at_exit() -> None:
    """As with the standard executors, the process waits for what was submitted, unless it ends by an exception."""
    for executor in list(_open):
        executor.__exit__(getattr(sys, "last_type", None) if not hasattr(sys, "ps1") else None)


# Unlike `atexit`, this runs while threads can still be started.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]  # noqa: SLF001
