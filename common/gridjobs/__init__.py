"""Run a job on a cluster: started once, never orphaned, and cheap to wait for.

Names load on first use, so that a DAG file or a local job's supervisor pays only for what it touches.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
