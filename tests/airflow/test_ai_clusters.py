import pytest

import gridjobs
from gridjobs import InvalidSpec, JobState
from tests.support.ai_standins import ModelArts, Octopus
from tests.support.ray import RayHead

EAST, WEST, SLURM = "s3://east/corpus", "s3://west/corpus", "/scratch/corpus"


def operator(**arguments):
    from airflow_provider_grid.operators import AIClusterJobOperator

    return AIClusterJobOperator(task_id="train", command="true", **arguments)


def test_a_connection_is_required():
    with pytest.raises(InvalidSpec, match="needs a conn_id"):
        operator()


@pytest.mark.slow
def test_the_cheapest_hosted_platform_gets_the_job(add_connection):
    with ModelArts() as huawei, Octopus() as octopus:
        conn_ids = [
            add_connection("huawei", huawei.url, **huawei.settings, price_per_gpu_hour=3),
            add_connection("octopus", octopus.url, **octopus.settings),
        ]
        outcome = operator(conn_id=conn_ids, strategy="cheapest", gpus=1, image="trainer:1").execute({})
        assert (outcome["state"], len(huawei.jobs), len(octopus.jobs)) == ("succeeded", 0, 1)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_example_on_two_ray_heads_and_slurm_and_then_with_one_head_down(airflow, slurm):
    def train():
        run = airflow.trigger("ai_clusters").wait()
        task = run.task("train")
        assert (task.row["try_number"], run.task("best").xcom()) == (1, 3)
        assert [result["seed"] for result in task.xcom()["result"]] == [0, 1, 2, 3]
        return task, [result["data"] for result in task.xcom()["result"]]

    with RayHead() as east, RayHead(card="V100", card_by="label", auth=False) as west:
        airflow.add_connection("ray_east", east.ready().url, conn_type="gridray", password=east.token)
        airflow.add_connection("ray_west", west.ready().url)
        airflow.add_connection("slurm_gpu", slurm.url, **slurm.settings)

        task, first = train()
        assert set(first) == {EAST, WEST, SLURM}
        assert (len(east.jobs()), len(west.jobs())) == (first.count(EAST), first.count(WEST))
        west_id = west.jobs()[0]["submission_id"]
        on_west = next(job["handle"] for job in task.xcom()["jobs"] if west_id in job["handle"])

        west.stop()
        task, second = train()
        assert set(second) == {EAST, SLURM}
        assert len(east.jobs()) == (first + second).count(EAST)
        assert [line for line in task.log().splitlines() if "ray_west" in line and "Cannot reach" in line]

        east.stop()
        with gridjobs.connect_blocking(west.start().ready().url) as restarted:
            forgotten = restarted.status(on_west)
        assert (forgotten.state, "restarted" in forgotten.reason) == (JobState.LOST, True)
