"""The commands that look at and remove files on a cluster. Each takes any number of paths, and follows no link.

They use only what GNU's and BSD's tools have in common.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from gridjobs.client.session import Session
from gridjobs.model.errors import Rejected
from gridjobs.transport.hosts import Host

_SECONDS = 3600
_GONE = "No such file or directory"
# `$stamp` is a file of the time that was asked about. The last word shows that no output is missing.
_FRAME = """\
export LC_ALL=C; unset CDPATH QUOTING_STYLE GREP_OPTIONS; me=$(id -u) || exit
stamp=$(mktemp "${{TMPDIR:-/tmp}}/gridjobs.XXXXXX") || exit; trap 'rm -f "$stamp"' EXIT
TZ=UTC0 touch -t "$1" "$stamp" || exit; shift; export me stamp
{{ {script}
}} && printf gridjobs-done"""
# An empty name ends each shelf.
_LIST = """\
while [ $# -gt 0 ]; do
  if [ ! -e "$1" ] && [ ! -L "$1" ]; then :
  elif [ "$(cd "$1" && pwd -P)" != "$1" ]; then printf 'link %s\\0' "$1"
  else find "$1" -mindepth "$2" -maxdepth "$2" -name "$4" -type "$3" -user "$me" -newer "$stamp" -print0
    [ $? -le 1 ] || exit
  fi
  printf '\\0'; shift 4
done"""
# For find and du, 1 means that a path was missing or refused, and for grep that nothing matched.
_EACH = "xargs -0 /bin/sh -c '{}; [ $? -le 1 ]' \"$1\""
_TOUCHED = _EACH.format('find "$@" -newer "$stamp" -prune -print0')
_WRITTEN = _EACH.format("""\
for each do
  rest=${each#* }; TZ=UTC0 touch -t "${each%% *}" "$stamp" && [ "${rest#* }" -nt "$stamp" ] &&
    TZ=UTC0 touch -t "${rest%% *}" "$stamp" && [ "$stamp" -nt "${rest#* }" ] && printf "%s\\0" "${rest#* }"
done""")
_INODES = _EACH.format('find "$@" -prune -type f -user "$me" -exec ls -id {} +')
_SIZES = _EACH.format('du -skx "$@"')
_MATCHES = _EACH.format('grep -aHoE -e "$0" "$@"')
_MOVE = 'mkdir -m 700 "$1" && ' + _EACH.format('mv "$@" "$0"')
_PUT_BACK = _EACH.format('for to do [ -e "$to" ] || mv "$0/${to##*/}" "$to"; done')
_REMOVE_OLD = _EACH.format('find "$@" -prune -type f ! -newer "$stamp" -exec rm -f {} +')
_REMOVE = _EACH.format('find "$@" -xdev -type d ! -perm -700 -exec chmod u+rwx {} \\; ; rm -rf "$@"')


class Shelf(NamedTuple):
    """What lies `depth` levels below a folder, and is of one of find's types."""

    folder: str
    type: str
    depth: int = 1
    pattern: str = "*"


class Listing(NamedTuple):
    """`linked` are the folders that were passed over, as they are reached through a link."""

    paths: dict[Shelf, list[str]]
    linked: list[str]


def _for_touch(moment: float) -> str:
    return f"{datetime.fromtimestamp(max(moment, 0), UTC):%Y%m%d%H%M.%S}"


@dataclass(frozen=True)
class Disk:
    """Times are seconds since the epoch, by the cluster's clock. Only what the user owns is ever listed."""

    session: Session
    host: Host

    async def _run(
        self, script: str, *words: str, paths: Iterable[str] = (), moment: float = 0, repeatable: bool = True
    ) -> tuple[str, list[str]]:
        """Return the output, and the complaints other than of a file that has gone."""
        argv = ["/bin/sh", "-c", _FRAME.format(script=script), "sh", _for_touch(moment), *words]
        stdin = b"".join(os.fsencode(path) + b"\0" for path in paths)
        done = await self.session.call(
            lambda: self.host.run(argv, stdin=stdin, timeout=_SECONDS), repeatable=repeatable
        )
        text = os.fsdecode(done.stdout)
        if done.code or not text.endswith("gridjobs-done"):
            raise Rejected(f"Cannot go through the files on {self.host.name}: {done.err.strip()[-500:]}")
        return text.removesuffix("gridjobs-done"), [line for line in done.err.splitlines() if _GONE not in line]

    async def _over(
        self, script: str, paths: Collection[str], word: str = "sh", moment: float = 0, *, repeatable: bool = True
    ) -> tuple[str, list[str]]:
        return await self._run(script, word, paths=paths, moment=moment, repeatable=repeatable) if paths else ("", [])

    async def clock_and_user(self) -> tuple[int, str]:
        # Of a user without a name, `id` gives the number, and fails.
        clock, user = (await self._run('date +%s && echo "$(id -un)"'))[0].splitlines()
        return int(clock), user

    async def listing(self, shelves: Sequence[Shelf], since: float = 0) -> Listing:
        """List what has changed since then; by default all. Raise rather than return a part."""
        words = (word for each in shelves for word in (each.folder, str(each.depth), each.type, each.pattern))
        text, complaints = await self._run(_LIST, *words, moment=since)
        if complaints:
            raise Rejected(f"Cannot list the files on {self.host.name}: {complaints[0]}")
        found, names = Listing({}, []), iter(text.split("\0"))
        for shelf in shelves:
            paths = list(iter(names.__next__, ""))
            is_linked = paths == [f"link {shelf.folder}"]
            found.paths[shelf] = [] if is_linked else paths
            found.linked.extend([shelf.folder] * is_linked)
        return found

    async def touched(self, paths: Collection[str], since: float) -> set[str]:
        """Return those in which anything has changed since then, or which cannot be looked through."""
        text, complaints = await self._over(_TOUCHED, paths, moment=since)
        changed, said = set[str](), "\n".join(complaints)
        for path in text.split("\0"):
            while path not in changed:
                changed.add(path)
                path = posixpath.dirname(path)
        return {path for path in paths if path in changed or posixpath.basename(path) in said}

    async def written_between(self, spans: Mapping[str, tuple[float, float]]) -> list[str]:
        """Return the files that were last changed between their two times."""
        asked = [f"{_for_touch(start)} {_for_touch(end)} {path}" for path, (start, end) in spans.items()]
        return (await self._over(_WRITTEN, asked))[0].split("\0")[:-1]

    async def _numbered(self, script: str, paths: Collection[str]) -> dict[str, int]:
        text, _ = await self._over(script, paths)
        return {path: int(number) for number, path in re.findall(r"^ *(\d+)[ \t](/.*)$", text, re.MULTILINE)}

    async def inodes(self, paths: Collection[str]) -> dict[str, int]:
        """Of those that are plain files."""
        return await self._numbered(_INODES, paths)

    async def sizes(self, paths: Collection[str]) -> dict[str, int]:
        return {path: kib * 1024 for path, kib in (await self._numbered(_SIZES, paths)).items()}

    async def matches(self, folder: str, paths: Collection[str], pattern: str) -> list[tuple[str, str]]:
        """Return each match with the path of its file. These are in `folder`, and have no colon below it."""
        text, _ = await self._over(_MATCHES, paths, pattern)
        found = (line.removeprefix(folder).partition(":") for line in text.split("\n") if line)
        return [(folder + name, match) for name, _, match in found]

    async def move(self, paths: Collection[str], aside: str) -> list[str]:
        """Like the others that change something, this returns what went wrong."""
        return (await self._over(_MOVE, paths, aside, repeatable=False))[1]

    async def put_back(self, paths: Collection[str], aside: str) -> list[str]:
        """What has been made anew meanwhile stays."""
        return (await self._over(_PUT_BACK, paths, aside))[1]

    async def remove_files(self, paths: Collection[str], unless_since: float) -> list[str]:
        return (await self._over(_REMOVE_OLD, paths, moment=unless_since))[1]

    async def remove(self, paths: Collection[str]) -> list[str]:
        return (await self._over(_REMOVE, paths))[1]
