"""From Airflow's connections and variables to clusters and secrets."""
