"""Sheets that are text: CSV, TSV and the like, also as a Markdown table or in a fence."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from itertools import islice

from gridjobs.sheets import titles
from gridjobs.sheets.table import DELIMITERS, Row, records, trimmed

_END = "end"
_FENCE = re.compile(r"\s*(`{3,}|~{3,})[ \w-]*\s*")
_RULE = re.compile(r"\s*\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?)?\s*")
_ROWS_TRIED = 20


def parse_sheet(text: str) -> list[dict[str, str]]:
    lines = _unfenced(text.split("\n"))
    declared = re.fullmatch(r'"?sep=(.)\W*', lines[0], re.IGNORECASE)
    places = (place for place in range(bool(declared), len(lines)) if not _is_passed_over(lines[place]))
    sample = list(islice(places, titles.SAMPLE))

    def delimiters(place: int) -> list[str]:
        below = [lines[other] for other in sample if other > place][:_ROWS_TRIED]
        return [declared[1]] if declared else _delimiters(lines[place], below)

    top = titles.header_of([_line(lines, place, delimiters(place)[0]) for place in sample]).number - 1
    delimiter, *others = delimiters(top)
    if others:
        raise ValueError(
            f"both {delimiter!r} and {others[0]!r} could separate the columns of line {top + 1}; "
            f"put the cell that holds the other in quotes, or make sep={delimiter} or sep={others[0]} the first line"
        )
    if top and lines[top - 1].startswith("#"):
        titles.check_comment_above(_line(lines, top, delimiter), _line(lines, top - 1, delimiter))
    if delimiter == "|" and _RULE.fullmatch("".join(lines[top + 1 : top + 2])):
        lines[top + 1] = ""
    header, *rows = _rows(lines, top, delimiter)
    if delimiter == "|" and not any(row.cells[0] for row in (header, *rows) if row.cells[1:]):
        header, *rows = (Row(row.line, row.cells[1:] or row.cells) for row in (header, *rows))
    return records(header, rows)


def _unfenced(lines: list[str]) -> list[str]:
    """Blank out a Markdown fence round the table, and the words that lead up to it."""
    fences = [place for place, line in enumerate(lines) if _FENCE.fullmatch(line)]
    if not fences or "".join(lines[: fences[0]]).count('"') % 2:
        return lines
    start, end = fences[0], (*fences, len(lines))[1]
    before = [place for place in range(start) if not _is_passed_over(lines[place])]
    after = [place for place in range(end + 1, len(lines)) if not _is_passed_over(lines[place])]
    if outside := before[1:] or after:
        raise ValueError(
            f"line {outside[0] + 1} is outside the Markdown fence of line {start + 1}; leave only the table in the file"
        )
    return [line if start < place < end else "" for place, line in enumerate(lines)]


def _is_empty(line: str) -> bool:
    return not line.strip(f'{DELIMITERS}" \r\xa0')


def _is_passed_over(line: str) -> bool:
    """Empty lines and comments are. `#id,name` is a header."""
    if line.startswith("#") and not line.startswith(("# ", "##")):
        return sum(not _is_empty(cell) for cell in re.split(f"[{DELIMITERS}]", _unquoted(line))) < 2
    return _is_empty(line) or line.startswith("#") or bool(_RULE.fullmatch(line))


def _unquoted(line: str) -> str:
    return re.sub(r'"[^"]*"', "x", line)


def _is_spaced(line: str, sign: str) -> bool:
    return 0 < line.count(sign) == line.count(f"{sign} ")


def _delimiters(header: str, below: Sequence[str]) -> list[str]:
    """Return what may separate the header's columns. A cell can hold another separator, so the rows have a say."""
    header = re.sub(r"(?<=[,;|])\t+(?=\S)", " ", _unquoted(header))
    rows = _unquoted("\n".join(below)).split("\n") if below else []
    signs = sorted((sign for sign in DELIMITERS if sign in header), key=header.count, reverse=True) or [","]
    fits = {sign: sum(row.count(sign) == header.count(sign) for row in rows) for sign in signs}
    if "\t" in signs and (fits["\t"] or not any(fits.values())):
        return ["\t"]
    outside_brackets = re.sub(r"\([^()]*\)|\[[^][]*\]", "", header)
    signs = [sign for sign in signs if fits[sign] == max(fits.values())]
    signs = [sign for sign in signs if sign in outside_brackets] or signs
    signs = [sign for sign in signs if not _is_spaced(header, sign)] or signs
    return signs if fits[signs[0]] else signs[:1]


def _line(lines: list[str], place: int, delimiter: str) -> titles.Line:
    text = lines[place]
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"line {place + 1} cannot be read: {error}") from None
    spaced = delimiter in ",;" and _is_spaced(_unquoted(text).rstrip(f"{delimiter} "), delimiter)
    return titles.Line(place + 1, list(map(trimmed, cells)), _is_empty(lines[place - 1]), delimiter, spaced)


def _rows(lines: list[str], top: int, delimiter: str) -> list[Row]:
    """Return the rows that are not empty, from the line `top` on."""
    # Python's reader lets an open quote run to the end, where it then swallows the mark.
    reader = csv.reader((f"{line}\n" for line in (*lines[top:], _END)), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], top + 1
    try:
        for cells in reader:
            rows.append(Row(line, list(map(trimmed, cells))))
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} cannot be read: {error}") from None
    if rows[-1].line <= len(lines):
        raise ValueError(f"a quote on line {rows[-1].line} is never closed")
    return [rows[0], *(row for row in rows[1:-1] if row.filled)]
