"""Reads a sheet of an OpenDocument workbook, which stores the text that each cell shows."""

from __future__ import annotations

import io
import re

from odfdo import Document, Element

from gridjobs.sheets.grid import Grid, Place, check_size, choose, refusal, without_value
from gridjobs.sheets.table import trimmed

_ERROR = re.compile(r"#[A-Z/0]+[!?]?|Err:\d+")
_VALUES = ("office:string-value", "office:value", "office:date-value", "office:time-value", "office:boolean-value")
_FILLED = "*[text:p or @office:value-type or @table:formula]"


def _attribute(element: Element, name: str) -> str:
    return element.get_attribute_string(name) or ""


def _count(element: Element, what: str) -> int:
    return int(_attribute(element, f"table:number-{what}") or 1)


def read(data: bytes, tab: str | None) -> Grid:
    document = Document(io.BytesIO(data))
    sheets = {_attribute(sheet, "table:name"): sheet for sheet in document.body.get_elements("table:table")}
    hiding = document.body.get_elements("//style:style[style:table-properties/@table:display='false']")
    hidden = {_attribute(style, "style:name") for style in hiding}
    in_use = [
        name
        for name, sheet in sheets.items()
        if _attribute(sheet, "table:style-name") not in hidden
        and sheet.get_elements(f"(.//table:table-row/{_FILLED})[1]")
    ]
    grid, number = Grid(), 1
    for row in sheets[choose(tab, list(sheets), in_use)].get_elements(".//table:table-row"):
        numbers = range(number, number := number + _count(row, "rows-repeated"))
        if _add_row(grid, row, numbers) and _attribute(row, "table:visibility") in ("collapse", "filter"):
            grid.hidden_rows.update(numbers)
    return grid


def _add_row(grid: Grid, row: Element, numbers: range) -> bool:
    """Say whether it shows anything. Empty cells are repeated to the sheet's end, so they are only counted."""
    column, before = 1, len(grid.cells)
    for cell in row.children:
        place = numbers.start, column
        columns = range(column, column := column + _count(cell, "columns-repeated"))
        if cell.tag == "table:table-cell" and (text := trimmed(_text(place, cell))):
            check_size(len(grid.cells) + len(numbers) * len(columns))
            grid.cells |= {(down, across): text for down in numbers for across in columns}
            last = place[0] + _count(cell, "rows-spanned") - 1, place[1] + _count(cell, "columns-spanned") - 1
            if last != place:
                grid.merged.append((place, last))
    return len(grid.cells) > before


def _text(place: Place, cell: Element) -> str:
    paragraphs = [child.inner_text for child in cell.children if child.tag == "text:p"]
    if paragraphs:
        if _ERROR.fullmatch(paragraphs[0]) and _attribute(cell, "table:formula"):
            raise refusal(place, f"shows the error {paragraphs[0]}")
        return "\n".join(paragraphs)
    # Some programs store the value alone.
    value = next(filter(None, (_attribute(cell, name) for name in _VALUES)), "")
    if not value and _attribute(cell, "table:formula") and _attribute(cell, "office:value-type") != "string":
        raise without_value(place)
    return value.removesuffix(".0") if _attribute(cell, "office:value") else value
