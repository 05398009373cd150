"""Job ids and labels that Google accepts. Jobs outlive releases, so tests/golden/google_batch.json holds these fast."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping

from gridjobs.backend import Submission
from gridjobs.model import digest, job_name, slug

KEY_LABEL = "gridjobs-key"
SPEC_LABEL = "gridjobs-spec"
OWNER_LABEL = "gridjobs-owner"
# How the job runs: `script` (ours), `staged` (ours, and it copies files) or `native` (the user's own runnables).
KIND_LABEL = "gridjobs-kind"
# No id or label can hold the user's name as it was written.
INDICES_VARIABLE = "GRIDJOBS_INDICES"
NAME_VARIABLE = "GRIDJOBS_NAME"
ORIGIN_VARIABLE = "GRIDJOBS_ORIGIN"
JOB_ID = re.compile(r"[a-z](?:[a-z0-9-]{0,61}[a-z0-9])?")
_RESERVED = ("goog-", "google-", "gridjobs-")


def job_id(job: Submission) -> str:
    """Return the id for a key. It leaves the spec's mark out, so that Google itself refuses a second job."""
    return job_name(job.spec.name or "job", job.token, "", length=63, strict=True)


def label_value(text: str) -> str:
    """Return legal text as it is, and a distinct legal form of any other."""
    legal = all(char in "_-" or unicodedata.category(char) in ("Ll", "Lo", "Nd") for char in text)
    return text if legal and len(text) <= 63 and len(text.encode()) <= 128 else slug(text, 63, "_-")


def label_key(text: str) -> str:
    key = label_value(text)
    return key if key[:1].isalpha() and not key.startswith(_RESERVED) else f"x-{slug(text, 54, '_-')}-{digest(text, 6)}"


def legal_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {label_key(name): label_value(value) for name, value in labels.items()}
