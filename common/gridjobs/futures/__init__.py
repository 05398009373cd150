"""A cluster as a `concurrent.futures.Executor`."""
