"""One sheet of a workbook, whichever its format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_CELLS = 2_000_000
Place = tuple[int, int]


@dataclass
class Grid:
    """`cells` has the text of those that show any, by row and column from 1. `merged` has the corners of each range."""

    cells: dict[Place, str] = field(default_factory=dict)
    merged: list[tuple[Place, Place]] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(f"it has more than the limit of {MAX_CELLS:,} cells")


def refusal(place: Place, problem: str) -> ValueError:
    row, column, letters = *place, ""
    while column:
        column, letter = divmod(column - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return ValueError(f"cell {letters}{row} {problem}")


def without_value(place: Place) -> ValueError:
    return refusal(place, "has a formula with no stored value; open the file in a spreadsheet program and save it")


def choose(wanted: str | None, names: Sequence[str], in_use: Sequence[str]) -> str:
    """`in_use` are the sheets that are neither hidden nor empty."""
    if wanted is not None and wanted not in names:
        raise ValueError(f"it has no sheet {wanted!r}, only {', '.join(map(repr, names))}")
    if wanted is None and len(in_use) > 1:
        raise ValueError(
            f"it has the sheets {', '.join(map(repr, in_use))}; choose one by adding its name to the path: #{in_use[0]}"
        )
    if wanted is None and not in_use:
        raise ValueError("it is empty; its first line must name the columns")
    return in_use[0] if wanted is None else wanted
