"""Takes jobs out of the queue: those that are cancelled, with their twins, and those that are parked for good."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence

from gridjobs.concurrency import Batcher, each
from gridjobs.families.batch.notes import Notes
from gridjobs.families.batch.records import Record, by_cluster, by_task, lookup_id, well_formed
from gridjobs.families.batch.scheduler import AnyScheduler
from gridjobs.families.batch.seals import KeyFolder
from gridjobs.families.batch.twins import Twins
from gridjobs.model import JobRef
from gridjobs.model.errors import GridError, Rejected


class Cancels:
    """`folder_of` returns a key's folder, if we may write in that."""

    def __init__(
        self,
        scheduler: AnyScheduler,
        twins: Twins,
        folder_of: Callable[[JobRef], KeyFolder | None],
        notes: Notes | None,
    ) -> None:
        self._scheduler = scheduler
        self._twins = twins
        self._folder_of = folder_of
        self._notes = notes
        self._batcher: Batcher[JobRef, Mapping[str, GridError]] = Batcher(self._cancel_all)

    async def cancel(self, ref: JobRef) -> None:
        if error := (await self._batcher.ask([ref])).get(ref.id):
            raise error

    async def remove_parked(self, ref: JobRef, records: Mapping[int | None, Record]) -> None:
        """The note keeps the reason, and the claim keeps the key taken."""
        parked = {task: record for task, record in records.items() if record.parked}
        if not (parked and ref.token):
            return
        if self._notes:
            for task, record in parked.items():
                await self._notes.write(ref, "parked", record, task)
        if folder := self._folder_of(ref):
            await folder.bar(ref.id)
        ids = [ref.id if task is None else f"{ref.id}_{task}" for task in parked]
        await self._scheduler.cancel(ids, ref.get("cluster"))

    async def _send(self, present: Mapping[JobRef, list[Record]], cluster: str) -> Mapping[str, GridError]:
        """The notes come first, as the answer may be lost."""
        ids = list(dict.fromkeys(ref.id for ref in present))
        if (notes := self._notes) is None:
            return await self._scheduler.cancel(ids, cluster)

        async def note(ref: JobRef) -> tuple[str, str]:
            task = ref.id.partition("_")[2]
            return ref.id, await notes.write(ref, "cancel", present[ref][0], int(task) if task else None)

        paths = dict(await each(note, present, 8))
        try:
            refusals = await self._scheduler.cancel(ids, cluster)
        except Rejected as error:
            refusals = dict.fromkeys(ids, error)
        await each(notes.take_back, [paths[job_id] for job_id in refusals if job_id in paths], 8)
        return refusals

    async def present(self, refs: Sequence[JobRef], cluster: str) -> dict[JobRef, list[Record]]:
        """Keep the jobs that the controller has. By now, an old handle's id may be somebody else's."""
        refs = well_formed(refs, self._scheduler.id_pattern)
        current = await self._scheduler.current(set(map(lookup_id, refs)), cluster) if refs else {}
        found = ((ref, by_task(ref, current.get(lookup_id(ref), ()))) for ref in refs)
        return {ref: list(records.values()) for ref, records in found if records}

    async def _cancel_all(self, refs: list[JobRef]) -> Mapping[str, GridError]:
        refusals: dict[str, GridError] = {}
        for cluster, group in by_cluster(refs).items():
            present = await self.present(group, cluster)
            if present:
                refusals |= await self._send(present, cluster)
            if keyed := [ref for ref in group if ref.token and ref.sealed is not False and ref.id not in refusals]:
                with contextlib.suppress(Rejected):
                    await self._cancel_twins(keyed, present, cluster)
        return refusals

    async def _cancel_twins(self, refs: list[JobRef], present: Mapping[JobRef, list[Record]], cluster: str) -> None:
        """The key is barred before the queue is listed, so a twin is either seen or too late to win."""
        unstarted = [ref for ref in refs if ref in present and not any(record.nodes for record in present[ref])]
        folders = {ref.id: folder for ref in unstarted if (folder := self._folder_of(ref))}
        await each(lambda job_id: folders[job_id].bar(job_id), folders, 8)
        names = {record.name for ref in refs for record in present.get(ref, ())}
        ids = (
            {record.job_id for record in await self._scheduler.named(cluster) if record.name in names}
            if names
            else set()
        )
        if gone := [ref for ref in well_formed(refs, self._scheduler.id_pattern) if ref not in present]:
            # Its key may have become free and be another job's, so only the twin that it lost to is cancelled.
            await self._twins.status(gone)
            ids |= {winner.id for winner in await self.present(list(map(self._twins.winner, gone)), cluster)}
        if ids := ids - {ref.id for ref in present}:
            await self._scheduler.cancel(sorted(ids), cluster)
