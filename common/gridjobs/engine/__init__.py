"""The inner names that Airflow and Prefect may import. They are no promise to users.

Those here describe a task, and are quick to load while a DAG is parsed. Those in `running` carry it out.
"""

from gridjobs.backend import Settings, registry
from gridjobs.backend.registry import DEFAULT_PROFILE, DEFAULT_URL
from gridjobs.model import MAX_SCRIPT_BYTES, describe, digest, merge, parse_seconds, suggest
from gridjobs.model.file_names import as_pattern, by_row, output_places
from gridjobs.shipping.arguments import Arguments, discard
from gridjobs.shipping.calls import as_first_released, steady
from gridjobs.shipping.functions import Shipped, check_function, check_serializer
from gridjobs.shipping.source import Expression
from gridjobs.shipping.values import is_inline, plain, value_of
