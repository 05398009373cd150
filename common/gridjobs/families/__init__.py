"""What backends of one kind share: `batch` schedulers, and `web` platforms."""
