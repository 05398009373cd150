"""From a sheet's path to its rows."""

from __future__ import annotations

import os

from gridjobs.model.errors import InvalidSpec
from gridjobs.sheets.delimited import parse_sheet
from gridjobs.sheets.files import decoded, read_bytes
from gridjobs.sheets.workbooks import parse_workbook


def read_sheet(path: str | os.PathLike[str]) -> list[dict[str, str]]:
    """Return each row of a CSV, TSV, .xlsx or .ods file as its values by variable name, fit for `array=`.

    `samples.xlsx#Run 7` names one of a workbook's sheets. A file that could be read in two ways is an `InvalidSpec`.
    """
    given = os.fspath(path)
    file, tab = _file_and_tab(given)
    data = read_bytes(file, "sheet")
    try:
        if data.startswith(b"PK\x03\x04"):
            return parse_workbook(data, tab)
        text = decoded(data, file, "sheet")
        if tab is not None:
            raise ValueError(f"it is text, so it has no sheet {tab!r}")
        return parse_sheet(text)
    except ValueError as error:
        raise InvalidSpec(f"The sheet {given}: {error}") from None


def _file_and_tab(path: str) -> tuple[str, str | None]:
    for end in (len(path), *(place for place, sign in enumerate(path) if sign == "#")):
        if os.path.isfile(os.path.expanduser(path[:end])):
            return path[:end], path[end + 1 :] or None
    return path, None
