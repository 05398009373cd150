"""What differs between Airflow's releases and `common.compat` does not cover. Nothing else knows the version."""
