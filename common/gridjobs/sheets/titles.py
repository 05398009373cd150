"""Tells a sheet's header from a title above it, and refuses to choose where either line could be the header."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gridjobs.sheets.table import variable_of

log = logging.getLogger(__name__)
_TITLE_LINES = 10
# How many lines are looked at for that.
SAMPLE = 40
_USUAL_NAME = re.compile(
    r"(sample|subject|patient|specimen|library|file|input|accession)_?(id|name|path)?|id|name|path|reads|fastq_?\d?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Line:
    """A line that is not empty, divided as if it were the header.

    `apart`: an empty line or a merged cell sets it off from the line above. `spaced`: as in prose, a space follows
    each of its delimiters.
    """

    number: int
    cells: Sequence[str]
    apart: bool
    delimiter: str = ""
    spaced: bool = False

    @property
    def words(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def has_usual_name(self) -> bool:
        return any(_USUAL_NAME.fullmatch(variable_of(word) or "") for word in self.words)

    @property
    def could_be_header(self) -> bool:
        is_data = any(variable_of(word) is None or re.search(r"\w\.[a-z]|^/|://|.{60}", word) for word in self.words)
        return not is_data and len(set(self.words)) == len(self.words)

    def heads_numbers(self, below: Sequence[Line]) -> bool:
        """Say whether one of its words stands above a column of numbers or of files."""
        for place, cell in enumerate(self.cells):
            values = [value for line in below for value in line.cells[place : place + 1] if value]
            kind = r"[\d.,%+-]+$|.*\w\.[a-z]" if re.search(r"\d", cell) else r".*(\d|\w\.[a-z])"
            if cell and values and all(re.match(kind, value) for value in values):
                return True
        return False

    def is_unlike(self, header: Line) -> bool:
        is_divided_otherwise = len(header.words) > 1 and self.delimiter != header.delimiter
        return len(self.words) < len(header.words) or is_divided_otherwise


def header_of(lines: Sequence[Line]) -> Line:
    if not lines:
        raise ValueError("it is empty; its first line must name the columns")
    first = lines[0]
    if len(first.words) > 1 and first.has_usual_name and not first.spaced:
        return first
    for place, line in enumerate(lines[1 : _TITLE_LINES + 1], 1):
        above, below = lines[:place], lines[place + 1 :]
        if line.apart and len(line.words) > 1 and all(len(title.words) == 1 for title in above):
            return line
        if line.could_be_header and _follows_a_title(above, line, below):
            if not line.apart:
                log.warning("Line %s of the sheet is taken for the header, and what is above for a title", line.number)
            return line
        if line.apart and line.could_be_header and line.has_usual_name and not any(t.has_usual_name for t in above):
            raise ValueError(
                f"line {first.number} may begin a title, and line {line.number} be the header; "
                "start each line of a title with '# ', or take out the empty line"
            )
    if len(lines) > 1:
        _check_no_doubt(first, lines[1], lines[2:])
    return first


def check_comment_above(header: Line, comment: Line) -> None:
    """Some programs write the header as a comment. The first row would then name the columns, and never run."""
    bare = replace(comment, cells=[comment.cells[0].lstrip("# "), *comment.cells[1:]])
    if header.has_usual_name or len(bare.words) != len(header.words) or not bare.could_be_header:
        return
    if bare.has_usual_name:
        raise ValueError(
            f"line {comment.number} is a comment, but looks like the header; "
            "take out its '#', or put an empty line below it"
        )
    if len(bare.words) > 1 and not bare.spaced:
        log.warning("Line %s of the sheet is left out as a comment, although it looks like the header", comment.number)


def _follows_a_title(above: Sequence[Line], line: Line, below: Sequence[Line]) -> bool:
    is_named = line.has_usual_name
    if not all(title.is_unlike(line) for title in above):
        is_prose = all(title.spaced or title.is_unlike(line) for title in above) and not line.spaced
        is_set_off = line.apart and not any(row.apart for row in below) and all(map(_holds_a_space, above))
        if any(title.has_usual_name for title in above) or not (is_prose or is_set_off):
            return False
        return is_named or (is_prose and is_set_off)
    if all(len(title.words) == 1 and not title.has_usual_name for title in above) or line.apart:
        return is_named or line.heads_numbers(below)
    return is_named


def _holds_a_space(line: Line) -> bool:
    return line.spaced or any(" " in word for word in line.words)


def _check_no_doubt(first: Line, second: Line, below: Sequence[Line]) -> None:
    is_plausible = second.could_be_header and len(second.words) >= len(first.words)
    if len(first.words) == 1 and second.delimiter not in ("", ",") and len(second.words) > 1:
        # One column whose values all hold a separator, or a table below a title?
        is_table = all((line.delimiter, len(line.cells)) == (second.delimiter, len(second.cells)) for line in below)
        if is_table and (_holds_a_space(first) or (below and is_plausible)):
            raise ValueError(
                f"line {first.number} may be a title, or name one column whose values hold {second.delimiter!r}; "
                "start a title with '# ', or put the values in quotes"
            )
    if not is_plausible or (first.has_usual_name and not (first.spaced and second.has_usual_name)):
        return
    is_prose = first.spaced and not second.spaced
    is_likely = second.has_usual_name or ((first.spaced or second.apart) and second.heads_numbers(below))
    if _holds_a_space(first) and (is_likely or (is_prose and not any(line.spaced for line in below))):
        raise ValueError(
            f"line {first.number} may be a title, and line {second.number} the header; start a title with '# ', "
            "or write the header without spaces"
        )
    if is_likely or (_holds_a_space(first) and second.heads_numbers(below)):
        log.warning("Line %s of the sheet is run as a row, although it looks like a header", second.number)
