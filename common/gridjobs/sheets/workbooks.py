"""Sheets that are workbooks: .xlsx and .ods."""

from __future__ import annotations

import io
import logging
import zipfile
import zlib

from gridjobs.model import Size, format_indices
from gridjobs.sheets import titles
from gridjobs.sheets.grid import Grid, check_size
from gridjobs.sheets.table import Row, records

log = logging.getLogger(__name__)
MAX_UNPACKED_BYTES = 64 * 2**20
# What the libraries raise for a part that is missing or is not what it should be.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError, LookupError, TypeError, RuntimeError)


def parse_workbook(data: bytes, tab: str | None) -> list[dict[str, str]]:
    try:
        grid = _grid_of(data, tab)
    except _DAMAGE as error:
        raise ValueError(f"the workbook is damaged or has a password ({error})") from None
    return _records(grid)


def _grid_of(data: bytes, tab: str | None) -> Grid:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        sizes = {part.filename: part.file_size for part in archive.infolist()}
    if sum(sizes.values()) > MAX_UNPACKED_BYTES:
        raise ValueError(f"unpacked, it is larger than the limit of {Size(MAX_UNPACKED_BYTES)}; save it as CSV")
    if "xl/workbook.xml" in sizes:
        from gridjobs.sheets import xlsx

        return xlsx.read(data, tab)
    if "content.xml" in sizes:
        from gridjobs.sheets import ods

        return ods.read(data, tab)
    raise ValueError("it is a zip archive, but no .xlsx or .ods workbook; save it as one of those, or as CSV")


def _records(grid: Grid) -> list[dict[str, str]]:
    numbers, columns = sorted({row for row, _ in grid.cells}), [column for _, column in grid.cells] or [1]
    span = range(min(columns), max(columns) + 1)
    check_size(len(numbers) * len(span))
    rows = {number: [grid.cells.get((number, column), "") for column in span] for number in numbers}
    banners = {last[0] for first, last in grid.merged if last[1] > first[1]}
    lines = [
        titles.Line(number, rows[number], apart=number - 1 not in rows or number - 1 in banners)
        for number in numbers
        if not rows[number][0].startswith(("# ", "##"))
    ]
    top = titles.header_of(lines[: titles.SAMPLE]).number
    if top - 1 in rows and rows[top - 1][0].startswith("#"):
        titles.check_comment_above(*(titles.Line(number, rows[number], apart=False) for number in (top, top - 1)))
    for (row, column), (last, _) in grid.merged:
        # A cell that is merged downwards is shown beside each of its rows.
        for number in range(row + 1, min(last, numbers[-1]) + 1) if row > top and (row, column) in grid.cells else ():
            if number in rows:
                rows[number][column - span.start] = grid.cells[row, column]
    body = [Row(number, cells) for number, cells in rows.items() if number > top]
    if hidden := [row.line for row in body if row.line in grid.hidden_rows]:
        log.warning("Rows that are hidden or filtered out of the sheet are run too: %.200s", format_indices(hidden))
    return records(Row(top, rows[top]), body)
