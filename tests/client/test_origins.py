"""A job says whose it is, and a watcher learns of its end once."""

import json

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import JobSpec
from gridjobs.client.surveys import Bookmark, jobs_with_origins, newly_ended
from gridjobs.client.targets import client_of
from gridjobs.families.web.shell import escaped
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.model.origin import origin_in, origin_line
from tests.support.common import GOLDEN

STORED = json.loads((GOLDEN / "origin.json").read_text())


def test_the_stored_forms():
    assert origin_line(STORED["fields"]) == STORED["line"]
    assert origin_in(STORED["line"]) == STORED["fields"]
    assert Bookmark.from_dict(STORED["bookmark"]).to_dict() == STORED["bookmark"]


@given(st.dictionaries(st.sampled_from(["dag", "run", "task"]), st.text(), min_size=1), st.data())
def test_any_text_comes_back_from_a_script_and_a_cut_line_says_nothing(fields, data):
    line = origin_line(fields)
    assert origin_in(json.dumps({"command": escaped(f"#!/bin/sh\n: {line}\nrun")})) == fields
    assert origin_in(line[: data.draw(st.integers(0, len(line) - 1))]) == {}


@pytest.mark.slow
async def test_an_array_on_slurm_has_its_origin(slurm):
    async with gridjobs.connect(slurm.url, **slurm.settings) as cluster:
        client, spec = client_of(cluster), JobSpec(command="sleep 300", array=3, max_parallel=1)
        done = await Run(spec, {"it": client}, turn=Turn(origin=STORED["fields"]), detach=True).advance()
        found = {job.handle.id: origin for job, origin in await jobs_with_origins(client.session)}
        await cluster.cancel(done.outcome.handle)
    assert found[done.outcome.handle.id] == STORED["fields"]


async def test_an_end_is_told_once_and_none_from_before_the_first_look(fake):
    async with fake.connect() as cluster:

        async def look(bookmark):
            stored = Bookmark.from_dict(json.loads(json.dumps(bookmark.to_dict())))
            jobs, bookmark = await newly_ended(client_of(cluster).session, lambda job: job.name == "run", stored)
            return [job.handle.id for job in jobs], bookmark

        for name, state in (("run", "succeeded"), ("run", "running"), ("other", "running")):
            fake.play(state)
            await cluster.submit(JobSpec(command="true", name=name))
        told, bookmark = await look(Bookmark())
        assert told == []
        for job in fake.jobs:
            job.become("succeeded")
        told, bookmark = await look(bookmark)
        assert told == ["2"]
        assert (await look(bookmark))[0] == []
