"""The operators. Each loads on first use, so that a DAG file pays only for those it names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
