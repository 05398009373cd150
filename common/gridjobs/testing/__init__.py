"""Tools for tests: a fake cluster for users' DAGs and flows, and in `conformance` the suite for backends."""

import lazy_loader

# pytest loads our plugin, and so this package, for every project in the environment.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
