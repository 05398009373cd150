"""The steps of `gridjobs doctor` on Kubernetes."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator

from gridjobs.backend import Check
from gridjobs.backends.kubernetes.api import Api
from gridjobs.backends.kubernetes.settings import KubernetesSettings
from gridjobs.concurrency import each

# The least role. The manual has the same.
NEEDS = {
    "jobs": ("create", "get", "list", "watch", "patch", "delete"),
    "pods": ("list", "watch"),
    "pods/log": ("get",),
    "secrets": ("create",),
    "services": ("create",),
    "events": ("list",),
}
_OLDEST = 29


async def diagnose(api: Api, settings: KubernetesSettings) -> AsyncIterator[Check]:
    async def may(verb: str, resource: str, namespace: str) -> bool:
        name, _, part = resource.partition("/")
        asked = {"verb": verb, "resource": name, "subresource": part, "namespace": namespace}
        body = {"spec": {"resourceAttributes": asked | {"group": "batch" if name == "jobs" else ""}}}
        review = await api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", body)
        return bool(review["status"]["allowed"])

    version = await api.call("GET", "/version")
    yield Check("reach", True, f"Kubernetes {version['gitVersion']}")
    if int(version["minor"].rstrip("+") or _OLDEST) < _OLDEST:
        yield Check("arrays", False, "one failed element would end the others", f"arrays need Kubernetes 1.{_OLDEST}")
    pairs = [(verb, resource) for resource, verbs in NEEDS.items() for verb in verbs]
    allowed = await each(lambda pair: may(*pair, api.namespace), pairs, 4)
    if lacking := [" ".join(pair) for pair, is_allowed in zip(pairs, allowed, strict=True) if not is_allowed]:
        detail = f"in the namespace {api.namespace}, the account cannot {', '.join(lacking)}"
        yield Check("role", False, detail, "bind it to the role in the manual's page on Kubernetes")
    else:
        yield Check("role", True, f"can run jobs in the namespace {api.namespace}")
    if not await may("list", "nodes", ""):
        yield Check("capacity", None, "the account cannot list nodes", "allow that, if you place jobs by capacity")
    if settings.files and settings.scratch:
        is_usable = await asyncio.to_thread(os.access, settings.scratch, os.W_OK)
        detail = f"{settings.scratch} is {'' if is_usable else 'not '}writable here"
        yield Check("files", is_usable, detail, "" if is_usable else "mount its volume here, at the same path")
