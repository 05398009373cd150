"""One task for each key, on a server that has no such notion: tasks carry the key as a tag, and the oldest counts."""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime

from gridjobs.backends.tes.api import MAX_PAGE_SIZE, Api, Task
from gridjobs.backends.tes.render import KEY_TAG
from gridjobs.backends.tes.status import read_time, state_of, tags_of
from gridjobs.concurrency import each
from gridjobs.model.errors import GridError, JobNotFound

_FEW_KEYS = 4
_REMEMBERED = 10_000
_NEVER = datetime.max.replace(tzinfo=UTC)


def _seniority(task: Task) -> tuple[datetime, str]:
    return read_time(task.get("creation_time")) or _NEVER, task["id"]


async def cancel(api: Api, task_id: str) -> None:
    """Cancel a task. Funnel may answer with an error although it has done so; others do for one that has ended."""
    try:
        await api.cancel(task_id)
    except JobNotFound:
        return
    except GridError:
        task = await api.get(task_id, "MINIMAL")
        if task is not None and not state_of(task).ended:
            raise


class Keys:
    def __init__(self, api: Api) -> None:
        self._api = api
        # Our own new tasks by key, until a listing has shown them.
        self._unlisted: dict[str, str] = {}

    def created(self, token: str, task_id: str) -> None:
        self._unlisted[token] = task_id
        if len(self._unlisted) > _REMEMBERED:
            del self._unlisted[next(iter(self._unlisted))]

    async def settle(self, tokens: Collection[str]) -> dict[str, Task]:
        """Return the task of each key that has one, and cancel any younger twin that a race has left."""
        tasks = await self._tagged(set(tokens))
        unlisted = {token: self._unlisted[token] for token in tokens if token in self._unlisted}
        for token in (token for token, task_id in unlisted.items() if task_id in tasks):
            self._unlisted.pop(token, None)
        late = {token: task_id for token, task_id in unlisted.items() if task_id not in tasks}
        fetched = await each(lambda task_id: self._api.get(task_id, "BASIC"), late.values())
        everyone = [(tags_of(task)[KEY_TAG], task) for task in tasks.values()]
        everyone += [(token, task) for token, task in zip(late, fetched, strict=True) if task]
        oldest: dict[str, Task] = {}
        twins = []
        for token, task in sorted(everyone, key=lambda pair: _seniority(pair[1])):
            if oldest.setdefault(token, task) is not task and not state_of(task).ended:
                twins.append(task["id"])
        await each(lambda task_id: cancel(self._api, task_id), twins)
        return oldest

    async def _tagged(self, tokens: set[str]) -> dict[str, Task]:
        found: dict[str, Task] = {}

        async def scan(tags: dict[str, str], most_pages: int | None = None) -> bool:
            pages = 0
            async for page in self._api.pages(tags, MAX_PAGE_SIZE):
                # Funnel may cut a list down to ids and states, and a task that is missed here is started again.
                bare = [task["id"] for task in page if not task.get("executors")]
                for task in (*page, *await each(lambda task_id: self._api.get(task_id, "BASIC"), bare)):
                    if task and tags_of(task).get(KEY_TAG) in tokens:
                        found[task["id"]] = task
                pages += 1
                if pages == most_pages:
                    return False
            return True

        # One pass over all tasks serves many keys, unless the server's history makes it the longer way.
        if len(tokens) <= _FEW_KEYS or not await scan({}, max(len(tokens) // 16, 2)):
            await each(lambda token: scan({KEY_TAG: token}), tokens)
        return found
