"""Keyed jobs on real Slurm while everything around them breaks. docs/performance.md describes the method."""
