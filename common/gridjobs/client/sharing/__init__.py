"""Keeps tasks from each other's files: `holds` in a work directory that they share, `deliveries` on this machine."""
