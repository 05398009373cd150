"""A placement decision, and the facts that it rests on."""

from __future__ import annotations

from dataclasses import dataclass

from gridjobs.model import PlainJson


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A cluster that could run the job. `None` is unknown, never zero.

    `room` is how many copies of the job its free resources hold now; `price` is one copy's price an hour.
    """

    name: str
    weight: float = 1
    room: int | None = None
    price: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan(PlainJson):
    """`assignments` maps a cluster to its replica count, and `rejected` to why it cannot take the job.

    `candidates` are in the order in which a refused replica tries them.
    """

    strategy: str
    assignments: dict[str, int]
    rejected: dict[str, str]
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        rows = [("cluster", "replicas", "room for", "price/h", "")]
        for item in self.candidates:
            room = "?" if item.room is None else str(item.room)
            price = "?" if item.price is None else f"{item.price:.4g}"
            rows.append((item.name, str(self.assignments.get(item.name, 0)), room, price, ""))
        rows += [(name, "-", "-", "-", reason) for name, reason in self.rejected.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
