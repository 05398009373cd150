"""Parses Python in any thread, as mapped tasks do all at once.

Before Python 3.11.8, `ast.parse` raises SystemError if another thread parses meanwhile (CPython's gh-106905). Our own
threads take turns; a clash with any other is tried again.
"""

from __future__ import annotations

import ast
import threading

import tenacity

_turn = threading.RLock()


@tenacity.retry(retry=tenacity.retry_if_exception_type(SystemError), stop=tenacity.stop_after_attempt(20), reraise=True)
def parse(source: str | bytes, file: str = "<unknown>") -> ast.Module:
    with _turn:
        return ast.parse(source, file)
