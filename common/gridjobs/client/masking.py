"""Hides the values of secrets in text, also as a shell's trace or a program's message quotes them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from gridjobs.model import JobHandle, JobSpec

# Masking a shorter value would garble the log and hide nothing.
_SHORTEST_SECRET = 4
_MOST_JOBS = 100_000
_by_token: dict[str, tuple[str, ...]] = {}


def _spellings(line: str) -> Iterator[str]:
    yield line
    yield from (line.replace("'", quote) for quote in ("'\\''", "'\"'\"'"))
    # bash's $'...', which in the C locale has each byte beyond ASCII in octal.
    escaped = line.replace("\\", "\\\\").replace("'", "\\'").replace("\t", "\\t")
    yield escaped
    yield "".join(chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in escaped.encode(errors="replace"))
    yield from (json.dumps(line)[1:-1], repr(line)[1:-1])


class Mask:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._texts: list[str] = []
        self.add(secrets)

    def __bool__(self) -> bool:
        return bool(self._texts)

    def add(self, secrets: Iterable[str]) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        texts = {text for line in lines if len(line) >= _SHORTEST_SECRET for text in _spellings(line)}
        self._texts = sorted(texts.union(self._texts), key=len, reverse=True)

    def over(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, "***")
        return text


def remember(token: str, spec: JobSpec) -> None:
    """Note a job's secrets, for whoever reads its output in this process."""
    if spec.secrets:
        _by_token[token] = (*{*_by_token.get(token, ()), *(s.get_secret_value() for s in spec.secrets.values())},)
        if len(_by_token) > _MOST_JOBS:
            del _by_token[next(iter(_by_token))]


def mask_for(handle: JobHandle) -> Mask:
    return Mask(secret for ref in handle.refs for secret in _by_token.get(ref.token, ()))
