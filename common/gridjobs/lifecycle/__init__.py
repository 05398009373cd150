"""One task's jobs, across replicas and attempts, for every engine. docs/reference/architecture.md shows the loop."""
