import json
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

import gridjobs
from airflow_provider_grid.operators import DeepSquareJobOperator, DeepSquareTopUpOperator
from gridjobs import InvalidSpec
from tests.backends.deepsquare.helpers import chain_id, parked
from tests.support.common import GOLDEN
from tests.support.deepsquare_standin import DeepSquareStandIn


@pytest.fixture(scope="module")
def network():
    with DeepSquareStandIn() as network:
        yield network


@pytest.fixture
def customer(network, add_connection):
    customer = network.customer()
    add_connection("deepsquare", customer.url, **customer.settings)
    return customer


def test_mistakes_show_when_the_dag_is_parsed():
    for arguments, words in (
        ({"conn_id": None}, "needs a conn_id"),
        ({"credits": "many"}, "not an amount"),
        ({"affinity": ["gpu is nvidia"]}, "not a rule"),
    ):
        with pytest.raises(InvalidSpec, match=f"Task 't'.*{words}"):
            DeepSquareJobOperator(**{"task_id": "t", "conn_id": "c", "command": "true", **arguments})
    with pytest.raises(InvalidSpec, match="not an amount"):
        DeepSquareTopUpOperator(task_id="t", conn_id="c", job_id=1, credits=0)


def test_arguments_are_templated_and_become_options():
    with DAG("d"):
        operator = DeepSquareJobOperator(
            task_id="t",
            conn_id="c",
            credits="{{ 100 + 1 }}",
            budget=Decimal("200.5"),
            top_up_before=timedelta(minutes=5),
            options={"deepsquare": {"credits": 1, "uses": {"os": "linux"}}},
        )
    operator.render_template_fields({})
    spec = operator.build_spec({"command": "true", "options": operator.options}, {})
    expected = {"credits": "101", "budget": "200.5", "top_up_before": "5m", "uses": {"os": "linux"}}
    assert spec.options == {"deepsquare": expected}


@pytest.mark.slow
def test_a_job_file_runs(customer, tmp_path):
    (tmp_path / "job.yaml").write_bytes(b"\xef\xbb\xbfsteps:\r\n  - run:\r\n      command: exit 0\r\n")
    arguments = {"task_id": "t", "conn_id": "deepsquare", "credits": 100}
    outcome = DeepSquareJobOperator(**arguments, job_file=tmp_path / "job.yaml").execute({})
    assert (outcome["state"], Decimal(outcome["jobs"][0]["cost"])) == ("succeeded", customer.spent)
    with pytest.raises(AirflowFailException, match="job_file .*other.yaml"):
        DeepSquareJobOperator(**arguments, job_file=tmp_path / "other.yaml").execute({})


@pytest.mark.slow
def test_a_retried_top_up_pays_once(network, customer):
    with gridjobs.connect_blocking(customer.url, **customer.settings) as cluster:
        handle = cluster.submit(parked())
        network.provider.claim(chain_id(handle))

        def top_up(try_number=1, run_id="run", map_index=-1, **job):
            ti = SimpleNamespace(dag_id="dag", run_id=run_id, task_id="t", map_index=map_index, try_number=try_number)
            DeepSquareTopUpOperator(task_id="t", conn_id="deepsquare", credits="0.5", **job).execute({"ti": ti})
            return customer.spent - 100

        assert top_up(handle={"handle": str(handle)}) == top_up(2, job_id=handle.id) == Decimal("0.5")
        cluster.top_up(handle, "0.5", json.loads((GOLDEN / "deepsquare-top-up-keys.json").read_text())["airflow"])
        assert top_up(run_id="another", handle=handle) == 1
        assert top_up(map_index=0, handle=handle) == Decimal("1.5")


@pytest.mark.slow
def test_the_example(airflow, customer):
    settings = customer.settings | {"private_key": None}
    airflow.add_connection("deepsquare", customer.url, "griddeepsquare", customer.key, **settings)
    run = airflow.trigger("deepsquare").wait()
    assert "There are 78498 primes below a million" in run.task("announce").log()
    assert len(customer.jobs) == 2
    assert Decimal(run.task("cost").xcom()) == customer.spent > 0
    stored = [list(row) for table in ("xcom", "task_instance") for row in run.rows(table)]
    assert customer.key not in repr([stored, run.task("count").log(), run.task("announce").log()])
