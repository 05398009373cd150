"""Reads a sheet of an Excel workbook, which stores each value and its format, but not the text that is shown."""

from __future__ import annotations

import io
import logging
import warnings
from typing import Any

import openpyxl

from gridjobs.sheets.formats import shown
from gridjobs.sheets.grid import Grid, Place, check_size, choose, refusal, without_value
from gridjobs.sheets.table import trimmed

log = logging.getLogger(__name__)


def _load(data: bytes, *, data_only: bool) -> openpyxl.Workbook:
    # It warns of each feature that it could not save again.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return openpyxl.load_workbook(io.BytesIO(data), data_only=data_only, keep_links=False)


def _cells(sheet: Any) -> dict[Place, Any]:
    """The public ways make a cell for each place up to the last one with a style, which may be billions."""
    return {place: cell for place, cell in sheet._cells.items() if cell.value is not None}  # noqa: SLF001


def read(data: bytes, tab: str | None) -> Grid:
    book = _load(data, data_only=False)
    in_use = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible" and _cells(sheet)]
    sheet = book[choose(tab, [sheet.title for sheet in book.worksheets], in_use)]
    cells = _cells(sheet)
    check_size(len(cells))
    if formulas := [place for place, cell in cells.items() if cell.data_type == "f"]:
        stored = _load(data, data_only=True)[sheet.title]
        cells |= {place: stored.cell(*place) for place in formulas}
        if all(cells[place].value == 0 and cells[place].data_type == "n" for place in formulas):
            log.warning("Every formula in the sheet has the stored value 0, as if it had never been calculated")
    return Grid(
        {place: text for place, cell in cells.items() if (text := _text(place, cell))},
        [((area.min_row, area.min_col), (area.max_row, area.max_col)) for area in sheet.merged_cells.ranges],
        {number for number, row in sheet.row_dimensions.items() if row.hidden},
    )


def _text(place: Place, cell: Any) -> str:
    if cell.data_type == "e":
        raise refusal(place, f"shows the error {cell.value}")
    if cell.value is None:
        if cell.data_type == "n":
            raise without_value(place)
        return ""
    try:
        return trimmed(shown(cell.value, cell.number_format))
    except ValueError:
        problem = (
            f"has the format {cell.number_format!r}, which cannot be shown here; choose a plainer one, or save as CSV"
        )
        raise refusal(place, problem) from None
