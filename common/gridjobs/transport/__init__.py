"""The ways to reach a cluster: `http`, and `hosts` that run commands and have files."""
