"""Sends one account's transactions, so that none is made twice whatever other processes do with the same key.

The account's nonce is the lock. A round waits until nothing of the account's is unmined, asks each plan what it still
needs at that block, and signs with that block's nonce. If any other transaction gets in first, ours can never be
mined, and the plans are asked again. So a lost reply or a crash needs no notes: the chain shows what has been done.
"""

from __future__ import annotations

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from eth_account import Account
from eth_account.messages import encode_defunct
from eth_account.signers.local import LocalAccount
from eth_utils.address import to_checksum_address
from hexbytes import HexBytes

from gridjobs.backends.deepsquare import abi
from gridjobs.backends.deepsquare.credits import show
from gridjobs.backends.deepsquare.ledger import Ledger
from gridjobs.backends.deepsquare.node import NodeError, Read, required
from gridjobs.backends.deepsquare.settings import DeepSquareSettings
from gridjobs.concurrency import spawn
from gridjobs.model import format_seconds
from gridjobs.model.errors import AuthError, GridError, Rejected, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")
Receipt = dict[str, Any]
# A node holds only so many unmined transactions for one account.
_MOST_IN_A_ROUND = 32
_MOST_REVERTS = 3
# A caller gives up after this many times `mining_timeout` of losing the nonce to other processes.
_MOST_TIMEOUTS = 10


@dataclass(frozen=True, kw_only=True)
class Call:
    """A transaction that a plan needs, and the credits that it draws.

    Calls that wait together share a block by taking the next nonces. Only the first is sure that nothing comes between
    its plan and itself, so a call that could not be undone sets `first`.
    """

    to: str
    data: bytes
    credits: int = 0
    first: bool = False


Plan = Callable[[int], Awaitable[Call | None]]


@dataclass(eq=False)
class _Wish:
    plan: Plan
    deadline: float
    answer: asyncio.Future[Receipt | None] = field(default_factory=asyncio.Future)
    sent: bool = False
    reverts: int = 0
    # Why this round would refuse it. That holds only if the round has seen the account as it is.
    objection: Exception | None = None

    def grant(self, receipt: Receipt | None) -> None:
        if not self.answer.done():
            self.answer.set_result(receipt)

    def refuse(self, error: Exception) -> None:
        if isinstance(error, GridError):
            # Callers share errors, and only those whose transaction has left may have paid.
            error = type(error)(str(error), maybe_done=self.sent, retry_after=error.retry_after)
        if not self.answer.done():
            self.answer.set_exception(error)


@dataclass(eq=False)
class _Transaction:
    """One use of a nonce. It has several hashes once it has been signed again at a higher price."""

    wish: _Wish
    fields: dict[str, Any]
    is_approval: bool
    raw: bytes = b""
    hashes: list[str] = field(default_factory=list)


async def _pause(began: float) -> None:
    """Look again soon at first, then about once a second; at random, so that processes take turns."""
    await asyncio.sleep(min(0.02 + (time.monotonic() - began) / 4, 1) * random.uniform(0.5, 1.5))


class Wallet:
    def __init__(self, settings: DeepSquareSettings, ledger: Ledger) -> None:
        self._account: LocalAccount = Account.from_key(settings.private_key.get_secret_value())
        self.address = self._account.address.lower()
        self._timeout = settings.mining_timeout
        self._ledger = ledger
        self._node = ledger.node
        self._wishes: list[_Wish] = []
        self._server: asyncio.Task[None] | None = None
        self._overdue: Sequence[_Transaction] = ()

    async def sign_text(self, text: str) -> bytes:
        signed = await asyncio.to_thread(self._account.sign_message, encode_defunct(text=text))
        return bytes(signed.signature)

    async def funds(self, block: int | None = None) -> tuple[int, int]:
        """Return the account's credits, and how many of them the metascheduler may draw."""
        at = await self._ledger.deployment()
        balance = Read(at.credit, abi.BALANCE_OF, (self.address,))
        allowance = Read(at.credit, abi.ALLOWANCE, (self.address, at.scheduler))
        have, allowed = required(await self._node.read([balance, allowance], block))
        return have, allowed

    async def gas_balance(self) -> int:
        return await self._node.eth.get_balance(self._account.address)

    async def shortage(self, have: int, needed: int) -> GridError:
        if not have and not await self.gas_balance():
            return AuthError(f"The account {self.address} has neither credits nor gas on this chain; check private_key")
        return Rejected(f"The account {self.address} has {show(have)} credits, and {show(needed)} are needed")

    async def look(self, read: Callable[[int], Awaitable[T]]) -> T:
        """Return what `read` finds at a block that holds all that the account has sent so far."""
        while True:
            block, nonce = await self._settled()
            found = await read(block)
            if await self._counts(hex(block)) == [nonce]:
                return found

    async def _counts(self, *blocks: str) -> list[int]:
        """Return how many transactions the account has made by each of these blocks.

        A node that is mining may answer for one block with the next one's state, as anvil does. So whoever relies on a
        count asks for it again after its other reads.
        """
        counts = await self._node.batch([("eth_getTransactionCount", [self.address, at]) for at in blocks])
        return [int(count, 16) for count in required(counts)]

    async def _settled(self, *, idle: bool = False) -> tuple[int, int]:
        """Return a block that holds all that the account had sent by now, and its next nonce there.

        With `idle`, also wait for whatever is sent meanwhile.
        """
        began = time.monotonic()
        target, last, deadline = None, -1, began
        while True:
            block = await self._node.eth.block_number
            mined, sent = await self._counts(hex(block), "pending")
            target = sent if idle or target is None else min(target, sent)
            if mined >= target:
                return block, mined
            if mined > last:
                last, deadline = mined, time.monotonic() + self._timeout
                await self._push([own for own in self._overdue if mined <= own.fields["nonce"] < sent])
            if time.monotonic() > min(deadline, began + _MOST_TIMEOUTS * self._timeout):
                raise self._unmined(mined)
            await _pause(began)

    def _unmined(self, nonce: int) -> Unavailable:
        return Unavailable(
            f"The transaction with nonce {nonce} of account {self.address} is not mined after "
            f"{format_seconds(self._timeout)}; the chain has stalled, or its gas price is too low"
        )

    async def transact(self, plan: Plan) -> Receipt | None:
        """Make the call that `plan` returns for a block, and return its receipt; None once the plan returns None."""
        wish = _Wish(plan, time.monotonic() + _MOST_TIMEOUTS * self._timeout)
        self._wishes.append(wish)
        if self._server is None or self._server.done():
            self._server = spawn(self._serve(), shared=True)
        return await wish.answer

    def close(self) -> None:
        if self._server is not None:
            self._server.cancel()
        for wish in self._wishes:
            wish.refuse(Unavailable("The connection was closed"))

    async def _serve(self) -> None:
        while True:
            self._wishes = [wish for wish in self._wishes if not wish.answer.done()]
            if not self._wishes:
                return
            try:
                await self._round()
            except Exception as error:
                for wish in self._wishes:
                    wish.refuse(error)
            for wish in self._wishes:
                if time.monotonic() > wish.deadline:
                    wish.refuse(Unavailable(f"Other processes keep the account {self.address} busy"))

    async def _round(self) -> None:
        block, nonce = await self._settled(idle=True)
        wishes = [wish for wish in self._wishes if not wish.answer.done()][:_MOST_IN_A_ROUND]
        plans = await asyncio.gather(*(self._plan(wish, block) for wish in wishes))
        wanted = [(wish, call) for wish, call in zip(wishes, plans, strict=True) if call]
        chosen, is_approval = await self._choose(wanted, block)
        limits = await asyncio.gather(*(self._gas_limit(wish, call, block) for wish, call in chosen))
        if all(wish.answer.done() for wish in wishes):
            return
        at, price = await self._ledger.deployment(), await self._node.eth.gas_price
        if await self._counts(hex(block), "latest") != [nonce, nonce]:
            await _pause(time.monotonic())
            return
        for wish in wishes:
            if wish.objection:
                wish.refuse(wish.objection)
        accepted: list[_Transaction] = []
        for (wish, call), gas in zip(chosen, limits, strict=True):
            if wish.answer.done():
                continue
            fields = {"to": to_checksum_address(call.to), "data": call.data, "gas": gas, "chainId": at.chain_id}
            transaction = _Transaction(wish, fields | {"nonce": nonce + len(accepted)}, is_approval)
            await self._sign(transaction, price)
            # One at a time: a later nonce must not be on its way while an earlier one may go to someone else.
            if not await self._send(transaction):
                break
            accepted.append(transaction)
        await self._confirm(accepted)

    async def _plan(self, wish: _Wish, block: int) -> Call | None:
        wish.objection = None
        try:
            call = await wish.plan(block)
        except Exception as error:
            wish.objection = error
            return None
        if call is None:
            wish.grant(None)
        return call

    async def _choose(self, wanted: Sequence[tuple[_Wish, Call]], block: int) -> tuple[list[tuple[_Wish, Call]], bool]:
        """Return the calls that the allowance covers or, if there are none, the approval of just what all need."""
        balance, allowance = await self.funds(block) if any(call.credits for _, call in wanted) else (0, 0)
        chosen: list[tuple[_Wish, Call]] = []
        affordable: list[_Wish] = []
        needed = 0
        for wish, call in wanted:
            if call.credits > balance:
                wish.objection = await self.shortage(balance, call.credits)
            elif needed + call.credits <= balance:
                needed += call.credits
                affordable.append(wish)
                if call.credits <= allowance and not (chosen and call.first):
                    allowance -= call.credits
                    chosen.append((wish, call))
        if chosen or not affordable:
            return chosen, False
        at = await self._ledger.deployment()
        return [(affordable[0], Call(to=at.credit, data=abi.APPROVE.encode(at.scheduler, needed)))], True

    async def _gas_limit(self, wish: _Wish, call: Call, block: int) -> int:
        """Try the call out. A revert gives its reason only here: a receipt has none."""
        trial = {"from": self.address, "to": call.to, "data": f"0x{call.data.hex()}"}
        (gas,) = await self._node.batch([("eth_estimateGas", [trial, hex(block)])])
        if isinstance(gas, GridError):
            wish.objection = self._refusal(gas) if "insufficient funds" in str(gas).lower() else gas
            return 0
        # The job may move on meanwhile, which makes the call dearer. Unused gas is not charged.
        return int(gas, 16) * 3 // 2 + 50_000

    async def _sign(self, transaction: _Transaction, price: int) -> None:
        transaction.fields["gasPrice"] = price
        signed = await asyncio.to_thread(self._account.sign_transaction, transaction.fields)
        transaction.raw = bytes(signed.raw_transaction)
        transaction.hashes.append(signed.hash.to_0x_hex())

    async def _send(self, transaction: _Transaction) -> bool:
        """Say whether the node has taken the transaction."""
        wish, sent_before = transaction.wish, transaction.wish.sent
        wish.sent = sent_before or not transaction.is_approval
        try:
            await self._node.eth.send_raw_transaction(HexBytes(transaction.raw))
        except NodeError as error:
            # The wording differs between nodes, and "nonce too low" may be about this very transaction.
            count = ("eth_getTransactionCount", [self.address, "pending"])
            sent, known = required(await self._node.batch([count, ("eth_getTransactionByHash", transaction.hashes)]))
            if known:
                return True
            if int(sent, 16) <= transaction.fields["nonce"]:
                refusal = self._refusal(error)
                wish.sent = wish.sent if isinstance(refusal, Unavailable) else sent_before
                wish.refuse(refusal)
            return False
        return True

    def _refusal(self, error: GridError) -> GridError:
        if "insufficient funds" in str(error).lower():
            return Rejected(
                f"The account {self.address} has too little of the chain's own coin to pay for gas. {error}"
            )
        passing = re.search(r"nonce|underpriced|already|fee|full|limit|timeout|busy|try again", str(error), re.I)
        return error if passing else Rejected(f"The transaction was not taken. {error}")

    async def _confirm(self, waiting: Sequence[_Transaction]) -> None:
        began = pushed = time.monotonic()
        while waiting:
            hashes = [item for transaction in waiting for item in transaction.hashes]
            # A nonce that is used up with no receipt of ours ends the wait too: the next plan sees who used it.
            count = ("eth_getTransactionCount", [self.address, "latest"])
            asked = await self._node.batch([count, *(("eth_getTransactionReceipt", [item]) for item in hashes)])
            mined, *answers = required(asked)
            receipts = dict(zip(hashes, answers, strict=True))
            unmined = []
            for transaction in waiting:
                if receipt := next(filter(None, map(receipts.get, transaction.hashes)), None):
                    self._mined(transaction, receipt)
                elif transaction.fields["nonce"] >= int(mined, 16):
                    unmined.append(transaction)
            if not (waiting := unmined):
                return
            if time.monotonic() - began > self._timeout:
                self._overdue = waiting
                raise self._unmined(waiting[0].fields["nonce"])
            if time.monotonic() - pushed > self._timeout / 4:
                await self._push(waiting)
                pushed = time.monotonic()
            await _pause(began)

    def _mined(self, transaction: _Transaction, receipt: Receipt) -> None:
        wish = transaction.wish
        if int(receipt["status"], 16) != 1:
            # Something changed after the trial. The next round's trial says what.
            wish.reverts += 1
            if wish.reverts == _MOST_REVERTS:
                wish.refuse(Rejected(f"Transaction {receipt['transactionHash']} failed although its trial had passed"))
        elif not transaction.is_approval:
            wish.grant(receipt)

    async def _push(self, waiting: Sequence[_Transaction]) -> None:
        """Send the same calls under the same nonces again, in case they were dropped or gas has become dearer."""
        price = await self._node.eth.gas_price if waiting else 0
        for transaction in waiting:
            if price > (offered := transaction.fields["gasPrice"]):
                # Nodes replace a transaction only for a tenth more.
                await self._sign(transaction, max(price, offered * 9 // 8 + 1))
            try:
                await self._node.eth.send_raw_transaction(HexBytes(transaction.raw))
            except NodeError as error:
                log.debug("Transaction %s was not taken again: %s", transaction.hashes[-1], error)
