"""Jobs on Google Batch: an array from a spec, then a job in Google's own form.

The first task needs the connection `google_batch`, with the URL gcpbatch://my-project/us-central1. The second is
written as for the Google provider's CloudBatchSubmitJobOperator, and uses the connection `google_cloud_default`.
"""

from airflow.providers.common.compat.sdk import DAG

from airflow_provider_grid.operators import GoogleBatchJobOperator

with DAG("google_batch", params={"project_id": "my-project", "region": "us-central1"}) as dag:
    squares = GoogleBatchJobOperator(
        task_id="squares",
        conn_id="google_batch",
        image="debian:12",
        command='echo $((GRID_ARRAY_INDEX * GRID_ARRAY_INDEX)) >"$GRID_RESULT"',
        array="1-4",
        max_parallel=2,
        cpus=1,
        memory="1G",
        spot=True,
        time_limit="10m",
        resubmit=True,
    )

    report = GoogleBatchJobOperator(
        task_id="report",
        project_id="{{ params.project_id }}",
        region="{{ params.region }}",
        job_name="report",
        job={
            "task_groups": [
                {
                    "task_spec": {
                        "runnables": [{"script": {"text": "echo sum: {{ ti.xcom_pull('squares')['result'] | sum }}"}}],
                        "max_run_duration": "600s",
                    }
                }
            ],
            "allocation_policy": {"instances": [{"policy": {"machine_type": "e2-standard-2"}}]},
        },
    )

    squares >> report
