"""The two streams. What was asked for goes to standard output, and all that we say about it to standard error."""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

import typer
from rich.console import Console
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str, style: str = "") -> Text:
    """Return text that is shown as it is. Other people name jobs too, so it must not steer the terminal."""
    return Text(_CONTROL.sub("\ufffd", text), style)


class Terminal(logging.Handler):
    """While entered, it also shows the library's warnings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                # ASCII only means that no locale is set, as under cron; a job's output should pass as it was written.
                encoding = "utf-8" if codecs.lookup(stream.encoding).name == "ascii" else stream.encoding
                stream.reconfigure(encoding=encoding, errors="backslashreplace")
        # Off a terminal, no row of a table is wrapped, for the sake of grep.
        self.out = Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)
        self.err = Console(highlight=False, stderr=True)
        self.reader_left = False
        # While live progress is on show, all that reaches the screen must go through its console.
        self.is_live = False

    def __enter__(self) -> Self:
        logging.getLogger("gridjobs").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("gridjobs").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), "yellow")

    def say(self, message: str, style: str = "dim") -> None:
        self._to_stderr(plain(message, style))

    def error(self, message: str) -> None:
        self._to_stderr(Text.assemble(("gridjobs: ", "bold red"), plain(message)))

    def _to_stderr(self, text: Text) -> None:
        if self.is_live:
            self.err.print(text, soft_wrap=True)
            return
        with self.err.capture() as captured:
            self.err.print(text, soft_wrap=True)
        _write(sys.stderr, captured.get())

    def lines(self, lines: Iterable[str], *, aside: bool = False) -> None:
        """Write lines untouched: to standard output or, `aside`, to standard error."""
        text = "".join(f"{line}\n" for line in lines)
        if self.is_live and (aside or sys.stdout.isatty()):
            self.err.print(Segments([Segment(text)]), crop=False, end="")
        elif not _write(sys.stderr if aside else sys.stdout, text):
            self.reader_left = True

    def json(self, value: Any) -> None:
        self.lines([json.dumps(value, indent=2 if sys.stdout.isatty() else None)])

    def table(self, table: Table, *, aside: bool = False) -> None:
        with self.out.capture() as captured:
            self.out.print(table)
        self.lines((line.rstrip() for line in captured.get().splitlines()), aside=aside)

    def agrees(self, question: str) -> bool:
        """Ask, if there is someone to answer. Ctrl-C at the question ends the command."""
        if not sys.stdin.isatty():
            return False
        # The loop's own handler would take the signal, and leave the question waiting.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return typer.confirm(question, err=True)
        finally:
            signal.signal(signal.SIGINT, before)


def _write(stream: Any, text: str) -> bool:
    """Return False if the reader has left, as `head` does. That is no reason to stop looking after a job."""
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True


def new_table(headers: Sequence[str], rows: Iterable[Sequence[Text | str]], wrapped: Sequence[str] = ()) -> Table:
    """Return a table without lines. Only headers in capitals are shown, and only `wrapped` columns give way."""
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=headers[0].isupper())
    for header in headers:
        table.add_column(header, no_wrap=header not in wrapped, overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return table
