"""Limits and habits that Google's own sources name."""

import pytest

from gridjobs import InvalidSpec
from tests.backends.google_batch.helpers import job
from tests.backends.google_batch.test_render import render

FLEX = {"job": {"allocation_policy": {"instances": [{"policy": {"provisioning_model": "FLEX_START"}}]}}}
EACH_ITS_OWN = {"job": {"task_groups": [{"task_environments": [{"variables": {"A": "1"}}]}]}}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (job("true", tasks=60, nodes=2), "at most 20 tasks on a machine"),
        (job("true", nodes=3000), "at most 1,000 machines"),
        (job("true", FLEX, time_limit="10d"), "at most 7 days"),
        (job("true", EACH_ITS_OWN, array=5), "task_environments"),
    ],
)
def test_what_google_would_refuse_or_misread_is_refused(spec, words):
    with pytest.raises(InvalidSpec, match=words):
        render(spec)


def test_mpi_has_one_task_on_each_machine_with_the_resources_of_its_ranks():
    group = render(job("mpirun x", {"mpi": True}, tasks=60, nodes=2, memory="1G"))[1].task_groups[0]
    asked = group.task_spec.compute_resource
    assert (group.task_count, group.task_count_per_node, asked.cpu_milli, asked.memory_mib) == (2, 1, 30_000, 30 * 1024)


def test_ranks_in_a_container_see_the_hosts_file():
    runnable = render(job("true", nodes=2, image="debian"))[1].task_groups[0].task_spec.runnables[-1]
    assert "/etc/cloudbatch-taskgroup-hosts:/etc/cloudbatch-taskgroup-hosts" in runnable.container.volumes


@pytest.mark.slow
async def test_an_array_of_several_pages_has_its_elements_also_when_attached_or_listed(server, cluster):
    server.quirks.page_cap = 2
    handle = await cluster.submit(job('echo "element $GRID_ARRAY_INDEX"; [ $GRID_ARRAY_INDEX != 9 ]', array=[2, 5, 9]))
    assert (await cluster.wait(handle, 120)).failed_indices == [9]
    attached, (listed,) = await cluster.attach(handle.id), await cluster.jobs()
    for status in (await cluster.status(attached), listed):
        assert (list(status.elements), status.failed_indices) == ([2, 5, 9], [9])
    assert [line async for line in cluster.logs(attached, element=5)] == ["element 5"]
