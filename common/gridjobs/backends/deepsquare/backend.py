"""The DeepSquare backend."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Found, Submission
from gridjobs.backends.deepsquare import abi, document, sbatch
from gridjobs.backends.deepsquare.credits import from_wei, parse_credits, show, to_wei
from gridjobs.backends.deepsquare.ledger import Ledger, Marks, format_id, parse_id
from gridjobs.backends.deepsquare.logs import Logs
from gridjobs.backends.deepsquare.node import Node, Read, required, to_bytes
from gridjobs.backends.deepsquare.options import Options
from gridjobs.backends.deepsquare.providers import Providers
from gridjobs.backends.deepsquare.request import JobRequest, ref_of
from gridjobs.backends.deepsquare.settings import DeepSquareSettings, check_address
from gridjobs.backends.deepsquare.statuses import status_of
from gridjobs.backends.deepsquare.topups import TopUps
from gridjobs.backends.deepsquare.wallet import Call, Receipt, Wallet
from gridjobs.launch.closing import opening_line
from gridjobs.model import Capacity, Estimate, JobFilter, JobRef, JobSpec, JobStatus
from gridjobs.model.errors import GridError, InvalidSpec, JobNotFound, Rejected, Unavailable, Unsupported
from gridjobs.transport.http.client import HttpClient

log = logging.getLogger(__name__)
_PRICES_KEPT_FOR = 60
# What bash reports of a step that was ended by SIGKILL.
_KILLED = 137
_BY_LABEL = "choose providers by their labels, with the options `uses` and `affinity`"
_BY_DOCUMENT = "give `input` and `output` in the option `job`"
_WHY_NOT = {
    "secrets": "the sbatch service logs all that a job holds, and the provider can read it",
    "output": "set `logger` to the URL of grid-logger",
    "nodes": "give tasks; the provider spreads them over its nodes",
    "labels": _BY_LABEL,
    "gpu_type": _BY_LABEL,
    "partition": _BY_LABEL,
    "account": "the account of private_key pays",
    "inputs": _BY_DOCUMENT,
    "outputs": _BY_DOCUMENT,
}


class DeepSquareBackend(Backend[DeepSquareSettings]):
    # A transaction that is still on its way cannot land beside a new one: they compete for one nonce.
    settle_time = 1.0
    queue_timeout = sbatch.KEPT_FOR

    def __init__(self, settings: DeepSquareSettings) -> None:
        super().__init__(settings)
        self.capabilities = Capabilities(
            fields=SCRIPTED_FIELDS | {"image", "cpus", "memory", "gpus", "tasks", "time_limit"},
            actions=frozenset({"top_up", "panic", "estimate", "jobs", "history", "capacity"}),
            filters=frozenset({"user"}),
            why_not=_WHY_NOT,
            output=settings.logger is not None,
        )
        self._http = HttpClient(settings)
        self._node = Node(settings, self._http)
        self._ledger = Ledger(settings, self._node)
        self._sbatch = sbatch.Sbatch(settings.sbatch_url, self._http)
        self._providers = Providers(self._ledger)
        self._wallet = Wallet(settings, self._ledger)
        self._marks = Marks(self._ledger, self._wallet.address)
        self._top_ups = TopUps(settings, self._ledger, self._wallet, self._providers)
        self._logs = Logs(settings, self._wallet)

    def interpret(self, spec: JobSpec) -> JobSpec:
        given = spec.options.get(self.settings.backend_name, {}).get("job")
        return spec if given is None else document.lift(spec, given)

    def render(self, job: Submission) -> Any:
        return JobRequest.of(job, self.settings).shown()

    async def submit(self, job: Submission) -> JobRef:
        request = JobRequest.of(job, self.settings)
        try:
            await self._check_terms(request)
            await self._weigh_prices(request, job.spec)
        except GridError as error:
            # The credits may be short because this very job has just been paid for. Only a look rules that out.
            if isinstance(error, Rejected) and (found := await self._read_back(job)):
                return await self._take(job, found)
            raise type(error)(str(error), retry_after=error.retry_after) from None
        data = request.encode(await self._sbatch.store(request.document))

        existing: list[tuple[bytes, str]] = []

        async def plan(block: int) -> Call | None:
            existing[:] = (await self._marks.carrying([job.token], block))[job.token]
            return None if existing else Call(to=self.settings.contract, data=data, credits=request.credits)

        if receipt := await self._wallet.transact(plan):
            existing = [(self._id_in(receipt), job.fingerprint)]
        try:
            found = await self._read_back(job)
        except GridError as error:
            log.debug("The account's new jobs could not be read: %s", error)
            found = []
        return await self._take(job, found if found[1:] else existing)

    async def _read_back(self, job: Submission) -> list[tuple[bytes, str]]:
        return (await self._wallet.look(lambda block: self._marks.carrying([job.token], block)))[job.token]

    async def _take(self, job: Submission, found: Sequence[tuple[bytes, str]]) -> JobRef:
        await self._cancel_twins(found)
        job_id, fingerprint = found[0]
        if fingerprint != job.fingerprint:
            # It may be an earlier try's, which a refusal would orphan. The core looks again, and adopts or refuses it.
            raise Unavailable(f"Job {format_id(job_id)} has just taken this key, with another spec", maybe_done=True)
        return ref_of(job, job_id)

    async def _terms(self) -> tuple[bool, int]:
        """Return whether new jobs are taken, and the fewest credits that one must lock."""
        at = await self._ledger.deployment()
        reads = [Read(at.scheduler, abi.IS_OPEN), Read(at.constants, abi.MINIMUM_AMOUNT)]
        is_open, minimum = required(await self._node.read(reads))
        return is_open, minimum

    async def _check_terms(self, request: JobRequest) -> None:
        is_open, minimum = await self._terms()
        if not is_open:
            raise Rejected(f"The metascheduler at {self.settings.contract} takes no new jobs; it may be retired")
        if request.credits < minimum:
            raise Rejected(
                f"A job must lock at least {show(minimum)} credits, not {show(request.credits)}; "
                "what it does not use is refunded"
            )
        balance, allowance = await self._wallet.funds()
        if balance < request.credits:
            raise await self._wallet.shortage(balance, request.credits)
        if request.options.delegate and allowance <= request.credits:
            log.warning("Spending is delegated, but the account will have no allowance left for the operator to draw")

    async def _weigh_prices(self, request: JobRequest, spec: JobSpec) -> None:
        """Say what the credits will buy. The metascheduler does the matching, so ours is only advice."""
        try:
            rates = await self._providers.rates(request.resources, request.options, _PRICES_KEPT_FOR)
        except GridError as error:
            log.warning("The job's cost cannot be estimated: %s", error)
            return
        if not rates:
            log.warning("No provider seems to have the hardware and labels for this job; it may wait in vain")
            return
        low, high = rates[0][0], rates[-1][0]
        if request.credits < low:
            raise Rejected(f"{show(request.credits)} credits buy no minute: the cheapest provider asks {show(low)}")
        price = show(low) if low == high else f"{show(low)} to {show(high)}"
        log.info("Locking %s credits; this job costs %s a minute", show(request.credits), price)
        most = to_wei(request.options.budget) if request.options.budget else request.credits
        if (minutes := _minutes(spec)) and most < high * minutes:
            log.warning("%s credits may last only %d minutes, which is less than time_limit", show(most), most // high)

    async def _cancel_twins(self, found: Sequence[tuple[bytes, str]]) -> None:
        """Cancel all but the oldest of the jobs that carry one token.

        A node that drops one transaction of a round can hold a later one unseen, and mine it behind a retry's.
        """
        for twin in (format_id(job_id) for job_id, _ in found[1:]):
            try:
                if await self._cancel(JobRef(twin)):
                    log.warning("Job %s repeats job %s, and is cancelled", twin, format_id(found[0][0]))
            except Unavailable as error:
                # The core then looks for the key again, which leads back here.
                message = f"Job {twin} repeats job {format_id(found[0][0])}, and is not cancelled yet: {error}"
                raise Unavailable(message, maybe_done=True, retry_after=error.retry_after) from None
            except GridError as error:
                log.error("Job %s repeats job %s; cancel it by hand: %s", twin, format_id(found[0][0]), error)

    def _id_in(self, receipt: Receipt) -> bytes:
        for event in receipt["logs"]:
            if event["address"].lower() == self.settings.contract and event["topics"][:1] == [abi.NEW_JOB_EVENT.topic]:
                return bytes(abi.NEW_JOB_EVENT.arguments(to_bytes(event["data"]))[0])
        raise Unavailable(f"Transaction {receipt['transactionHash']} names no job", maybe_done=True)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        tokens, starts = [job.token for job in jobs], [job.since for job in jobs if job.since]
        since = min(starts) if len(starts) == len(jobs) else None
        # A job that is sent but not yet mined must not be missed.
        found = await self._wallet.look(lambda block: self._marks.carrying(tokens, block, history=True, since=since))
        for marked in found.values():
            await self._cancel_twins(marked)
        return {
            job.token: Found(ref_of(job, job_id), fingerprint)
            for job in jobs
            for job_id, fingerprint in found[job.token][:1]
        }

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        jobs = (await self._ledger.jobs(refs, tries=1)).items()
        return {ref: job if isinstance(job, GridError) else status_of(job, self.handle(ref)) for ref, job in jobs}

    async def attach(self, native_id: str) -> JobRef:
        if (job_id := parse_id(native_id)) is None:
            raise JobNotFound(f"{native_id!r:.100} is not a DeepSquare job id: a number, in decimal or after 0x")
        return JobRef(format_id(job_id))

    def is_safely_queued(self, status: JobStatus) -> bool:
        """A provider fetches the script as it claims the job."""
        return status.native.get("status") == "SCHEDULED"

    async def cancel(self, ref: JobRef) -> None:
        await self._cancel(ref)

    async def _cancel(self, ref: JobRef) -> bool:
        """Say whether there was anything left to cancel."""

        async def plan(block: int) -> Call | None:
            try:
                job = await self._ledger.job(ref, block)
            except JobNotFound:
                return None
            if job.is_over or job.cancel_requested:
                return None
            return Call(to=self.settings.contract, data=abi.CANCEL_JOB.encode(job.id))

        return await self._wallet.transact(plan) is not None

    async def panic(self, ref: JobRef, reason: str) -> None:
        async def plan(block: int) -> Call | None:
            job = await self._ledger.job(ref, block)
            return None if job.is_over else Call(to=self.settings.contract, data=abi.PANIC_JOB.encode(job.id, reason))

        await self._wallet.transact(plan)

    async def top_up(self, ref: JobRef, amount: Decimal, token: str) -> None:
        try:
            credits = to_wei(parse_credits(amount))
        except ValueError as error:
            raise InvalidSpec(f"Cannot top up: {error}") from None
        await self._top_ups.pay(ref, credits, token)

    def needs_upkeep(self, options: Mapping[str, Any]) -> bool:
        return options.get("budget") is not None

    async def upkeep(self, ref: JobRef, options: Mapping[str, Any]) -> datetime | None:
        return await self._top_ups.keep_up(ref, Options(**options))

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        return await self._logs.read((await self.attach(ref.id)).id, int(cursor or 0), ended=ended)

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes | None:
        if ref.get("out") == "none":
            return None
        lines, is_whole = await self._logs.marked((await self.attach(ref.id)).id)
        if not lines and is_whole and not ref.sealed:
            return None
        if not lines and not is_whole and ref.sealed is not False:
            # Another account's log reads as an empty one.
            customer = (await self._ledger.job(ref)).customer
            return b"" if customer.lower() == self._wallet.address.lower() else None
        codes = [line.partition(b" end] code=")[2].split(b" ")[0] for line in lines if b" end] code=" in line]
        if set(codes) == {b"0"} and len(codes) < int(ref.get("tasks", "1")):
            # The first rank's success says nothing of a rank on another node.
            return opening_line(ref.token).encode()
        return b"\n".join(lines)

    def is_scripts_code(self, ref: JobRef, code: int | None) -> bool:
        return code != _KILLED and not ref.get("copies")

    async def vouches_for(self, ref: JobRef, element: int | None) -> bool:
        # Slurm sets no exit code for a job whose node has died, and providers report that as FINISHED with 0.
        return False

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        try:
            customer = check_address(wanted.user or self._wallet.address)
        except ValueError as error:
            raise InvalidSpec(f"Invalid filter: user {error}") from None
        async for job in self._ledger.newest_first(await self._ledger.ids_of(customer), wanted.since):
            yield status_of(job, self.handle(JobRef(format_id(job.id))))

    async def origins(self, jobs: Sequence[JobStatus]) -> list[str]:
        raise Unsupported("DeepSquare's chain does not show a job's script, which says whose job it is")

    async def capacity(self) -> Capacity:
        return Capacity(tuple(provider.pool() for provider in await self._providers.all()))

    async def estimate(self, job: Submission) -> list[Estimate]:
        options, minutes = Options(**job.options), _minutes(job.spec)
        return [
            Estimate(
                provider=provider,
                price_per_minute=from_wei(rate),
                minutes=to_wei(options.credits) // rate if options.credits and rate else None,
                cost=from_wei(rate * minutes) if minutes else None,
            )
            for rate, provider in await self._providers.rates(document.resources_of(job.spec, options.job), options)
        ]

    async def diagnose(self) -> AsyncIterator[Check]:
        at = await self._ledger.deployment()
        is_open, minimum = await self._terms()
        state = "takes jobs" if is_open else "takes no new jobs"
        mend = "" if is_open else "Set `contract` to the current deployment."
        yield Check("contract", is_open, f"the metascheduler on chain {at.chain_id} {state}", mend)
        (credits, _), gas = await self._wallet.funds(), await self._wallet.gas_balance()
        funded = credits >= minimum and gas > 0
        detail = f"{self._wallet.address} has {show(credits)} credits and {show(gas)} for gas"
        yield Check("account", funded, detail, "" if funded else f"A job needs gas and {show(minimum)} credits.")
        await self._sbatch.check()
        yield Check("sbatch service", True, "it answers")
        providers = await self._providers.all()
        yield Check("providers", bool(providers), f"{len(providers)} may be given jobs")
        if self.settings.logger is None:
            yield Check("output", None, "output and results cannot be read", "Set `logger`.")
        else:
            await self._logs.connect()
            yield Check("output", True, "grid-logger answers")

    async def aclose(self) -> None:
        self._wallet.close()
        await self._logs.aclose()
        await self._http.aclose()


def _minutes(spec: JobSpec) -> int | None:
    return math.ceil(spec.time_limit.total_seconds() / 60) if spec.time_limit else None
