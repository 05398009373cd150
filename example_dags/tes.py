"""Jobs on a TES server such as Funnel: one from a spec, then a TES task document.

Both need the connection `tes`, with a URL such as tes+https://funnel.example.org.
"""

from airflow.providers.common.compat.sdk import DAG

from airflow_provider_grid.operators import TesJobOperator

with DAG("tes", params={"sequence": "GATTACA"}) as dag:
    count = TesJobOperator(
        task_id="count",
        conn_id="tes",
        image="debian:12",
        command='printf %s "$SEQUENCE" | tr -cd GC | wc -c >"$GRID_RESULT"',
        env={"SEQUENCE": "{{ params.sequence }}"},
        cpus=1,
        memory="256M",
        time_limit="10m",
        queue_timeout="1h",
    )

    report = TesJobOperator(
        task_id="report",
        conn_id="tes",
        document={
            "name": "GC report",
            "inputs": [{"path": "/data/report", "content": "G and C: {{ ti.xcom_pull('count')['result'] }}"}],
            "executors": [{"image": "alpine", "command": ["cat", "/data/report"]}],
        },
    )

    count >> report
