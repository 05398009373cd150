"""The part of the contracts' interface that we use: calls, events, errors, and the records that come back."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from eth_abi.abi import decode, encode
from eth_abi.exceptions import DecodingError
from eth_abi.grammar import parse
from eth_utils.crypto import keccak

from gridjobs.backends.deepsquare.credits import show


@dataclass(frozen=True)
class Signature:
    """A function, an event or an error. Types are written as the ABI does, with commas between them."""

    name: str
    takes: str = ""
    gives: str = ""

    @cached_property
    def _hash(self) -> bytes:
        return keccak(text=f"{self.name}({self.takes})")

    @property
    def selector(self) -> bytes:
        return self._hash[:4]

    @property
    def topic(self) -> str:
        return f"0x{self._hash.hex()}"

    def encode(self, *values: Any) -> bytes:
        return self.selector + encode(_split(self.takes), values)

    def arguments(self, data: bytes) -> tuple[Any, ...]:
        return decode(_split(self.takes), data)

    def result(self, data: bytes) -> Any:
        # Anyone may put bytes that are not UTF-8 into a string on the chain, so strings are read as bytes.
        return decode([self.gives.replace("string", "bytes")], data)[0]


def _split(types: str) -> list[str]:
    return [part.to_type_str() for part in parse(f"({types})").components] if types else []


_LABEL = "(string,string)"
_DEFINITION = f"(uint64,uint64,uint64,uint64,string,uint8,{_LABEL}[],({_LABEL},bytes2)[])"
_COST = "(uint256,uint256,uint256,bool)"
_TIME = "(uint256,uint256,uint256,uint256,uint256,uint256)"
_JOB = f"(bytes32,uint8,address,address,{_DEFINITION},{_COST},{_TIME},bytes32,bool,string,int64)"
_PRICES = "(uint256,uint256,uint256)"
_PROVIDER = f"(address,(uint64,uint64[],uint64[],uint64[]),{_PRICES},{_LABEL}[],bool)"

# MetaScheduler
JOBS = Signature("jobs", gives="address")
CREDIT = Signature("credit", gives="address")
PROVIDER_MANAGER = Signature("providerManager", gives="address")
CONSTANTS = Signature("constants", gives="address")
IS_OPEN = Signature("enableRequestNewJob", gives="bool")
REQUEST_NEW_JOB = Signature("requestNewJob", f"{_DEFINITION},uint256,bytes32,bool", "bytes32")
CANCEL_JOB = Signature("cancelJob", "bytes32")
TOP_UP_JOB = Signature("topUpJob", "bytes32,uint256")
PANIC_JOB = Signature("panicJob", "bytes32,string")
NEW_JOB_EVENT = Signature("NewJobRequestEvent", "bytes32,address")
# JobRepository
GET_JOB = Signature("get", "bytes32", _JOB)
GET_BY_CUSTOMER = Signature("getByCustomer", "address", "bytes32[]")
# Constants
MINIMUM_AMOUNT = Signature("minimumAmount", gives="uint256")
# The credit token
BALANCE_OF = Signature("balanceOf", "address", "uint256")
ALLOWANCE = Signature("allowance", "address,address", "uint256")
APPROVE = Signature("approve", "address,uint256", "bool")
TRANSFER_EVENT = Signature("Transfer", "address,address,uint256")
# ProviderManager
GET_PROVIDER = Signature("getProvider", "address", _PROVIDER)
GET_PRICES = Signature("getProviderPrices", "address", _PRICES)
IS_SCHEDULABLE = Signature("isValidForScheduling", "address", "bool")
PROVIDER_EVENT = Signature("ProviderWaitingForApproval", "address")


class Phase(IntEnum):
    """A job's status on the chain."""

    PENDING = 0
    META_SCHEDULED = 1
    SCHEDULED = 2
    RUNNING = 3
    CANCELLED = 4
    FINISHED = 5
    FAILED = 6
    OUT_OF_CREDITS = 7
    PANICKED = 8


def phase_name(number: int) -> str:
    return Phase(number).name if number <= Phase.PANICKED else f"status {number}"


class Resources(NamedTuple):
    """What a job pays for, in the contract's order. GPUs count for the whole job, and memory is in MB."""

    gpus: int
    memory_per_cpu: int
    cpus_per_task: int
    tasks: int

    @property
    def cpus(self) -> int:
        return self.tasks * self.cpus_per_task


class Prices(NamedTuple):
    """For one minute of a GPU, a CPU and a MB."""

    gpu: int
    cpu: int
    memory: int

    def rate(self, wanted: Resources) -> int:
        return wanted.gpus * self.gpu + wanted.cpus * (self.cpu + wanted.memory_per_cpu * self.memory)


def text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


@dataclass(frozen=True, slots=True, kw_only=True)
class ChainJob:
    """A job's record. Times are Unix seconds, and `provider` is empty while it has none."""

    id: bytes
    phase: int
    customer: str
    provider: str
    resources: Resources
    locked: int
    final_cost: int
    pending_top_up: int
    delegated: bool
    submitted: int
    started: int
    ended: int
    name: str
    cancel_requested: bool
    last_error: str
    wait_status: int

    @property
    def is_over(self) -> bool:
        return Phase.CANCELLED <= self.phase <= Phase.PANICKED

    @classmethod
    def read(cls, record: tuple[Any, ...]) -> ChainJob:
        job_id, phase, customer, provider, definition, cost, time, name, cancel_requested, error, wait_status = record
        return cls(
            id=job_id,
            phase=phase,
            customer=customer.lower(),
            provider=provider.lower() if int(provider, 16) else "",
            resources=Resources(*definition[:4]),
            locked=cost[0],
            final_cost=cost[1],
            pending_top_up=cost[2],
            delegated=cost[3],
            submitted=time[0],
            started=time[1],
            ended=time[2],
            name=text(name),
            cancel_requested=cancel_requested,
            last_error=text(error),
            wait_status=wait_status,
        )


ERRORS = {
    Signature("InsufficientFunds", "uint256,uint256"): "{credits[0]} credits are below the minimum of {credits[1]}",
    Signature("InvalidJobDefinition"): "tasks, CPUs and memory must each be at least 1",
    Signature("NewJobRequestDisabled"): "this deployment takes no new jobs; it may have been replaced by another",
    Signature("CustomerOnly", "address,address"): "only the job's customer {1} may do this, and this key is {0}",
    Signature("JobHotStatusOnly", "uint8"): "the job has ended already ({phase[0]})",
    Signature("RunningScheduledStatusOnly", "uint8"): "the job is {phase[0]}, and must be SCHEDULED or RUNNING",
    Signature("MetaScheduledScheduledStatusOnly", "uint8"): "the job is {phase[0]}, not waiting at a provider",
    Signature("RunningColdStatusOnly", "uint8"): "{phase[0]} is neither RUNNING nor an end",
    Signature("InvalidTransition", "uint8,uint8"): "a job cannot go from {phase[0]} to {phase[1]}",
    Signature("SameStatusError"): "the job has this status already",
    Signature("InvalidJob"): "there is no such job",
    Signature("NoProvider"): "there is no such provider",
    Signature("JobProviderOnly", "address,address"): "only the job's provider {1} may do this, and this key is {0}",
    Signature("CustomerMetaSchedulerProviderOnly"): "only the job's customer, its provider or an operator may do this",
    Signature("ProviderNotJoined"): "the provider has not been approved",
    Signature("NoSpendingAuthority"): "the job's customer has not delegated spending",
    Signature("RemainingTimeAboveLimit", "uint256,uint256"): "the job has too much time left ({0}; the limit is {1})",
    Signature("AlreadyDone"): "this has been done already",
    Signature("ArrayLengthMismatch"): "the provider's lists of hardware differ in length",
    Signature("Banned"): "the provider is banned",
    Signature("InvalidNodesCount"): "the provider has no nodes",
    Signature("InvalidTotalCpus"): "the provider has no CPUs",
    Signature("InvalidTotalMem"): "the provider has no memory",
    Signature("WaitingApprovalOnly"): "the provider is not waiting for approval",
}
_BUILT_IN = {Signature("Error", "string"): "{0}", Signature("Panic", "uint256"): "the contract failed with code {0:#x}"}


def explain_revert(data: bytes) -> tuple[str, str]:
    """Return the name of the error in a revert's data, and its meaning in words."""
    for error, words in (ERRORS | _BUILT_IN).items():
        if data[:4] == error.selector:
            try:
                values = error.arguments(data[4:])
            except (DecodingError, ValueError, OverflowError):
                break
            numbers = [value for value in values if isinstance(value, int)]
            words = words.format(*values, credits=list(map(show, numbers)), phase=list(map(phase_name, numbers)))
            if words.startswith("AccessControl: account"):
                return "AccessControl", f"only the network's operators may do this ({words})"
            return error.name, words
    return "UnknownError", f"the contract answered 0x{data[:100].hex()}" if data else "the contract gave no reason"
