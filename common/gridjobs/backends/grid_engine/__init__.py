"""Grid Engine and its descendants, by their commands."""
