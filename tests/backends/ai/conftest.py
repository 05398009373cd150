import pytest

import gridjobs
from gridjobs import JobSpec
from gridjobs.backends.scnet.backend import SCNetBackend
from gridjobs.concurrency.backoff import Backoff
from gridjobs.families.web.listed import ListedBackend
from tests.support.ai_standins import ModelArts, Octopus, OpenI, SCNet
from tests.support.ray import RayHead


@pytest.fixture(autouse=True)
def quick_platforms(monkeypatch):
    """The stand-ins answer at once, so the pauses that suit the real platforms would only slow the tests."""
    for backend in (ListedBackend, SCNetBackend):
        monkeypatch.setattr(backend, "settle_time", 0.1)
        monkeypatch.setattr(backend, "output_interval", 0.05)
    monkeypatch.setattr("gridjobs.transport.http.client._BACKOFF", Backoff(0))


@pytest.fixture(params=[ModelArts, Octopus, OpenI, SCNet], ids=lambda kind: kind.scheme)
def site(request):
    """Each platform in turn. A module about one of them overrides this."""
    with request.param() as site:
        yield site


@pytest.fixture
def connect(site):
    return lambda **settings: gridjobs.connect_blocking(site.url, **{**site.settings, **settings})


@pytest.fixture
def cluster(connect):
    with connect() as cluster:
        yield cluster


@pytest.fixture
def job(site):
    """Return the spec that runs a shell line on the site."""
    return lambda line="true", **fields: JobSpec(**{**site.spec, **site.program(line), **fields})


@pytest.fixture
def sent(site, cluster, job):
    """Submit a job that stays queued, and return the request that the site got."""
    site.paused = True
    return lambda **fields: site.jobs[cluster.submit(job(**fields)).id].request


@pytest.fixture(scope="package")
def ray():
    """A real head with 4 CPUs and 2 fake A100 cards, which wants a token."""
    with RayHead() as head:
        yield head.ready()


@pytest.fixture
def brief_pauses(monkeypatch):
    monkeypatch.setattr("gridjobs.client.session._AFTER_OUTAGE", Backoff(0.05, 0.05))
