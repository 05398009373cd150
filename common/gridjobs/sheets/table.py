"""From rows of cells to variables.

Each row costs a job, so a sheet that could be read in two ways is refused. Values are never reinterpreted.
"""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from gridjobs.model.array import MAX_ELEMENTS, format_indices

log = logging.getLogger(__name__)
DELIMITERS = ",;|\t"
# The job needs these to find its programs and files.
_RESERVED = ("PATH", "HOME")
# The second begins the lines that QIIME puts below a header.
_REMARKS = ("# ", "#q2:")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def trimmed(cell: str) -> str:
    return cell.strip().strip("\ufeff\u200b")


def check_count(rows: int) -> None:
    if rows > MAX_ELEMENTS:
        raise ValueError(f"it has more than the limit of {MAX_ELEMENTS:,} rows")


def records(header: Row, rows: Sequence[Row]) -> list[dict[str, str]]:
    names = _names(header)
    width = max((place for place, name in enumerate(names, 1) if name), default=0)
    found, left_out = [], []
    for row in rows:
        if row.cells[:width] == header.cells[:width]:
            continue  # Sheets that were joined with `cat` repeat it.
        if row.cells[0].startswith("#") and (len(row.cells) < width or row.cells[0].startswith(_REMARKS)):
            if row.filled == width > 1 and row.cells[0].startswith("# "):
                left_out.append(row.line)
            continue
        if len(row.cells) < width:
            raise ValueError(
                f"line {row.line} has {len(row.cells)} of the header's {width} columns; "
                f"if line {header.line} is a title, start it with '# '"
            )
        for place, value in enumerate(row.cells):
            if value and not (place < width and names[place]):
                raise ValueError(
                    f"line {row.line} has {value!r:.40} in column {place + 1}, which has no name in the header on line "
                    f"{header.line}; name the column, quote a value with the delimiter, or start a title with '# '"
                )
        found.append({name: value for name, value in zip(names, row.cells, strict=False) if name})
    check_count(len(found))
    _check_divided(header, rows)
    _check_is_no_row(header, rows)
    _warn_of_strays(rows)
    if left_out:
        log.warning("Lines of the sheet that look like rows are left out as comments: %.200s", format_indices(left_out))
    return found


def _check_divided(header: Row, rows: Sequence[Row]) -> None:
    """Whole lines end up in one cell when they are quoted, or pasted into a workbook's first column."""
    if header.filled > 1 or not rows:
        return
    name, values = "".join(header.cells), ["".join(row.cells) for row in rows]
    for sign in DELIMITERS:
        if sign in name and all(sign in value for value in values):
            raise ValueError(
                f"the header {name!r:.40} is one cell, although it and every row hold {sign!r}; "
                "divide the lines into columns, or take that sign out of the header"
            )
    words = len(name.split())
    if words > 1 and all(len(value.split()) == words for value in values):
        log.warning("The sheet is read as the one column %r, as spaces do not separate columns", name)


def _check_is_no_row(header: Row, rows: Sequence[Row]) -> None:
    """Without a header, the first sample would name the columns, and never run."""

    def form(cell: str) -> str:
        ending = re.search(r"\w(\.[a-z]\w*)$", cell)
        return ending[1] if ending else re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else ""

    for place, cell in enumerate(header.cells):
        values = (value for row in rows for value in row.cells[place : place + 1])
        if rows and form(cell) and all(form(value) == form(cell) for value in values):
            raise ValueError(
                f"line {header.line} looks like a row, as {cell!r:.40} is like the values below it; "
                "the first line must name the columns"
            )


def _warn_of_strays(rows: Sequence[Row]) -> None:
    """A row of units or of totals cannot be told from data for sure, so it is kept, and pointed out."""
    if len(rows) > 1 and not rows[0].cells[0] and all(row.cells[0] for row in rows[1:]):
        log.warning("Line %s of the sheet is run as a row, although its first column is empty", rows[0].line)
    if rows and rows[-1].cells[0].lower().rstrip(":") in ("total", "totals", "sum", "grand total"):
        log.warning("Line %s of the sheet is run as a row, although it looks like a total", rows[-1].line)
    elif len(rows) > 1 and rows[-1].filled == 1 and rows[-1].line > rows[-2].line + 1 and rows[-2].filled > 1:
        log.warning("Line %s of the sheet is run as a row, although it looks like a note", rows[-1].line)


def variable_of(cell: str) -> str | None:
    """`Sample ID` is `Sample_ID`. Return None for what cannot name a variable."""
    letters = "".join(letter for letter in unicodedata.normalize("NFKD", cell) if not unicodedata.combining(letter))
    name = letters if re.fullmatch(r"\w*", letters, re.ASCII) else re.sub(r"\W+", "_", letters).strip("_")
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else None


def _names(header: Row) -> list[str]:
    """Return the variable of each column. A column without a name gets none."""
    names: dict[str, int] = {}
    for place, cell in enumerate(header.cells):
        if not cell:
            continue
        if (name := variable_of(cell)) is None:
            raise ValueError(
                f"{cell!r:.40} on line {header.line} cannot name a variable; the first line must name the columns, "
                "with a letter first, and no letters but A to Z"
            )
        if name in _RESERVED:
            raise ValueError(f"the column {name} would replace the job's own ${name}; give it another name")
        if names.setdefault(name, place) != place:
            raise ValueError(f"two columns on line {header.line} are both called {name}")
    by_place = {place: name for name, place in names.items()}
    return [by_place.get(place, "") for place in range(len(header.cells))]
