"""`make bench` and `make soak`. docs/reference/performance.md describes the method."""
