"""What a backend is: its `interface`, its `settings`, and the `registry` that finds it by a URL's scheme."""

from gridjobs.backend.interface import (
    SCRIPTED_FIELDS,
    Backend,
    Capabilities,
    Check,
    Chunk,
    Control,
    Found,
    Packed,
    Shipment,
    Submission,
)
from gridjobs.backend.settings import Settings
