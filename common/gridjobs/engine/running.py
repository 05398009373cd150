"""The inner names with which an engine carries out a task."""

import contextlib
import importlib

from gridjobs.client.inner import ClusterClient
from gridjobs.client.output import last_lines_of
from gridjobs.client.shipper import project_digest
from gridjobs.client.submitter import resolve
from gridjobs.client.surveys import Bookmark, jobs_with_origins, newly_ended
from gridjobs.client.targets import (
    HasClient,
    client_of,
    is_profile,
    named,
    opened,
    replaceable,
    settings_for,
    stored_settings,
    url_of,
)
from gridjobs.concurrency import Backoff, Batcher, block_on, each, finish, first_of, forever, on_shared_loop, spawn
from gridjobs.lifecycle.elements import Elements, done_of, options_for_calls
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import JobEntry, MemoryStore, Record, RecordStore, Store, Turn, check_version, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import account_of, drive, observe
from gridjobs.lifecycle.steps import Done, News, Wait, Watched
from gridjobs.lifecycle.stopping import cancel_task
from gridjobs.lifecycle.waiting import Reconnect, cancel_watched, watch
from gridjobs.lifecycle.wording import happened, usage_summary
from gridjobs.placement.planner import specs_by_cluster
from gridjobs.transport.hosts.notes import share_notes_on_hosts
from gridjobs.transport.hosts.settings import SshAddress


def load_ahead() -> None:
    """For a process that forks a child for each step: import what is light enough to keep, and most tasks need."""
    for name in ("gridjobs.families.batch.backend", "gridjobs.transport.hosts.ssh"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
