"""Lets Prefect's own cache see what travels with a function."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.utilities.hashing import hash_objects


@dataclass
class _WithCode(CachePolicy):
    policy: CachePolicy = field(default_factory=lambda: NO_CACHE)

    def compute_key(self, task_ctx: Any, inputs: Any, flow_parameters: Any, **kwargs: Any) -> str | None:
        key = self.policy.compute_key(task_ctx=task_ctx, inputs=inputs, flow_parameters=flow_parameters, **kwargs)
        # A function that takes nothing along keeps the key that Prefect gives it.
        return hash_objects(key, shipped_code) if key and (shipped_code := task_ctx.task.fn.shipped_code()) else key


def let_cache_see_the_code(task: Any) -> None:
    """The task's function is a `FunctionJob`'s stand-in."""
    policy = task.cache_policy
    if isinstance(policy, CachePolicy) and policy != NO_CACHE and not isinstance(policy, _WithCode):
        task.cache_policy = _WithCode(policy.key_storage, policy.isolation_level, policy.lock_manager, policy)
