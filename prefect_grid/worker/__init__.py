"""The worker type `grid`."""
