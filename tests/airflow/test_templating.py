"""What templates and the context give a job."""

import sys
from datetime import UTC, datetime

import pendulum
import pytest
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_grid.decorators.context import from_context
from airflow_provider_grid.operators import GridJobOperator
from gridjobs import JobSpec

CONTEXT = {"ds": "2030-01-02", "run_id": "r", "logical_date": pendulum.datetime(2030, 1, 2), "ti": object()}


def rendered(value, **fields):
    with DAG("templated"):
        job = GridJobOperator(task_id="job", **{"command": "true", **fields})
    job.render_template_fields({"value": value})
    return job


@pytest.mark.parametrize("nothing", ["", " ", None])
@pytest.mark.parametrize("field", ["partition", "memory", "gpus", "time_limit", "image", "key", "queue_timeout"])
def test_an_optional_field_that_renders_as_empty_is_unset(fake_cluster, field, nothing):
    rendered(nothing, **{field: "{{ value }}"}).execute({})
    assert fake_cluster.specs == [JobSpec(command="true", name="job")]


def test_what_renders_as_empty_never_moves_or_adds_a_job(fake_cluster):
    with pytest.raises(AirflowFailException, match="conn_id must name"):
        rendered("", conn_id="{{ value }}").execute({})
    assert rendered([], array="{{ value | join(',') }}").execute({})["result"] == []
    assert rendered([], array="{{ value | length }}").execute({})["result"] == []
    assert not fake_cluster.jobs


@pytest.mark.parametrize("nothing", ["", None])
@pytest.mark.parametrize("files", [{"o": "{{ value }}"}, ["{{ value }}"]], ids=["mapping", "list"])
@pytest.mark.parametrize("field", ["inputs", "outputs"])
def test_a_path_that_renders_as_nothing_is_refused(fake_cluster, field, files, nothing):
    with pytest.raises(AirflowFailException, match=f"{field}.*empty"):
        rendered(nothing, **{field: files}).execute({})
    assert not fake_cluster.jobs


def test_a_rendered_number_is_a_count_and_a_rendered_range_a_range(fake_cluster):
    rendered("abc", array="{{ value | length }}").execute({})
    rendered(3, array="{{ value }}-{{ value }}").execute({})
    assert [spec.array.indices for spec in fake_cluster.specs] == [(0, 1, 2), (3,)]


def test_a_script_file_is_shown_and_never_taken_for_a_template(fake_cluster, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/bash\necho ${#HOME} {{ value }}\n")
    job = rendered(1, command=None, script_file=str(tmp_path / "job.sh"))
    job.render_template_fields({"value": 2})
    job.execute({})
    assert job.script == fake_cluster.specs[0].script == (tmp_path / "job.sh").read_text()


def test_kwargs_get_the_context_unless_they_may_be_passed_on():
    def passes_on(**kwargs):
        return dict(**kwargs)

    def reads(**kwargs):
        return [kwargs["ds"] for _ in "a"]

    def hands_over(**kwargs):
        return len(kwargs)

    assert from_context(passes_on, 0, (), CONTEXT) == {}
    assert from_context(reads, 0, ("depth",), CONTEXT) == {"ds": "2030-01-02"}
    assert from_context(hands_over, 0, (), CONTEXT)["ds"] == "2030-01-02"
    assert from_context(reads, 0, ("ds",), CONTEXT) == {}


def test_a_live_object_of_the_context_is_refused_by_name(fake_cluster):
    @task.grid
    def reads(ti):
        pass

    with DAG("function"), pytest.raises(AirflowFailException, match="'ti' cannot travel.*ti.try_number"):
        reads().operator.execute(CONTEXT)


@pytest.mark.slow
@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_dates_reach_a_node_as_pythons_own(serializer):
    @task.grid(python=sys.executable, serializer=serializer)
    def dated(logical_date, data_interval_start, **context):
        return [type(logical_date).__module__, logical_date, data_interval_start, context["ds"]]

    with DAG("function"):
        operator = dated().operator
    assert operator.execute(CONTEXT) == ["datetime", datetime(2030, 1, 2, tzinfo=UTC), None, "2030-01-02"]
