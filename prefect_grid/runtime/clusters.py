"""From a task's `on` to its clusters, and to addresses by which another process finds them again."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prefect.exceptions import ObjectNotFound

from gridjobs.backend import registry
from gridjobs.client.blocking import BlockingCluster
from gridjobs.client.cluster import Cluster, connect
from gridjobs.model.errors import InvalidSettings
from gridjobs.model.validation import suggest
from gridjobs.placement.planner import opened
from prefect_grid.blocks import BLOCKS, ClusterBlock, given_settings
from prefect_grid.server.api import Server

ClusterOrBlock = str | ClusterBlock | Cluster | BlockingCluster
ClustersOrBlocks = ClusterOrBlock | Sequence[ClusterOrBlock] | Mapping[str, ClusterOrBlock]


@dataclass(frozen=True)
class Place:
    """`address` holds no secret: a saved block's name, or plain settings, or nothing where those would not do."""

    cluster: Cluster
    address: dict[str, Any]


def _is_block_name(text: str) -> bool:
    return "://" not in text and "/" in text


def name_of(target: ClusterOrBlock) -> str:
    """Return what logs, records and `per_cluster` call a cluster: a saved block's name, or else the URL."""
    if isinstance(target, str):
        return target.partition("/")[2] if _is_block_name(target) else target.strip().partition("?")[0]
    if isinstance(target, ClusterBlock):
        return target._block_document_name or name_of(target.url)
    if isinstance(target, Cluster | BlockingCluster):
        return (target if isinstance(target, Cluster) else target._cluster)._settings.url
    hint = "; with .map, write on=unmapped(block)" if isinstance(target, tuple) else ""
    raise InvalidSettings(f"A cluster is a URL, a cluster block or a block's name, not {type(target).__name__}{hint}")


def by_name(on: ClustersOrBlocks) -> dict[str, ClusterOrBlock]:
    if isinstance(on, Mapping):
        for target in on.values():
            name_of(target)
        return {str(name): target for name, target in on.items()}
    # Mapping over a block yields its fields, as pairs.
    is_field = isinstance(on, tuple) and len(on) == 2 and isinstance(on[0], str) and on[0].isidentifier()
    targets: Sequence[Any] = on if isinstance(on, list | tuple) and not is_field else [on]
    named: dict[str, ClusterOrBlock] = {}
    for target in targets:
        if name_of(target) in named:
            raise InvalidSettings(f"{name_of(target)} is listed twice; give the clusters names in a dict")
        named[name_of(target)] = target
    return named


def from_values(values: Mapping[str, Any]) -> Cluster:
    """Return the cluster for settings that the Prefect server holds, such as a block's data."""
    url = values.get("url", registry.DEFAULT_URL)
    return Cluster(registry.stored_settings(url, **given_settings(registry.model_for(url), dict(values))))


async def _saved(path: str, server: Server) -> Cluster:
    if redirect := registry.redirected():
        return Cluster(redirect)
    slug, _, name = path.partition("/")
    slugs = [block.get_block_type_slug() for block in BLOCKS.values()]
    if slug not in slugs:
        raise InvalidSettings(f"{path!r} is neither a URL nor the name of a cluster block; {suggest(slug, slugs)}")
    try:
        document = await server.call(lambda client: client.read_block_document_by_name(name, slug))
    except ObjectNotFound:
        raise InvalidSettings(f"No block is saved as {path!r}") from None
    return from_values(document.data)


def _plain_settings(cluster: Cluster) -> dict[str, Any]:
    settings = cluster._settings
    if any(getattr(settings, name) for name in (*settings.secret_fields(), *settings.command_fields)):
        return {}
    # A job's defaults play no part in finding it again.
    return {"settings": settings.model_dump(mode="json", exclude_defaults=True, exclude={"defaults"})}


async def place_of(target: ClusterOrBlock, server: Server) -> Place:
    if isinstance(target, str) and _is_block_name(target):
        place = Place(await _saved(target, server), {"block": target})
    elif isinstance(target, ClusterBlock) and target._block_document_name:
        place = Place(target.connect(), {"block": f"{target.get_block_type_slug()}/{target._block_document_name}"})
    else:
        if isinstance(target, str | ClusterBlock):
            target = connect(target) if isinstance(target, str) else target.connect()
        cluster = target if isinstance(target, Cluster) else target._cluster
        place = Place(cluster, _plain_settings(cluster))
    return replace(place, address=place.address | host_of(place.cluster))


def host_of(cluster: Cluster) -> dict[str, Any]:
    """Return the part of an address that ties it to this host, for a cluster that no other host reaches."""
    return {"host": platform.node()} if cluster._backend.capabilities.same_host else {}


def is_in_reach(address: Mapping[str, Any]) -> bool:
    return bool(address.get("host", platform.node()) == platform.node())


async def reach(name: str, address: Mapping[str, Any], server: Server) -> Cluster:
    """Return the cluster at an address that a record holds."""
    if redirect := registry.redirected():
        return Cluster(redirect)
    if not is_in_reach(address):
        raise InvalidSettings(f"{name} can be reached only from {address['host']}")
    if "block" in address:
        return await _saved(address["block"], server)
    if "settings" in address:
        return from_values(address["settings"])
    raise InvalidSettings(f"only the flow's own process has the credentials of {name}; save them as a block")


def _is_home(cluster: Cluster, home: Cluster) -> bool:
    """Return whether a job on `home` means that very cluster by this one's URL, as with `slurm://`."""
    settings = cluster._settings
    hostless = not settings.address.netloc and not cluster._backend.capabilities.same_host
    return hostless and settings.backend_name == home._settings.backend_name


@contextlib.asynccontextmanager
async def reached(
    addresses: Mapping[str, Any], server: Server, home: Cluster | None = None
) -> AsyncIterator[dict[str, Cluster]]:
    """Open the clusters of a record. `home` is the one that the flow which wrote it ran on, if that was a job."""
    found = {name: await reach(name, address, server) for name, address in addresses.items()}
    if home is not None:
        found |= {name: Cluster(home._settings) for name, cluster in found.items() if _is_home(cluster, home)}
    async with opened(found) as clusters:
        yield clusters
