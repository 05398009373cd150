"""The path by which backends outside this distribution know `gridjobs.backend.settings`."""

from gridjobs.backend.settings import JsonObject, Settings

__all__ = ["JsonObject", "Settings"]
