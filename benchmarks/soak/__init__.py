"""Keyed jobs on real Slurm while everything around them breaks. docs/reference/performance.md describes the method."""
