"""Runs a scheduler's commands on a host, and tells their words from what the site prints around them."""

from __future__ import annotations

import asyncio
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from shlex import quote
from urllib.parse import unquote

from gridjobs.model.errors import GridError, InvalidSettings, Rejected, Unavailable
from gridjobs.transport.hosts import Completed, Host, notes

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NO_FOLDER = 97
# Over SSH a whole command is one argument, and Linux allows that 128 kB.
_ARGUMENT_BYTES = 60_000
_READ_SECRETS = 'nl="\n"; IFS= read -r line && eval "$line" && exec "$@"'


@dataclass(frozen=True, kw_only=True)
class Suite:
    """One scheduler's commands. `probe` prints the release, which is the group in `release`.

    `prefix`: words that set each command's variables. `complaint`: its groups find the scheduler's own words among
    what a failed command printed. `error`: from those words, and what was being done, to our error.
    """

    title: str
    scheme: str
    probe: tuple[str, ...]
    release: str
    complaint: re.Pattern[str]
    error: Callable[[str, str], GridError]
    prefix: tuple[str, ...] = ("env",)


def batches(values: Collection[str]) -> Iterator[list[str]]:
    """Divide values into lists that each fit into one command."""
    items = list(values)
    size = max(_ARGUMENT_BYTES // (max((len(item.encode()) for item in items), default=0) + 1), 1)
    return (items[start : start + size] for start in range(0, len(items), size))


def plain(text: str) -> str:
    return _COLOUR.sub("", text).replace("\r\n", "\n")


def failure(suite: Suite, done: Completed, doing: str) -> GridError:
    """Return the error of a command that failed. A banner has no say in what kind it is."""
    text = plain(f"{done.out}\n{done.err}")
    words = "; ".join(dict.fromkeys("".join(found.groups("")) for found in suite.complaint.finditer(text)))
    cut_off = done.code == 124 or 128 < done.code < 160
    if words and not cut_off:
        return suite.error(words[-1500:], doing)
    said = " ".join(plain(done.err or done.out).split())[-500:] or "it said nothing"
    if done.code in (0, 124) or done.code > 127:
        return Unavailable(f"{suite.title} gave no clear answer when asked to {doing}: {said}", maybe_done=True)
    return Rejected(f"The site refused to {doing} (exit code {done.code}): {said}")


class Runner:
    """Finds out once how the commands can be run: some sites need a login shell, and some allow nothing but them."""

    def __init__(self, suite: Suite, host: Host, folder: str | None) -> None:
        self._suite = suite
        self._host = host
        self._folder = folder or ""
        self._finding = asyncio.Lock()
        self._way: tuple[tuple[str, ...], bool] | None = None
        self._release = ""
        self._user: str | None = None
        self._subject = host.identity and f"{host.identity} {suite.probe} {self._folder}"
        self._is_recalled = False

    async def release(self) -> str:
        """Return the release, such as `24.11.5`, or nothing if the site hides it."""
        await self._found()
        return self._release

    async def user(self, in_url: str | None) -> str:
        if self._user is None:
            found = re.search(r"uid=\d+\(([^)]+)\)", (await self._host.run(["id"])).out)
            self._user = found[1] if found else unquote(in_url or "")
        return self._user

    async def clock(self) -> float | None:
        found = re.search(r"^\d{9,11}$", (await self._host.run(["date", "+%s"])).out, re.MULTILINE)
        return float(found[0]) if found else None

    async def sets_variables(self) -> bool:
        return bool((await self._found())[0])

    async def _found(self) -> tuple[tuple[str, ...], bool]:
        async with self._finding:
            if self._way is None and self._subject and (known := notes.recall(self._subject)):
                self._way = tuple(known["prefix"]), known["login"]
                self._release, self._is_recalled = known["release"], True
            if self._way is None:
                self._way, self._is_recalled = await self._find(), False
                if self._subject:
                    notes.note(self._subject, {"prefix": self._way[0], "login": self._way[1], "release": self._release})
            return self._way

    async def _find(self) -> tuple[tuple[str, ...], bool]:
        suite = self._suite
        program = posixpath.join(self._folder, suite.probe[0])
        answered = None
        failures: list[Completed] = []
        for way in ((suite.prefix, False), ((), False), (suite.prefix, True)):
            if way[1] and not any(done.code == 127 for done in failures):
                break  # A login shell has another PATH, and so might pass by the site's wrappers.
            done = await self._host.run([*way[0], program, *suite.probe[1:]], login=way[1])
            if done.code:
                failures.append(done)
            elif found := re.search(suite.release, done.out):
                self._release = found[1]
                return way
            else:
                answered = answered or way
        if answered:
            return answered
        if all(done.code in (126, 127) for done in failures):
            raise InvalidSettings(
                f"{suite.title}'s commands were not found on {self._host.name}; set bin_dir to their folder, "
                f"or name a login node as {suite.scheme}+ssh://HOST"
            )
        raise Unavailable(str(failure(suite, failures[0], f"run {suite.probe[0]}")))

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        secrets: Mapping[str, str] | None = None,
        timeout: float = 90,
        folders: Sequence[str] = (),
    ) -> Completed:
        """`secrets` become variables of the command by way of its input, so that no argument list shows them.

        `folders` are made first.
        """
        prefix, login = await self._found()
        words = [*prefix, posixpath.join(self._folder, argv[0]), *argv[1:]]
        text, is_recalled = stdin, self._is_recalled
        if secrets:
            pairs = (quote(f"{name}={value}").replace("\n", "'\"$nl\"'") for name, value in secrets.items())
            words, text = ["/bin/sh", "-c", _READ_SECRETS, "sh", *words], f"export {' '.join(pairs)}\n{stdin}"
        if folders:
            making = f'(umask o-w && mkdir -p {" ".join(map(quote, folders))}) || exit {_NO_FOLDER}; exec "$@"'
            words = ["/bin/sh", "-c", making, "sh", *words]
        done = await self._host.run(words, stdin=text.encode(), timeout=timeout, login=login)
        if folders and done.code == _NO_FOLDER and "mkdir:" in done.err:
            for folder in folders:
                await self._host.mkdir(folder)  # For its error, which names the cause.
            return await self.run(argv, stdin=stdin, secrets=secrets, timeout=timeout)
        if is_recalled and done.code in (126, 127) and not done.out:
            # The site has changed since the note, and the command never ran.
            notes.note(self._subject, None)
            self._way, self._is_recalled = None, False
            return await self.run(argv, stdin=stdin, secrets=secrets, timeout=timeout, folders=folders)
        return done
