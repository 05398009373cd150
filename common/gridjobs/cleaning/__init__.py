"""Finds and removes what our jobs have left on a cluster and no longer need."""
