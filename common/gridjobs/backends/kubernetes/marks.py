"""The names and marks of our Jobs, which outlive releases: tests/golden/kubernetes.json holds them fast."""

from __future__ import annotations

from typing import Any

Object = dict[str, Any]
# The name holds the key alone, so the server itself refuses a second Job under that key.
PREFIX = "gridjobs-"
CONTAINER = "job"
KEY = "gridjobs/key"
NAME = "gridjobs/name"
FINGERPRINT = "gridjobs/fingerprint"
ORIGIN = "gridjobs/origin"
INDICES = "gridjobs/indices"
NODES = "gridjobs/nodes"
FOLDER = "gridjobs/folder"
CANCELLED = "gridjobs/cancelled"
# On a Job that waits for its Secrets or its Service. It cannot start, and counts as not there.
UNFINISHED = "gridjobs/unfinished"
QUEUE = "kueue.x-k8s.io/queue-name"
INDEX = "batch.kubernetes.io/job-completion-index"
# What a job's termination message starts with.
REPORT = "gridjobs1"


def annotation(item: Object, name: str) -> str:
    return str(item["metadata"].get("annotations", {}).get(name, ""))


def token_of(job: Object) -> str:
    return str(job["metadata"].get("labels", {}).get(KEY, ""))


def condition(item: Object, *kinds: str) -> Object | None:
    """Others come before the one that counts, so it is looked for by its type."""
    conditions = item.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] in kinds and each["status"] == "True"), None)
