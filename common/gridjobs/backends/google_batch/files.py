"""Buckets and NFS shares: mounted for the job, and copied from and to for its inputs and outputs."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from shlex import quote
from typing import Any

from gridjobs.backend import Submission
from gridjobs.launch.project import untar
from gridjobs.launch.script import quote_path
from gridjobs.model import JobSpec, digest
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.store import code_name

# A task's exit code is all that Batch reports, so this one, which no convention uses, stands for a failed copy.
STAGING_CODE = 219
_URL = re.compile(r"(gs|nfs)://([A-Za-z0-9][A-Za-z0-9._-]*)(/.*)?")


def _split(url: str) -> tuple[str, str, str]:
    match = _URL.fullmatch(url)
    if not match or ".." in url.split("/"):
        raise InvalidSpec(f"Google Batch reaches files as gs://bucket/path or nfs://server/path, not {url!r}")
    return match[1], match[2], (match[3] or "").strip("/")


def _volume(mount_path: str, url: str) -> dict[str, Any]:
    scheme, host, path = _split(url)
    if not mount_path.startswith("/") or ":" in mount_path:
        raise InvalidSpec(f"Cannot mount at {mount_path!r}; give an absolute path such as /mnt/disks/data")
    if scheme == "nfs":
        return {"nfs": {"server": host, "remote_path": f"/{path}"}, "mount_path": mount_path}
    # Without the option, a folder that exists only in its objects' names is invisible.
    remote = {"remote_path": f"{host}/{path}".rstrip("/")}
    return {"gcs": remote, "mount_path": mount_path, "mount_options": ["--implicit-dirs"]}


def _place(url: str) -> tuple[str, str, str]:
    """Return where to mount, what to mount there, and the path of `url` under it."""
    scheme, host, path = _split(url)
    folder, rest = posixpath.split(path) if scheme == "nfs" and not url.endswith("/") else ("", path)
    if scheme == "nfs" and url.endswith("/"):
        folder, rest = path, ""
    root = f"{scheme}://{host}/{folder}"
    mount_path = f"/mnt/disks/gridjobs-{digest(root, 8)}"
    return mount_path, root, posixpath.join(mount_path, rest).rstrip("/")


def code_url(job: Submission, store: str | None) -> str:
    """Return where in the store's bucket the job's snapshot is, or nothing if its script has to hold that."""
    if not (job.shipment.code and store):
        return ""
    if _split(store)[0] != "gs":
        raise InvalidSpec(f"On Google Batch the store is a bucket, as in gs://bucket/path, not {store!r}")
    return f"{store.rstrip('/')}/{code_name(job.shipment.code)}"


def unpack_line(job: Submission, url: str) -> str:
    return f"{untar(job)} <{quote(_place(url)[2])}" if url else ""


def volumes(spec: JobSpec, mounts: Mapping[str, str], code: str) -> list[dict[str, Any]]:
    staged = dict(_place(url)[:2] for url in (*spec.inputs.values(), *spec.outputs.values(), code) if url)
    return [_volume(path, url) for path, url in {**mounts, **staged}.items()]


def output_buckets(spec: JobSpec) -> list[str]:
    return sorted({host for scheme, host, _ in map(_split, spec.outputs.values()) if scheme == "gs"})


def _copy(source: str, target: str, what: str, otherwise: str) -> str:
    # Into a folder's contents, so that the elements of an array can fill one folder together.
    folder = f"mkdir -p {target} && cp -R {source}/. {target}"
    file = f'mkdir -p "$(dirname {target})" && cp {source} {target}'
    complain = f"printf '%s\\n' {quote(f'gridjobs: cannot copy {what}')} >&2"
    return f"if [ -d {source} ]; then {folder}; else {file}; fi || {{ {complain}; {otherwise}; }}"


def _for_owner(job: Submission, inside: str, line: str) -> str:
    return f'if [ "$GRID_ARRAY_INDEX" = {job.owners[inside]} ]; then {line}; fi' if inside in job.owners else line


def copy_in(job: Submission) -> Iterator[str]:
    for inside, url in job.spec.inputs.items():
        copy = _copy(quote(_place(url)[2]), quote_path(inside), f"the input {url}", f"exit {STAGING_CODE}")
        yield _for_owner(job, inside, copy)


def copy_out(job: Submission) -> Iterator[str]:
    for inside, url in job.spec.outputs.items():
        copy = _copy(quote_path(inside), quote(_place(url)[2]), f"the output {inside}", f"grid_code={STAGING_CODE}")
        yield _for_owner(job, inside, f'if [ "$grid_code" = 0 ] && [ "$GRID_RANK" = 0 ]; then {copy}; fi')
