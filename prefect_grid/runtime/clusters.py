"""From a task's `on` to its clusters, and to addresses by which another process finds them again."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefect.exceptions import ObjectNotFound

from gridjobs import BlockingCluster, Cluster, InvalidSettings
from gridjobs.engine import DEFAULT_URL, Settings, registry, suggest
from gridjobs.engine.running import (
    ClusterClient,
    HasClient,
    client_of,
    is_profile,
    named,
    opened,
    replaceable,
    settings_for,
    stored_settings,
    url_of,
)
from prefect_grid.blocks import BLOCKS, ClusterBlock, given_settings
from prefect_grid.server.api import Server

ClusterOrBlock = str | ClusterBlock | Cluster | BlockingCluster
ClustersOrBlocks = ClusterOrBlock | Sequence[ClusterOrBlock] | Mapping[str, ClusterOrBlock]


@dataclass(frozen=True)
class Place:
    """`address` holds no secret: a saved block's name, plain settings, a profile's name, or else nothing."""

    cluster: ClusterClient
    address: dict[str, Any]


def _saved_as(target: ClusterOrBlock) -> str | None:
    """Return `type/name` for a saved block, or for its name."""
    if isinstance(target, ClusterBlock) and (name := target._block_document_name):  # noqa: SLF001 (Prefect's)
        return f"{target.get_block_type_slug()}/{name}"
    return target if isinstance(target, str) and "://" not in target and "/" in target else None


def is_block_name(target: ClusterOrBlock) -> bool:
    return isinstance(target, str) and _saved_as(target) is not None


def name_of(target: ClusterOrBlock) -> str:
    """Return what logs, records and `per_cluster` call a cluster: a saved block's or a profile's name, or the URL."""
    if not isinstance(target, str | HasClient):
        hint = "; with .map, write on=unmapped(block)" if isinstance(target, tuple) else ""
        raise InvalidSettings(
            f"A cluster is a URL, a profile, a cluster block or a block's name, not {type(target).__name__}{hint}"
        )
    if path := _saved_as(target):
        return path.partition("/")[2]
    return url_of(target.url if isinstance(target, ClusterBlock) else target)


def by_name(on: ClustersOrBlocks) -> dict[str, ClusterOrBlock]:
    # Mapping over a block yields its fields, as pairs.
    is_field = isinstance(on, tuple) and len(on) == 2 and isinstance(on[0], str) and on[0].isidentifier()
    return named([on] if is_field else on, name_of)


def settings_in(values: Mapping[str, Any]) -> Settings:
    """Read settings that the Prefect server holds, such as a block's data."""
    url = values.get("url", DEFAULT_URL)
    return stored_settings(url, **given_settings(registry.model_for(url), dict(values)))


@replaceable("awaited_settings")
async def _settings_at(name: str, address: Mapping[str, Any], server: Server) -> Settings:
    if not is_in_reach(address):
        raise InvalidSettings(f"{name} can be reached only from {address['host']}")
    if "settings" in address:
        return settings_in(address["settings"])
    if is_profile(profile := address.get("profile")):
        if (settings := settings_for(str(profile))).url != address["url"]:
            raise InvalidSettings(f"the profile {profile} leads to {settings.url} here, and not to {address['url']}")
        return settings
    if not (path := address.get("block")):
        raise InvalidSettings(f"only the flow's own process has the credentials of {name}; save them as a block")
    slug, _, block_name = path.partition("/")
    slugs = [block.get_block_type_slug() for block in BLOCKS.values()]
    if slug not in slugs:
        raise InvalidSettings(f"{path!r} is neither a URL nor the name of a cluster block; {suggest(slug, slugs)}")
    try:
        document = await server.call(lambda client: client.read_block_document_by_name(block_name, slug))
    except ObjectNotFound:
        raise InvalidSettings(f"No block is saved as {path!r}") from None
    return settings_in(document.data)


def _plain_settings(cluster: ClusterClient) -> dict[str, Any]:
    settings = cluster.settings
    if any(getattr(settings, name) for name in (*settings.secret_fields(), *settings.command_fields)):
        return {}
    # A job's defaults play no part in finding it again.
    return {"settings": settings.model_dump(mode="json", exclude_defaults=True, exclude={"defaults"})}


async def place_of(target: ClusterOrBlock, server: Server) -> Place:
    name, path = name_of(target), _saved_as(target)
    cluster = await reach(name, {"block": path}, server) if path and path is target else client_of(target)
    address = {"block": path} if path else _plain_settings(cluster)
    if not address and is_profile(target):
        address = {"profile": name, "url": cluster.settings.url}
    return Place(cluster, address | host_of(cluster))


def host_of(cluster: ClusterClient) -> dict[str, Any]:
    """Return the part of an address that ties it to this host, for a cluster that no other host reaches."""
    return {"host": platform.node()} if cluster.backend.capabilities.same_host else {}


def is_in_reach(address: Mapping[str, Any]) -> bool:
    return bool(address.get("host", platform.node()) == platform.node())


async def reach(name: str, address: Mapping[str, Any], server: Server) -> ClusterClient:
    """Return the cluster at an address that a record holds."""
    return ClusterClient(await _settings_at(name, address, server))


def _is_home(cluster: ClusterClient, home: ClusterClient) -> bool:
    """Return whether a job on `home` means that very cluster by this one's URL, as with `slurm://`."""
    settings = cluster.settings
    hostless = not settings.address.netloc and not cluster.backend.capabilities.same_host
    return hostless and settings.backend_name == home.settings.backend_name


@contextlib.asynccontextmanager
async def reached(
    addresses: Mapping[str, Any], server: Server, home: ClusterClient | None = None
) -> AsyncIterator[dict[str, ClusterClient]]:
    """Open the clusters of a record. `home` is the one that the flow which wrote it ran on, if that was a job."""
    found = {name: await reach(name, address, server) for name, address in addresses.items()}
    if home is not None:
        found |= {name: ClusterClient(home.settings) for name, cluster in found.items() if _is_home(cluster, home)}
    async with opened(found) as clusters:
        yield clusters
