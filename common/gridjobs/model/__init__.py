"""What a job is. Nothing here does I/O."""

from gridjobs.model.array import format_indices, parse_indices
from gridjobs.model.capacity import Capacity, Estimate, Pool, same_card
from gridjobs.model.filters import COMMON_FILTERS, JobFilter
from gridjobs.model.handle import JobHandle, JobRef
from gridjobs.model.identity import (
    FINGERPRINT_LENGTH,
    TOKEN_LENGTH,
    digest,
    fingerprint_of,
    job_name,
    slug,
    split_job_name,
    token_of,
)
from gridjobs.model.outcome import Outcome
from gridjobs.model.spec import PROGRAM_FIELDS, Count, JobSpec, Word, merge
from gridjobs.model.status import Cause, ElementStatus, JobState, JobStatus, PlainJson, Usage
from gridjobs.model.units import (
    MAX_DURATION,
    DurationField,
    SecondsField,
    Size,
    SizeField,
    format_duration,
    format_seconds,
    parse_duration,
    parse_seconds,
    parse_size,
)
from gridjobs.model.validation import Checked, describe, suggest, validated
from gridjobs.model.values import MAX_SCRIPT_BYTES, MAX_VALUE_BYTES, as_source, as_text, as_variables, as_word
