"""What a triggerer offers."""

from __future__ import annotations

import functools
import gc
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import conf

from airflow_provider_grid.compat.version import AIRFLOW, HAS_TASK_SDK

if TYPE_CHECKING or HAS_TASK_SDK:
    from airflow.triggers.base import BaseEventTrigger
else:
    from airflow.triggers.base import BaseTrigger as BaseEventTrigger

__all__ = ["CALLS_ON_KILL", "BaseEventTrigger", "set_log_aside", "shorten_collections"]

CALLS_ON_KILL = AIRFLOW >= (3, 3)


@functools.cache
def shorten_collections() -> None:
    """Exempt what the triggerer has loaded from garbage collection, once, as Airflow does in its other components.

    Hundreds of waits set off a full collection about once a minute, and walking Airflow's own objects would stall
    every trigger for a fifth of a second each time.
    """
    gc.freeze()


def set_log_aside(ti: Any) -> None:
    """On Airflow 3, the task's next deferral would overwrite this log. Every file whose name starts alike is shown."""
    if not HAS_TASK_SDK or conf.getboolean("logging", "remote_logging", fallback=False):
        return  # With remote logging, the file is about to be uploaded under its name.
    from airflow.utils.helpers import log_filename_template_renderer

    task_log = Path(conf.get_mandatory_value("logging", "base_log_folder")) / log_filename_template_renderer()(ti=ti)
    for path in list(task_log.parent.glob(f"{task_log.name}.trigger.*.log")):
        path.rename(f"{path}.{time.time_ns()}")
