"""A job as it goes to the sbatch service and onto the chain, checked as far as that needs no network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gridjobs.backend import Submission
from gridjobs.backends.deepsquare import abi, document
from gridjobs.backends.deepsquare.abi import Resources
from gridjobs.backends.deepsquare.credits import show, to_wei
from gridjobs.backends.deepsquare.ledger import format_id
from gridjobs.backends.deepsquare.options import Options
from gridjobs.backends.deepsquare.settings import DeepSquareSettings
from gridjobs.model import FINGERPRINT_LENGTH, TOKEN_LENGTH, JobRef, job_name
from gridjobs.model.errors import InvalidSpec

_NAME_BYTES = 32
# What DeepSquare's own command line sends for every job.
_STORAGE_TYPE = 0


def _short_name(job: Submission) -> str:
    room = _NAME_BYTES - TOKEN_LENGTH - FINGERPRINT_LENGTH - 1
    return (job.spec.name or "job").encode()[:room].decode(errors="ignore")


def ref_of(job: Submission, job_id: bytes) -> JobRef:
    """The reference keeps what the chain has no room for."""
    name, given = job.spec.name or "", document.read_document(job.options.get("job"))
    return JobRef(format_id(job_id)).having(
        name="" if name == _short_name(job) else name[:200],
        timed="1" if job.spec.time_limit else "",
        tasks=str(job.spec.tasks) if (job.spec.tasks or 1) > 1 else "",
        copies="1" if given.input or given.output else "",
        out="" if given.enableLogging else "none",
    )


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    name: str
    credits: int
    resources: Resources
    options: Options
    document: dict[str, Any]

    @classmethod
    def of(cls, job: Submission, settings: DeepSquareSettings) -> JobRequest:
        options, ceiling = Options(**job.options), settings.max_credits
        if options.credits is None:
            raise InvalidSpec("Name the credits to lock for the job: options={'deepsquare': {'credits': 100}}")
        for name, amount in (("credits", options.credits), ("budget", options.budget)):
            if amount and ceiling and amount > ceiling:
                raise InvalidSpec(f"{name} ({amount}) is above the connection's max_credits ({ceiling})")
        if options.delegate and ceiling:
            raise InvalidSpec("delegate lets the operator draw credits past the connection's max_credits; use budget")
        resources = document.resources_of(job.spec, options.job)
        if max(resources) >= 2**64:
            raise InvalidSpec("The job asks for more memory than the chain can count")
        return cls(
            name=job_name(_short_name(job), job.token, job.fingerprint),
            credits=to_wei(options.credits),
            resources=resources,
            options=options,
            document=document.build(job, options.job, resources),
        )

    def encode(self, location: str) -> bytes:
        """Return the call to `requestNewJob`, for a document that is stored at `location`."""
        affinity = [((rule.key, rule.value), rule.op.encode().ljust(2, b"\0")) for rule in self.options.affinity]
        definition = (*self.resources, location, _STORAGE_TYPE, list(self.options.uses.items()), affinity)
        name = self.name.encode().ljust(_NAME_BYTES, b"\0")
        return abi.REQUEST_NEW_JOB.encode(definition, self.credits, name, self.options.delegate)

    def shown(self) -> dict[str, Any]:
        return {
            "job": _masked(self.document),
            "name": self.name,
            "credits": show(self.credits),
            "uses": self.options.uses,
            "affinity": list(map(str, self.options.affinity)),
            "delegate": self.options.delegate,
        }


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        hidden = ("password", "secretAccessKey", "privateKey", "preSharedKey", "secret")
        return {name: "***" if name in hidden else _masked(item) for name, item in value.items()}
    return list(map(_masked, value)) if isinstance(value, list) else value
