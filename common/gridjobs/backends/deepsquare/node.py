"""JSON-RPC to the chain's node: web3's client over our own HTTP client, and batches with an answer for each item."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from eth_abi.exceptions import DecodingError
from web3 import AsyncWeb3
from web3.providers.async_base import AsyncJSONBaseProvider
from web3.types import RPCEndpoint, RPCResponse

from gridjobs.backends.deepsquare.abi import Signature, explain_revert
from gridjobs.backends.deepsquare.settings import DeepSquareSettings
from gridjobs.concurrency import Backoff
from gridjobs.model.errors import GridError, InvalidSettings, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, read_json

T = TypeVar("T")
Request = tuple[str, Sequence[Any]]
# Nodes commonly allow 1,000 calls in a batch and 2,048 blocks in a search of the logs.
_LARGEST_BATCH = 500
_LOG_WINDOW = 2000
_MOST_WINDOWS = 5000


class Reverted(Rejected):
    """A contract refused a call. `name` is its name for the error."""

    name = ""


class NodeError(Unavailable):
    """The node answered with an error of its own. Nodes word these as they like, and most of them pass."""


class Read(NamedTuple):
    """One call to a contract that changes nothing."""

    address: str
    function: Signature
    values: tuple[Any, ...] = ()


def to_bytes(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("0x"))


def required(answers: Sequence[T | GridError]) -> list[T]:
    """Return a batch's answers, or raise the first error among them."""
    for answer in answers:
        if isinstance(answer, GridError):
            raise answer
    return [answer for answer in answers if not isinstance(answer, GridError)]


def _answer(reply: Any) -> Any:
    if not isinstance(reply, dict) or not (reply.get("error") or "result" in reply):
        return Unavailable("The node left a call unanswered")
    if not (error := reply.get("error")):
        return reply["result"]
    message, data = (error.get("message"), error.get("data")) if isinstance(error, dict) else (error, None)
    if "revert" not in f"{message} {data}".lower():
        return NodeError(f"The node answered: {message!s:.300}")
    found = re.search(r"0x(?:[0-9a-fA-F]{2})*", str(data))
    name, words = explain_revert(to_bytes(found[0]) if found else b"")
    reverted = Reverted(f"DeepSquare refused with {name}: {words}")
    reverted.name = name
    return reverted


def _is_a_blip(error: BaseException) -> bool:
    return isinstance(error, Unavailable) and error.retry_after is None


class Node(AsyncJSONBaseProvider):
    """`eth` makes single calls and raises our errors.

    A payment takes a dozen requests and each is safe to repeat, so a lost one is sent again here: starting all over
    would rarely get through on a bad line. Outages are still the core's to ride out.
    """

    def __init__(self, settings: DeepSquareSettings, http: HttpClient) -> None:
        super().__init__()
        self._url = settings.base_url
        self._http = http
        self._batch_size = _LARGEST_BATCH
        self.eth = AsyncWeb3(self, middleware=[]).eth

    async def _post(self, body: bytes, tries: int = 4) -> Any:
        return await Backoff(0.1).retry(
            lambda: self._post_once(body), when=_is_a_blip, give_up=lambda failures, _: failures >= tries
        )

    async def _post_once(self, body: bytes) -> Any:
        reply = await self._http.send("POST", self._url, content=body, headers={"Content-Type": "application/json"})
        try:
            return read_json(reply)
        except JobNotFound as error:
            raise InvalidSettings(f"The URL is not a JSON-RPC endpoint: {error}") from None

    async def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        reply: RPCResponse = await self._post(self.encode_rpc_request(method, params))
        required([_answer(reply)])
        return reply

    async def batch(self, requests: Sequence[Request], *, tries: int = 4) -> list[Any]:
        """Return the result of each request, or the error that it met."""
        answers: list[Any] = []
        while part := requests[len(answers) : len(answers) + self._batch_size]:
            calls = [self.form_request(RPCEndpoint(method), params) for method, params in part]
            replies = await self._post(self.encode_batch_request_dicts(calls), tries)
            replies = replies if isinstance(replies, list) else [replies]
            if len(replies) < len(part):
                refusal = _answer(replies[0]) if replies else None
                if len(part) > 1 and isinstance(refusal, NodeError) and "batch" in str(refusal).lower():
                    self._batch_size = len(part) // 2
                    continue
                if isinstance(refusal, GridError) and len(replies) == 1:
                    raise Unavailable(str(refusal))
            by_id = {reply.get("id"): reply for reply in replies if isinstance(reply, dict)}
            answers += [_answer(by_id.get(call["id"])) for call in calls]
        return answers

    async def read(self, reads: Sequence[Read], block: int | None = None, *, tries: int = 4) -> list[Any]:
        """Return what each call gives at a block, by default the newest, or the error that it met."""
        at = "latest" if block is None else hex(block)
        requests = [
            ("eth_call", [{"to": read.address, "data": f"0x{read.function.encode(*read.values).hex()}"}, at])
            for read in reads
        ]
        answers = await self.batch(requests, tries=tries)
        return await asyncio.to_thread(lambda: list(map(_decoded, reads, answers)))

    async def logs(self, address: str, topics: Sequence[str], first: int, last: int) -> list[dict[str, Any]]:
        """Return a contract's events in a range of blocks, searching in pieces if the node limits the range."""

        def search(start: int, end: int) -> Request:
            wanted = {"address": address, "topics": topics, "fromBlock": hex(start), "toBlock": hex(min(end, last))}
            return "eth_getLogs", [wanted]

        answers = await self.batch([search(first, last)])
        starts = range(first, last + 1, _LOG_WINDOW)
        if isinstance(answers[0], NodeError) and 1 < len(starts) <= _MOST_WINDOWS:
            answers = await self.batch([search(start, start + _LOG_WINDOW - 1) for start in starts])
        return [event for events in required(answers) for event in events]

    async def block_before(self, moment: int, newest: int) -> int:
        """Return the last block that is older than a Unix time, or the first block."""
        low, high = 0, newest
        while low < high:
            middle = (low + high + 1) // 2
            (header,) = required(await self.batch([("eth_getBlockByNumber", [hex(middle), False])]))
            if header is None:
                raise Unavailable(f"The node does not have block {middle}")
            low, high = (middle, high) if int(header["timestamp"], 16) < moment else (low, middle - 1)
        return low


def _decoded(read: Read, answer: Any) -> Any:
    if isinstance(answer, GridError):
        return answer
    try:
        return read.function.result(to_bytes(answer))
    except (DecodingError, ValueError, OverflowError, AttributeError):
        return InvalidSettings(
            f"{read.address} does not answer {read.function.name}() as DeepSquare's contracts of version 1.2 do; "
            "check `contract`, and that the URL leads to the right chain"
        )
