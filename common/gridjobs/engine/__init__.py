"""The inner names that Airflow and Prefect may import. They are no promise to users.

Those here describe a task, and are quick to load while a DAG is parsed. Those in `running` carry it out.
"""

from gridjobs.backend import registry
from gridjobs.backend.registry import DEFAULT_URL
from gridjobs.backend.settings import Settings
from gridjobs.launch.function import check_function, function_spec, steady, value_of
from gridjobs.model.identity import digest
from gridjobs.model.spec import merge
from gridjobs.model.units import parse_seconds
from gridjobs.model.validation import describe, suggest
from gridjobs.model.values import MAX_SCRIPT_BYTES
