"""Runs Slurm's commands on a host, and tells Slurm's words from what the site prints around them."""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from shlex import quote

from gridjobs.backends.slurm.transport import error_from
from gridjobs.model.errors import GridError, InvalidSettings, Rejected, Unavailable
from gridjobs.transport.hosts import Completed, Host

# What a user's start-up files may set that would hide jobs, or break sign-in once it has expired.
_UNSET = (
    *("SLURM_JWT", "SQUEUE_ACCOUNT", "SQUEUE_NAMES", "SQUEUE_PARTITION", "SQUEUE_QOS", "SQUEUE_USERS"),
    *("SQUEUE_LICENSES", "SQUEUE_FORMAT", "SINFO_PARTITION", "SINFO_FORMAT", "SCANCEL_INTERACTIVE", "SBATCH_WAIT"),
    *("SCANCEL_ACCOUNT", "SCANCEL_NAME", "SCANCEL_PARTITION", "SCANCEL_QOS", "SCANCEL_STATE", "SCANCEL_USER"),
    *("SCANCEL_WCKEY", "SCANCEL_BATCH", "SCANCEL_FULL"),
)
_ENV = ("env", *(word for name in _UNSET for word in ("-u", name)), "SLURM_TIME_FORMAT=%s", "SLURM_BITSTR_LEN=0")
_OURS = re.compile(r"(SLURM|SBATCH|SRUN|SALLOC|SQUEUE|SACCT|SINFO|SCANCEL|SCONTROL)_(?!CONF(_SERVER)?$)|SLURMRESTD_")
_COMPLAINT = re.compile(r"\b(?:s[a-z]+: (?:error|fatal)|slurm_\w+ error|sbatch): *(.+)|(.+ for job \d.*)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_READ_SECRETS = 'nl="\n"; IFS= read -r line && eval "$line" && exec "$@"'


def local_environment() -> dict[str, str]:
    """Return this process's variables but for Slurm's own: we may be inside a job ourselves."""
    return {name: value for name, value in os.environ.items() if not _OURS.match(name)}


def plain(text: str) -> str:
    return _COLOUR.sub("", text).replace("\r\n", "\n")


def failure(done: Completed, doing: str) -> GridError:
    """Return the error of a command that failed. A banner has no say in what kind it is."""
    text = plain(f"{done.out}\n{done.err}")
    words = "; ".join(dict.fromkeys(own or other for own, other in _COMPLAINT.findall(text)))
    cut_off = done.code == 124 or 128 < done.code < 160
    if words and not cut_off:
        return error_from(words.replace("Batch job submission failed: ", "")[-1500:], doing)
    said = " ".join(plain(done.err or done.out).split())[-500:] or "it said nothing"
    if done.code in (0, 124) or done.code > 127:
        return Unavailable(f"Slurm gave no clear answer when asked to {doing}: {said}", maybe_done=True)
    return Rejected(f"The site refused to {doing} (exit code {done.code}): {said}")


class Runner:
    """Finds out once how the commands can be run: some sites need a login shell, and some allow nothing but them."""

    def __init__(self, host: Host, folder: str | None) -> None:
        self._host = host
        self._folder = folder or ""
        self._finding = asyncio.Lock()
        self._way: tuple[tuple[str, ...], bool] | None = None
        self._release = ""

    async def release(self) -> str:
        """Return the release, such as `24.11.5`, or nothing if the site hides it."""
        await self._found()
        return self._release

    async def sets_variables(self) -> bool:
        return bool((await self._found())[0])

    async def _found(self) -> tuple[tuple[str, ...], bool]:
        async with self._finding:
            if self._way is None:
                self._way = await self._find()
            return self._way

    async def _find(self) -> tuple[tuple[str, ...], bool]:
        program = posixpath.join(self._folder, "squeue")
        answered = None
        failures: list[Completed] = []
        for way in ((_ENV, False), ((), False), (_ENV, True)):
            if way[1] and not any(done.code == 127 for done in failures):
                break  # A login shell has another PATH, and so might pass by the site's wrappers.
            done = await self._host.run([*way[0], program, "--version"], login=way[1])
            if done.code:
                failures.append(done)
            elif found := re.search(r"slurm\S* (\d+\.\d+\S*)", done.out):
                self._release = found[1]
                return way
            else:
                answered = answered or way
        if answered:
            return answered
        if all(done.code in (126, 127) for done in failures):
            raise InvalidSettings(
                f"Slurm's commands were not found on {self._host.name}; set bin_dir to their folder, "
                "or name a login node as slurm+ssh://HOST"
            )
        raise Unavailable(str(failure(failures[0], "run squeue")))

    async def run(
        self, argv: Sequence[str], *, stdin: str = "", secrets: Mapping[str, str] | None = None, timeout: float = 90
    ) -> Completed:
        """`secrets` become variables of the command by way of its input, so that no argument list shows them."""
        prefix, login = await self._found()
        words = [*prefix, posixpath.join(self._folder, argv[0]), *argv[1:]]
        if secrets:
            pairs = (quote(f"{name}={value}").replace("\n", "'\"$nl\"'") for name, value in secrets.items())
            words, stdin = ["/bin/sh", "-c", _READ_SECRETS, "sh", *words], f"export {' '.join(pairs)}\n{stdin}"
        return await self._host.run(words, stdin=stdin.encode(), timeout=timeout, login=login)
