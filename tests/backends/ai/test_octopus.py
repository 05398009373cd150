import pytest

from gridjobs import InvalidSettings, InvalidSpec, JobNotFound, JobSpec, JobState, Rejected
from gridjobs.backends.octopus.backend import OctopusBackend
from tests.support.ai_standins import Octopus
from tests.support.ai_standins.octopus import SPECS, failure
from tests.support.standin import Reply

pytestmark = pytest.mark.parametrize("site", [Octopus], indirect=True)


@pytest.mark.parametrize(
    ("fields", "pool", "spec_id"),
    [
        ({}, "common-pool", "small"),
        ({"gpus": 1}, "cheap-pool", "t4-1"),
        ({"gpus": 1, "partition": "common-pool"}, "common-pool", "a100-1"),
        ({"gpus": 2, "gpu_type": "nvidia-a100"}, "common-pool", "a100-4"),
        ({"options": {"octopus": {"resourceSpecId": "t4-1"}}}, "cheap-pool", "t4-1"),
    ],
)
def test_the_cheapest_spec_that_fits_is_chosen(sent, fields, pool, spec_id):
    request = sent(**fields)
    assert (request["resourcePool"], request["config"][0]["resourceSpecId"]) == (pool, spec_id)


def test_another_kind_of_card_is_not_taken_for_its_price(sent, monkeypatch):
    monkeypatch.setitem(SPECS, "cheap-pool", [{**SPECS["team-pool"][0], "price": 1}])
    assert sent(gpus=1)["config"][0]["resourceSpecId"] == "a100-1"
    assert sent(gpus=1, gpu_type="npu")["config"][0]["resourceSpecId"] == "npu-8"


def test_a_pool_that_refuses_leaves_the_others(site, sent):
    refusal = failure(400, 15023, "resource pool forbidden")
    site.trouble = lambda request, route: request.param("resourcePool") == "cheap-pool" and refusal
    assert sent(gpus=1)["resourcePool"] == "common-pool"
    site.trouble = lambda request, route: route == "specs" and refusal
    with pytest.raises(Rejected, match="forbidden"):
        sent(gpus=1)


def test_a_missing_data_set_is_a_refusal(site, sent):
    site.refusal = failure(404, 10054, "db find empty")
    with pytest.raises(Rejected, match="check the ids"):
        sent(options={"octopus": {"dataSetId": "gone"}})


def test_a_forbidden_log_is_no_refused_sign_in(site, cluster, job):
    site.trouble = lambda request, route: route == "log" and Reply("<html>403 Forbidden</html>", 403)
    handle = cluster.submit(job())
    assert "could not be read" in cluster.wait(handle, 60).reason
    assert cluster.status(handle).state is JobState.SUCCEEDED
    assert len(site.tokens) == 1


def test_capacity_has_prices_and_leaves_free_cards_unknown(cluster):
    rows = [(p.node_gpus, p.node_memory >> 30, p.price_per_node_hour, p.free_gpus) for p in cluster.capacity().pools]
    assert rows == [(4, 256, 30, None), (1, 64, 8.5, None), (0, 4, 0, None), (1, 16, 2, None)]


def test_a_workspace_brings_its_own_pool(site, connect, job):
    with connect(workspace="w1") as cluster:
        assert site.jobs[cluster.submit(job(gpus=8, gpu_type="npu")).id].request["resourcePool"] == "team-pool"
    with connect(workspace="Team") as cluster, pytest.raises(InvalidSettings, match=r"w1 \(Team\)"):
        cluster.submit(job())


def test_an_image_is_named_in_exactly_one_way(sent):
    by_id = {"octopus": {"imageId": "i1", "dataSetId": "d1", "dataSetVersion": "V1"}}
    assert by_id["octopus"].items() <= sent(image=None, options=by_id).items()
    for fields in ({"image": None}, {"options": by_id}):
        with pytest.raises(InvalidSpec, match="exactly one"):
            sent(**fields)


def test_a_name_that_another_process_has_just_taken_is_adopted(site, cluster, job, monkeypatch, brief_pauses):
    handle, find = cluster.submit(job(), key="k"), OctopusBackend.find

    async def too_early(self, jobs):
        monkeypatch.setattr(OctopusBackend, "find", find)
        return {}

    monkeypatch.setattr(OctopusBackend, "find", too_early)
    assert cluster.submit(job(), key="k").id == handle.id
    assert len(site.jobs) == 1


def test_a_log_server_without_ranges_repeats_nothing(site, cluster, job, tmp_path):
    site.ranges = False
    handle = cluster.submit(job(f"echo one; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo two"))
    assert [(tmp_path / "go").touch() or line for line in cluster.logs(handle, follow=True)] == ["one", "two"]
    assert cluster.status(handle).state is JobState.SUCCEEDED


def test_a_colleagues_job_is_no_refused_sign_in(site, cluster):
    site.others.add("theirs")
    own = cluster.submit(JobSpec(command="true", **site.spec))
    with pytest.raises(JobNotFound):
        cluster.attach("theirs")
    assert cluster.wait(own, 60).state == "succeeded"
