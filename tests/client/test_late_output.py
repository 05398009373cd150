"""Output that shows late, while the line to the cluster is down too."""

from gridjobs import JobSpec, Unavailable
from gridjobs.client import output
from gridjobs.client.targets import client_of


async def test_an_element_is_not_taken_for_read_until_its_closing_line_could_be_looked_for(fake, monkeypatch):
    outages = [Unavailable("the connection broke")]

    async def arrival_of(session, ref, element, item, patience):
        if outages:
            raise outages.pop()
        fake.jobs[0].become(elements={0: {}}, state="running", output="late\n")

    monkeypatch.setattr(output.closings, "is_due", lambda session, ref, item: True)
    monkeypatch.setattr(output.closings, "arrival_of", arrival_of)
    fake.play("running", elements={0: {}})
    async with fake.connect() as cluster:
        handle, complaints = await cluster.submit(JobSpec(command="x", array=2)), []
        batches = output.follow(client_of(cluster).session, handle, output.Position(), 0, complaints.append)
        assert await anext(batches) == ["late"]
        await batches.aclose()
    assert "the connection broke" in complaints[0]
