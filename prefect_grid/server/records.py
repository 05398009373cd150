"""What we keep on the Prefect server: one artifact for each task, under its flow run.

The artifacts have no key, as each key would become an entry on Prefect's Artifacts page.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any
from uuid import UUID

import httpx
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId, ArtifactFilterType
from prefect.client.schemas.sorting import ArtifactSort
from pydantic import BaseModel, Field

from gridjobs.engine.running import JobEntry, Record, check_version
from prefect_grid.server.api import BRIEFLY, Server

VERSION = 1
TASK = "gridjobs-task"
WORKER = "gridjobs-worker"
_PAGE = "gridjobs-page"
_DESCRIPTION = "How gridjobs finds this run's job again. Without it, a retry starts a second job."
_PROGRESS_SECONDS = 30


class Contents(BaseModel):
    """An artifact's data. `record` is the life cycle's, and `progress` its place in the output."""

    version: int
    slot: str
    # Rises with each save. A create that was sent twice leaves two artifacts, and the later save marks the real one.
    revision: int = 0
    # These tell records of one name apart; see `Wish`. `known_as` is the name of one whose slot has an older one.
    known_as: str | None = None
    variant: str | None = None
    owner: str | None = None
    # The name, variant and owner of each call in a pack.
    members: list[tuple[str, str | None, str | None]] = Field(default=[])
    clusters: dict[str, dict[str, Any]] = Field(default={})
    record: dict[str, Any] | None = None
    progress: dict[str, Any] | None = None
    # The ids of the artifacts that show this task's jobs.
    shown: dict[str, UUID] = Field(default={})
    # Whether the task waits for its job, which so has no reason to outlive it.
    awaited: bool = False
    # What the flow run has given up its process for.
    deferred: dict[str, Any] | None = None
    # The name of the worker that watches this job.
    worker: str | None = None


class Document:
    """The life cycle's `RecordStore`. A task outside any flow run has one that stays in memory."""

    def __init__(self, server: Server, flow_run_id: UUID | None, kind: str, contents: Contents) -> None:
        self.contents = contents
        self.progress = _Progress(self)
        # Set when the task is being stopped: a server that is down must not keep its job alive, or the process.
        self.hurry = asyncio.Event()
        self.server = server
        self._flow_run_id = flow_run_id
        self._kind = kind
        self.id: UUID | None = None
        self._written = self._data()
        self.written_at = time.monotonic()
        self._writing = asyncio.Lock()
        self._pages: dict[str, dict[str, Any] | None] = {}

    @classmethod
    def new(cls, server: Server, flow_run_id: UUID | None, kind: str, slot: str) -> Document:
        return cls(server, flow_run_id, kind, Contents(version=VERSION, slot=slot))

    @classmethod
    async def all_of(cls, server: Server, flow_run_id: UUID, kind: str) -> dict[str, Document]:
        """Return a flow run's documents by slot."""
        wanted = ArtifactFilter(
            flow_run_id=ArtifactFilterFlowRunId(any_=[flow_run_id]), type=ArtifactFilterType(any_=[kind])
        )
        artifacts = await server.pages(
            lambda client, offset: client.read_artifacts(
                artifact_filter=wanted, offset=offset, sort=ArtifactSort.ID_DESC
            )
        )
        documents = []
        for artifact in artifacts:
            data: Any = artifact.data
            check_version(data, VERSION, "record")
            documents.append(cls(server, flow_run_id, kind, Contents.model_validate(data)))
            documents[-1].id = artifact.id
        documents.sort(key=lambda document: document.contents.revision)
        return {document.contents.slot: document for document in documents}

    async def load(self) -> dict[str, Any] | None:
        return self.contents.record

    async def save(self, data: dict[str, Any]) -> None:
        self.contents.record = data
        await self.write()

    async def load_pages(self, names: Sequence[str]) -> list[dict[str, Any] | None]:
        if self._flow_run_id and not self._pages.keys() >= set(names):
            stored = await self.all_of(self.server, self._flow_run_id, _PAGE)
            self._pages |= {name: stored[name].contents.record for name in names if name in stored}
        return [self._pages.get(name) for name in names]

    async def save_page(self, name: str, data: dict[str, Any]) -> None:
        await self.new(self.server, self._flow_run_id, _PAGE, name).save(data)
        self._pages[name] = data

    @property
    def is_open(self) -> bool:
        return any(not job.get("closed") for job in (self.contents.record or {}).get("jobs", ()))

    @property
    def live(self) -> list[JobEntry]:
        """The jobs that have not been seen to end."""
        record = self.contents.record
        return [job for job in Record.from_dict(record).open if not job.ended] if record else []

    @property
    def unstopped(self) -> list[JobEntry]:
        """The live jobs that nobody has set out to cancel."""
        return [job for job in self.live if not job.stop]

    def _data(self) -> dict[str, Any]:
        return self.contents.model_dump(mode="json", exclude_defaults=True)

    async def write(self, patience: float | None = None) -> None:
        async with self._writing:
            if self._flow_run_id is None or self.contents.record is None or self._data() == self._written:
                return
            self.contents.revision += 1
            data, known, self.written_at = self._data(), self.id, time.monotonic()
            if known is None:
                new = ArtifactCreate(
                    type=self._kind, data=data, description=_DESCRIPTION, flow_run_id=self._flow_run_id
                )
                self.id = (await self.server.call(lambda client: client.create_artifact(new), patience, self.hurry)).id
            else:
                # The client's own method would also send all of the data as an event.
                path: Any = {"path_params": {"id": known}, "json": {"data": data}}
                await self.server.call(
                    lambda client: client.request("PATCH", "/artifacts/{id}", **path), patience, self.hurry
                )
            self._written = data

    async def write_if_possible(self) -> None:
        """Save what is only nice to have."""
        with contextlib.suppress(httpx.HTTPError):
            await self.write(BRIEFLY)


class _Progress:
    """Saved along with the record and otherwise seldom, as a call for each line of output would flood the server."""

    def __init__(self, document: Document) -> None:
        self._document = document

    async def load(self) -> dict[str, Any] | None:
        return self._document.contents.progress

    async def save(self, data: dict[str, Any]) -> None:
        self._document.contents.progress = data
        if time.monotonic() - self._document.written_at > _PROGRESS_SECONDS and not self._document.server.is_busy:
            await self._document.write_if_possible()
