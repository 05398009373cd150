"""Tools for asyncio that know nothing of jobs: groups of tasks, the shared loop, and backing off."""
