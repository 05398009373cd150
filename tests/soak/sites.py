"""Each backend's cluster as the short soak needs it: how to reach it, how to break it, and what it has recorded."""

import contextlib
import functools
import random
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import grpc
from eth_utils import keccak

from gridjobs.backends.deepsquare import abi
from gridjobs.backends.local.store import Layout, Store
from tests.backends.deepsquare.helpers import sends
from tests.backends.local.helpers import kill_dispatcher
from tests.support.ai_standins import ModelArts, Octopus, OpenI, SCNet
from tests.support.deepsquare_standin import DeepSquareStandIn, provider
from tests.support.google_batch_standin import BatchStandIn
from tests.support.google_batch_standin.job import JOB
from tests.support.proxy import FAULTS, FaultProxy
from tests.support.ray import RayHead
from tests.support.tes_standin import TesStandIn

NAME = "soak"
_RATE = 0.1


@dataclass(kw_only=True)
class Site:
    url: str
    settings: dict
    jobs: Callable[[], Iterable[tuple[str, str, str]]]
    """Gives the name, id and state of each job, from the cluster's own records."""
    program: Callable[[str], dict] = lambda line: {"command": line}
    size: int = 10
    submit_time: float = 0.03
    """Roughly how long one create takes, so that a kill can fall anywhere in it."""
    down: Callable[[], contextlib.AbstractContextManager] | None = None
    """Cuts all connections and takes no new ones, where there is a line."""
    faults: Callable[[], Iterable] = tuple
    """Gives the faults that the line has made."""
    kill_dispatcher: Callable[[], bool] | None = None
    payments: Callable[[], int] | None = None
    folder: Path | None = None
    """Where jobs can write, if not everywhere."""
    settle: Callable[[], None] = lambda: None
    """Returns once the cluster's records are up to date."""
    exit_codes: bool = True
    takes_twins: bool = False
    """Nothing stops a create that lands after the look-up of a dead worker's successor."""


def _named(full):
    return full.rpartition("-")[0]


def _ending(word):
    return word.lower().replace("stopped", "cancelled")


def _is_create(request):
    return request.method == "POST" and NAME.encode() in request.body


def _line(upstream, seed, is_create=_is_create, rate=_RATE):
    """Return a proxy that leaves no kind of fault to chance, least of all the loss of a create's reply."""
    proxy, dice = FaultProxy(upstream, rate=rate, seed=seed, delay=0.1), random.Random(seed)
    proxy.fail("drop_reply", when=is_create)
    proxy.fail("502_after", when=is_create)
    for fault, after in zip(FAULTS, dice.sample(range(25), len(FAULTS)), strict=True):
        proxy.fail(fault, when=lambda request, after=after: len(proxy.requests) > after)
    return proxy


def _behind(proxy, scheme, settings):
    # The line has no TLS, and loading certificates is the dearest part of a worker's start.
    settings = {**settings, "verify_tls": False}
    return {"settings": settings, "url": f"{scheme}+{proxy.url}", "down": proxy.down, "faults": lambda: proxy.made}


@contextlib.contextmanager
def local(seed):
    def jobs():
        layout.prepare()
        with contextlib.closing(Store(layout)) as store:
            rows = store.rows("SELECT name, id, state FROM jobs JOIN elements ON id = job")
        return [(name, str(number), state) for name, number, state in rows]

    # Deleting the state folder stops its jobs.
    with tempfile.TemporaryDirectory(prefix="soak-", ignore_cleanup_errors=True) as folder:
        layout = Layout(Path(folder).resolve())
        yield Site(
            url=f"local://{layout.folder}",
            settings={"cpus": 3, "workdir": folder},
            jobs=jobs,
            kill_dispatcher=lambda: kill_dispatcher(layout.folder),
        )


@contextlib.contextmanager
def google_batch(seed):
    def jobs():
        return [(_named(job.id), job.id, JOB(job.state).name.lower()) for job in server.created]

    with BatchStandIn(seed=seed) as server:
        server.fault_rate = _RATE
        for code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            server.fail("CreateJob", code, after=True)
        for code in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INTERNAL):
            server.fail("ListJobs", code)
        yield Site(url=server.url, settings=server.settings, jobs=jobs, down=server.down, faults=lambda: server.made)


@contextlib.contextmanager
def tes(seed):
    endings = {"COMPLETE": "succeeded", "EXECUTOR_ERROR": "failed", "CANCELED": "cancelled"}

    def jobs():
        return [(t.document["name"], t.id, endings.get(t.state, t.state)) for t in list(server.tasks.values())]

    with TesStandIn() as server, _line(server.http_url, seed) as proxy:
        yield Site(**_behind(proxy, "tes", server.settings), jobs=jobs, takes_twins=True)


@contextlib.contextmanager
def deepsquare(seed):
    endings = {provider.FINISHED: "succeeded", provider.FAILED: "failed", provider.CANCELLED: "cancelled"}

    def jobs():
        return [
            (_named(job.jobName.decode()), f"0x{job.jobId.hex()}", endings.get(job.status, f"in state {job.status}"))
            for job in account.jobs
        ]

    def payments():
        topics = [f"0x{keccak(text='Transfer(address,address,uint256)').hex()}", f"0x{account.address[2:]:0>64}"]
        wanted = {"address": network.chain.credit.address, "fromBlock": "0x0", "topics": topics}
        return len(network.chain.rpc("eth_getLogs", wanted))

    @contextlib.contextmanager
    def down():
        with node.down(), sbatch.down():
            network.logger.drop_streams()
            yield

    with (
        DeepSquareStandIn() as network,
        # One submit takes some twenty requests, and a fault in any of them begins it anew.
        _line(network.chain.url, seed, sends(abi.REQUEST_NEW_JOB), _RATE / 4) as node,
        FaultProxy(network.sbatch.url, rate=_RATE, seed=seed, delay=0.1) as sbatch,
    ):
        account = network.account
        yield Site(
            url=f"deepsquare+{node.url}",
            settings={**account.settings, "sbatch_url": f"{sbatch.url}/graphql"},
            jobs=jobs,
            program=lambda line: {"command": line, "options": {"deepsquare": {"credits": 100}}},
            size=8,
            submit_time=1,
            down=down,
            faults=lambda: node.made + sbatch.made,
            payments=payments,
        )


@contextlib.contextmanager
def ray(seed):
    def jobs():
        return [(job["metadata"].get("job_name"), job["submission_id"], _ending(job["status"])) for job in head.jobs()]

    with RayHead() as head, _line(head.ready().http_url, seed) as proxy:
        # Ray starts a Python for each job.
        yield Site(**_behind(proxy, "ray", head.settings), jobs=jobs, size=6)


@contextlib.contextmanager
def _hosted(kind, seed, **traits):
    def jobs():
        with site.lock:
            return [(_named(job.name), job.id, _ending(job.phase)) for job in site.jobs.values()]

    with kind() as site, _line(site.http_url, seed) as proxy:
        site.public_url = proxy.url
        yield Site(
            **_behind(proxy, site.scheme, site.settings),
            jobs=jobs,
            program=lambda line: {**site.spec, **site.program(line)},
            # They take a further request, which an outage may defeat; OpenI has none.
            exit_codes=False,
            **traits,
        )


SITES = {
    "local": local,
    "google_batch": google_batch,
    "tes": tes,
    "deepsquare": deepsquare,
    "ray": ray,
    "modelarts": functools.partial(_hosted, ModelArts, takes_twins=True),
    "octopus": functools.partial(_hosted, Octopus),
    "openi": functools.partial(_hosted, OpenI, takes_twins=True),
    "scnet": functools.partial(_hosted, SCNet, takes_twins=True),
}
