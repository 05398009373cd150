import contextlib

with contextlib.suppress(ImportError):  # Airflow 2 has no watchers.
    from airflow.sdk import DAG, Asset, AssetWatcher, task

    from airflow_provider_grid.triggers import GridJobEndTrigger

    ends = GridJobEndTrigger(conn_id="slurm", name="sequencer-*", interval=10)
    with DAG("watching", schedule=[Asset("sequenced", watchers=[AssetWatcher(name="slurm", trigger=ends)])]):

        @task
        def job(triggering_asset_events):
            return [event.extra["payload"] for events in triggering_asset_events.values() for event in events]

        job()
