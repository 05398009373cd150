"""Arrays whose elements share jobs. To a backend, each pack is one element of an ordinary array."""
