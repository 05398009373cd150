import pytest

from gridjobs import InvalidSettings, JobFailed
from tests.backends.tes.helpers import document
from tests.support.tes_standin import TesStandIn


def operator(**arguments):
    from airflow_provider_grid.operators import TesJobOperator

    return TesJobOperator(task_id="align", **arguments)


@pytest.fixture
def server():
    with TesStandIn(users={"me": "sesame"}) as server:
        yield server


@pytest.mark.slow
def test_a_document_that_fails_with_its_reason_only_in_the_system_logs(server, add_connection):
    conn_id = add_connection("tes", server.url, password="sesame", user="me", **server.settings)
    task = document("true", inputs=[{"url": "file:///no/such/reads", "path": "/in/reads"}])
    with pytest.raises(JobFailed, match="download failed.*/no/such/reads"):
        operator(conn_id=conn_id, document=task).execute({})
    assert [task.document["name"] for task in server.tasks.values()] == ["align"]


def test_another_kind_of_connection_is_refused(add_connection):
    with pytest.raises(InvalidSettings, match="is for tes"):
        operator(conn_id=add_connection("here", "local://"), command="true").execute({})


@pytest.mark.slow
def test_the_example(airflow, server):
    url = server.url.replace("://", "://me@")
    airflow.add_connection("tes", url, conn_type="gridtes", password="sesame", poll_interval=0.1)
    run = airflow.trigger("tes", sequence="GGCAT").wait()
    assert run.task("count").xcom()["result"] == 3
    assert "G and C: 3" in run.task("report").log()
    assert [task.document["name"] for task in server.tasks.values()] == ["count", "GC report"]
