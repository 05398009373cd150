"""Tells a command's output from what shell start-up files print around it."""

from __future__ import annotations

import re
import secrets
import shlex
from collections.abc import Callable, Sequence

Sink = Callable[[bytes], object]
_BARE = re.compile(r"[A-Za-z0-9_@+:,./-][A-Za-z0-9_@%+=:,./-]*")


def command_line(argv: Sequence[str]) -> str:
    """Quote words so that sh, csh and fish read them alike, as any of these may be the user's login shell."""
    if any("\n" in word for word in argv):
        # csh has no way to quote a line break that sh would read alike.
        line = " ".join(shlex.quote(word).replace("\n", "'\"$nl\"'") for word in argv)
        argv = ["/bin/sh", "-c", 'nl=$(printf "\\n."); nl=${nl%.}; eval "exec $0"', line]
    return " ".join(
        word if _BARE.fullmatch(word) else "'" + re.sub(r"['!\\]", lambda found: f"'\\{found[0]}'", word) + "'"
        for word in argv
    )


class Frame:
    """Wraps one command in marks, and passes on to `sink` only what it prints between them."""

    def __init__(self, sink: Sink) -> None:
        self._mark = f"gridjobs-{secrets.token_hex(8)}:".encode()
        self._sink = sink
        self._held = b""
        self._marks_seen = 0

    def wrap(self, argv: Sequence[str], *, login: bool = False) -> list[str]:
        # The mark is printed in two pieces, so that a site which echoes the command line does not show it.
        say = f"printf %s%s {self._mark[:-1].decode()} :"
        script = f'{say}; {say} >&2; ("$@"); set -- $?; {say} >&2; {say}$1.; exit $1'
        return [*(("bash", "-lc") if login else ("sh", "-c")), script, "sh", *argv]

    @property
    def code(self) -> int | None:
        """The command's exit code, once all of its output has passed."""
        found = re.match(rb"([0-9]+)\.", self._held) if self._marks_seen == 2 else None
        return int(found[1]) if found else None

    def feed(self, data: bytes) -> None:
        self._held += data
        while self._marks_seen < 2:
            before, mark, after = self._held.partition(self._mark)
            if not mark:
                before, after = before[: -len(self._mark)], before[-len(self._mark) :]
            if self._marks_seen and before:
                self._sink(before)
            self._held = after
            if not mark:
                return
            self._marks_seen += 1
        self._held = self._held[:4]

    def inside(self, stderr: bytes) -> bytes:
        parts = stderr.split(self._mark)
        return parts[1] if len(parts) > 1 else stderr

    def has_surroundings(self, stream: bytes) -> bool:
        return not re.fullmatch(rb"%s.*%s([0-9]+\.)?" % (self._mark, self._mark), stream, re.DOTALL)
