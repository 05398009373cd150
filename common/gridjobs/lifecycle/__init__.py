"""One task's jobs, across replicas and attempts, for every engine. docs/architecture.md shows the loop."""
