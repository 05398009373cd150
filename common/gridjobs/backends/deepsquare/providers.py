"""Who offers machines, and at what price."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from gridjobs.backends.deepsquare import abi
from gridjobs.backends.deepsquare.abi import Prices, Resources
from gridjobs.backends.deepsquare.credits import from_wei
from gridjobs.backends.deepsquare.ledger import Ledger
from gridjobs.backends.deepsquare.node import Read, Reverted, required, to_bytes
from gridjobs.backends.deepsquare.options import Options
from gridjobs.model import Pool


@dataclass(frozen=True, kw_only=True)
class Provider:
    """`gpus`, `cpus` and `memory` (in MB) have one item for each node."""

    address: str
    gpus: tuple[int, ...]
    cpus: tuple[int, ...]
    memory: tuple[int, ...]
    prices: Prices
    labels: dict[str, str]

    @classmethod
    def read(cls, address: str, record: tuple[Any, ...]) -> Provider:
        _, (_, gpus, cpus, memory), prices, pairs, _ = record
        labels = {abi.text(key): abi.text(value) for key, value in pairs}
        return cls(address=address, gpus=gpus, cpus=cpus, memory=memory, prices=Prices(*prices), labels=labels)

    def suits(self, wanted: Resources, options: Options) -> bool:
        per_task = wanted.cpus_per_task * wanted.memory_per_cpu
        nodes = zip(self.cpus, self.memory, strict=False)
        room = sum(min(cpus // wanted.cpus_per_task, memory // per_task) for cpus, memory in nodes)
        return (
            room >= wanted.tasks
            and sum(self.gpus) >= wanted.gpus
            and options.uses.items() <= self.labels.items()
            and all(rule.holds(self.labels) for rule in options.affinity)
        )

    def pool(self) -> Pool:
        """The chain does not show what is free."""
        return Pool(
            partition=self.address,
            gpu_type=self.labels.get("gpu") if any(self.gpus) else None,
            nodes=len(self.cpus),
            cpus=sum(self.cpus),
            memory=sum(self.memory) * 2**20,
            gpus=sum(self.gpus),
            node_cpus=max(self.cpus, default=0),
            node_memory=max(self.memory, default=0) * 2**20,
            node_gpus=max(self.gpus, default=0),
            price_per_cpu_hour=float(from_wei(self.prices.cpu * 60)),
            price_per_gpu_hour=float(from_wei(self.prices.gpu * 60)),
        )


class Providers:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: tuple[float, list[Provider]] | None = None
        self._reading = asyncio.Lock()

    async def all(self, max_age: float = 0) -> list[Provider]:
        """Return the providers that may be given jobs."""
        async with self._reading:
            if self._known is None or time.monotonic() - self._known[0] >= max_age:
                providers = await self._read()
                self._known = (time.monotonic(), providers)
            return self._known[1]

    async def _read(self) -> list[Provider]:
        node, manager = self._ledger.node, (await self._ledger.deployment()).providers
        events = await node.logs(manager, [abi.PROVIDER_EVENT.topic], 0, await node.eth.block_number)
        addresses = list(dict.fromkeys(abi.PROVIDER_EVENT.arguments(to_bytes(e["data"]))[0].lower() for e in events))
        functions = (abi.IS_SCHEDULABLE, abi.GET_PROVIDER)
        answers = await node.read([Read(manager, what, (address,)) for address in addresses for what in functions])
        # One that has left, or was never approved, is refused as unknown.
        answers = required([None if isinstance(answer, Reverted) else answer for answer in answers])
        found = zip(addresses, answers[::2], answers[1::2], strict=True)
        return [Provider.read(address, record) for address, usable, record in found if usable and record]

    async def rates(self, wanted: Resources, options: Options, max_age: float = 0) -> list[tuple[int, str]]:
        """Return the price of a minute at each provider that could run the job, and its address; cheapest first."""
        return sorted((p.prices.rate(wanted), p.address) for p in await self.all(max_age) if p.suits(wanted, options))

    async def rate_at(self, address: str, wanted: Resources, block: int) -> int:
        read = Read((await self._ledger.deployment()).providers, abi.GET_PRICES, (address,))
        return Prices(*required(await self._ledger.node.read([read], block))[0]).rate(wanted)
