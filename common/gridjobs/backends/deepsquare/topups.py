"""Pays more for a job, by hand or as its time runs low. What has been paid is read from the chain each time."""

from __future__ import annotations

import hashlib
import logging
import time
from datetime import UTC, datetime, timedelta

from gridjobs.backends.deepsquare import abi
from gridjobs.backends.deepsquare.abi import ChainJob, Phase
from gridjobs.backends.deepsquare.credits import show, to_wei
from gridjobs.backends.deepsquare.ledger import Ledger
from gridjobs.backends.deepsquare.node import required, to_bytes
from gridjobs.backends.deepsquare.options import Options
from gridjobs.backends.deepsquare.providers import Providers
from gridjobs.backends.deepsquare.settings import DeepSquareSettings
from gridjobs.backends.deepsquare.wallet import Call, Wallet
from gridjobs.model import JobRef
from gridjobs.model.errors import Rejected, Unavailable

log = logging.getLogger(__name__)
_SOON = timedelta(minutes=1)
# Prices may change, and with them the time that is left.
_LONGEST_REST = 6 * 3600


def mark_of(token: str) -> bytes:
    """Return what follows a top-up's arguments, where the contract ignores it. Old payments carry it: never change."""
    return b"grid1" + hashlib.sha256(token.encode()).digest()[:16]


class TopUps:
    def __init__(self, settings: DeepSquareSettings, ledger: Ledger, wallet: Wallet, providers: Providers) -> None:
        self._settings = settings
        self._ledger = ledger
        self._wallet = wallet
        self._providers = providers

    def _call(self, job: ChainJob, amount: int, mark: bytes = b"") -> Call:
        data = abi.TOP_UP_JOB.encode(job.id, amount) + mark
        return Call(to=self._settings.contract, data=data, credits=amount, first=True)

    async def pay(self, ref: JobRef, amount: int, token: str) -> None:
        """Add credits to a job, unless a payment with this token has been made for it."""
        mark, ceiling = mark_of(token), self._settings.max_credits
        searched: int | None = None

        async def plan(block: int) -> Call | None:
            nonlocal searched
            job = await self._ledger.job(ref, block)
            if searched is None:
                searched = await self._ledger.node.block_before(job.submitted, block)
            if (paid := await self._paid(job, mark, min(searched, block), block)) is not None:
                if paid != amount:
                    raise Rejected(f"This key has already topped up job {ref.id}, by {show(paid)} credits")
                return None
            searched = max(searched, block)
            if job.phase not in (Phase.SCHEDULED, Phase.RUNNING):
                phase = abi.phase_name(job.phase)
                raise Rejected(f"Job {ref.id} is {phase}; only one that is SCHEDULED or RUNNING can be topped up")
            if ceiling and job.locked + amount > to_wei(ceiling):
                raise Rejected(
                    f"Job {ref.id} holds {show(job.locked)} credits, and {show(amount)} more would pass the "
                    f"connection's max_credits of {ceiling}"
                )
            return self._call(job, amount, mark)

        await self._wallet.transact(plan)

    async def _paid(self, job: ChainJob, mark: bytes, first: int, last: int) -> int | None:
        """A top-up has no event of its own, but it moves credits, and those events can be searched by payer."""
        node, at = self._ledger.node, await self._ledger.deployment()
        payer = f"0x{self._wallet.address[2:]:0>64}"
        events = await node.logs(at.credit, [abi.TRANSFER_EVENT.topic, payer], first, last)
        hashes = dict.fromkeys(event["transactionHash"] for event in events)
        for transaction in required(await node.batch([("eth_getTransactionByHash", [item]) for item in hashes])):
            if transaction is None:
                raise Unavailable("The node cannot show one of the account's payments, which may be this top-up")
            data = to_bytes(transaction["input"])
            if data.startswith(abi.TOP_UP_JOB.selector + job.id) and data.endswith(mark):
                return int(abi.TOP_UP_JOB.arguments(data[4 : -len(mark)])[1])
        return None

    async def keep_up(self, ref: JobRef, options: Options) -> datetime | None:
        """Top up while time is low and the budget lasts. Return when time will next be low, or None for never."""
        if not (options.budget and options.credits):
            # The task has been edited since it submitted the job.
            return None
        budget = to_wei(min(options.budget, self._settings.max_credits or options.budget))
        step, margin = to_wei(options.top_up or options.credits), options.top_up_before.total_seconds()
        again: datetime | None = None
        amount = 0

        async def plan(block: int) -> Call | None:
            nonlocal again, amount
            job, again = await self._ledger.job(ref, block), None
            if job.is_over or job.cancel_requested or job.locked >= budget:
                return None
            if job.phase != Phase.RUNNING:
                again = datetime.now(UTC) + _SOON
                return None
            if not (rate := await self._providers.rate_at(job.provider, job.resources, block)):
                return None
            # An idle chain makes no blocks, so its own time may be behind.
            now = max(time.time(), (await self._ledger.node.eth.get_block(block))["timestamp"])
            spare = job.started + job.locked // rate * 60 - margin - now
            if spare > 0:
                again = datetime.now(UTC) + timedelta(seconds=min(spare, _LONGEST_REST))
                return None
            # As many steps as end the shortage, in one payment, cut to whole minutes. A provider adds only those of
            # each top-up, so remainders would add up to time that we count on and the job does not have.
            missing = (int(-spare // 60) + 1) * rate
            amount = min(-(-missing // step) * step // rate * rate, budget - job.locked)
            return self._call(job, amount) if amount >= rate else None

        try:
            while await self._wallet.transact(plan):
                log.info("Topped up job %s by %s credits, within its budget of %s", ref.id, show(amount), show(budget))
        except Rejected as error:
            log.warning("Job %s is running out of credits and cannot be topped up: %s", ref.id, error)
            return datetime.now(UTC) + _SOON
        return again
