"""How replicas are shared out. Each strategy is a pure function, and ties go to the cluster that was listed first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

from gridjobs.model import digest, suggest
from gridjobs.model.errors import InvalidSpec, Rejected
from gridjobs.placement.plan import Candidate

UserStrategy = Callable[[Sequence[Candidate], int], Mapping[str, int]]
# The counts by name. Their order, zeros included, is the order of preference.
Shares = dict[str, int]


def _all_to_first(ranked: Sequence[Candidate], replicas: int) -> Shares:
    return {item.name: 0 if position else replicas for position, item in enumerate(ranked)}


def _freeness(item: Candidate, taken: int = 0) -> tuple[int, int]:
    """Sort key: known room first, then unknown room, then the clusters known to be full."""
    if item.room is None:
        return 1, taken
    return 0 if item.room > taken else 2, taken - item.room


def in_order(candidates: Sequence[Candidate], replicas: int, key: str) -> Shares:
    return _all_to_first(candidates, replicas)


def cheapest(candidates: Sequence[Candidate], replicas: int, key: str) -> Shares:
    return _all_to_first(sorted(candidates, key=lambda c: (c.price is None, c.price or 0, _freeness(c))), replicas)


def most_free(candidates: Sequence[Candidate], replicas: int, key: str) -> Shares:
    shares = {item.name: 0 for item in sorted(candidates, key=_freeness)}
    for _ in range(replicas):
        shares[min(candidates, key=lambda item: _freeness(item, shares[item.name])).name] += 1
    return shares


def weighted(candidates: Sequence[Candidate], replicas: int, key: str) -> Shares:
    """Between equal remainders, the greater weight wins."""
    weights = {c.name: Fraction(str(c.weight)) for c in sorted(candidates, key=lambda c: -c.weight) if c.weight}
    if not weights:
        raise Rejected("Every cluster that could run the job has weight 0")
    exact = {name: replicas * weight / sum(weights.values()) for name, weight in weights.items()}
    shares = {name: math.floor(share) for name, share in exact.items()}
    for name in sorted(exact, key=lambda name: shares[name] - exact[name])[: replicas - sum(shares.values())]:
        shares[name] += 1
    return shares


def random(candidates: Sequence[Candidate], replicas: int, key: str) -> Shares:
    # Drawn by digest, so that neither Python's version nor the order of the list changes the result.
    names = [item.name for item in candidates]
    draws = Counter(min(names, key=lambda name: digest(f"{key}\0{n}\0{name}", 16)) for n in range(replicas))
    return {name: draws[name] for name in sorted(names, key=lambda name: digest(f"{key}\0{0}\0{name}", 16))}


def replicate(candidates: Sequence[Candidate], replicas: int, key: str) -> Shares:
    return {item.name: replicas for item in candidates}


STRATEGIES = {each.__name__: each for each in (in_order, cheapest, most_free, weighted, random, replicate)}


def check_strategy(strategy: object) -> str | UserStrategy:
    if callable(strategy) or (isinstance(strategy, str) and strategy in STRATEGIES):
        return strategy
    raise InvalidSpec(f"No strategy is called {strategy!r}; {suggest(str(strategy), STRATEGIES)}")


def share_out(strategy: str | UserStrategy, candidates: Sequence[Candidate], replicas: int, key: str) -> Shares:
    if isinstance(strategy, str):
        return STRATEGIES[strategy](candidates, replicas, key)
    shares, names = strategy(list(candidates), replicas), [item.name for item in candidates]
    if not (
        isinstance(shares, Mapping)
        and all(name in names and isinstance(count, int) and count >= 0 for name, count in shares.items())
        and sum(shares.values()) == replicas
    ):
        raise InvalidSpec(f"The strategy must share {replicas} replicas among {names}, but returned {shares!r}")
    return dict(shares)
