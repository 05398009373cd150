"""Tools for asyncio that know nothing of jobs: groups of tasks, the shared loop, and backing off."""

from gridjobs.concurrency.backoff import Backoff
from gridjobs.concurrency.loop import block_on, on_shared_loop
from gridjobs.concurrency.tasks import Batcher, each, finish, first_of, forever, spawn
