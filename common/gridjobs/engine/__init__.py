"""The inner names that Airflow and Prefect may import. They are no promise to users.

Those here describe a task, and are quick to load while a DAG is parsed. Those in `running` carry it out.
"""

from gridjobs.backend import Settings, registry
from gridjobs.backend.registry import DEFAULT_URL
from gridjobs.launch.function import check_function, function_spec, steady, value_of
from gridjobs.model import MAX_SCRIPT_BYTES, describe, digest, merge, parse_seconds, suggest
