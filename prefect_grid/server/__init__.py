"""What we ask of the Prefect server, and what we keep there."""
