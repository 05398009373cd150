"""HTTP for the backends that speak it."""
