"""Workbooks, with their cells as they are shown."""

import contextlib
import datetime as dt
import subprocess
import sys
import zipfile
from pathlib import Path

import odfdo
import openpyxl
import pytest
from hypothesis import given, strategies as st

from gridjobs import InvalidSpec, read_sheet
from gridjobs.sheets.formats import shown

MOMENT = dt.datetime.fromisoformat("2024-02-01 14:05:09")


def book_of(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def read(book, tab=""):
    book.save("s.xlsx")
    return read_sheet(f"s.xlsx{tab}")


def rewrite(path, part, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts[part]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new) if name == part else data)


def test_a_header_that_is_written_as_a_comment_is_refused():
    with pytest.raises(InvalidSpec, match="line 1 is a comment, but looks like the header"):
        read(book_of(["# sample", "dose"], ["liver", "low"], ["lung", "high"]))


def test_excel_cells_are_as_they_are_shown():
    cases = [
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-5, "General", "0.00001"),
        (123456789012345, "General", "123456789012345"),
        (100, "@", "100"),
        (" 007 ", "General", "007"),
        (7, "000", "007"),
        (7, '"S"000', "S007"),
        (12345, "000\\-000", "012-345"),
        (2.675, "0.00", "2.68"),
        (1.5, "0.0#", "1.5"),
        (-1234567.5, "#,##0.00", "-1,234,567.50"),
        (-5, "0_);[Red](0)", "(5)"),
        (12, "#,##0.00\\ [$€-407]", "12.00 €"),
        (0.15, "0%", "15%"),
        (0.000999999, "0.00E+00", "1.00E-03"),
        (True, "General", "TRUE"),
        (MOMENT, "mm-dd-yy", "2024-02-01"),
        (MOMENT, "dd/mm/yyyy hh:mm", "01/02/2024 14:05"),
        (MOMENT, "d-mmm-yy", "1-Feb-24"),
        (MOMENT.time(), "h:mm:ss AM/PM", "2:05:09 PM"),
        (dt.timedelta(hours=26, minutes=3), "[h]:mm:ss", "26:03:00"),
    ]
    book = book_of(["value"], *([value] for value, _, _ in cases))
    for number, (_, code, _) in enumerate(cases, 2):
        book.active.cell(number, 1).number_format = code
    assert [row["value"] for row in read(book)] == [text for _, _, text in cases]


@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.datetimes(max_value=MOMENT), st.text('0#?,.%E+;"[]\\ymdhs/')
)
def test_any_format_is_shown_or_refused(value, code):
    with contextlib.suppress(ValueError):
        assert isinstance(shown(value, code), str)


def test_a_merged_title_merged_cells_and_hidden_rows(caplog):
    book = book_of([None, "Liver study"], [None, "tissue", "group"], [None, "a", "x"], [None, "b"], [None, "c"])
    book.active.merge_cells("B1:C1")
    book.active.merge_cells("C3:C4")
    book.active.row_dimensions[4].hidden = True
    book.active["XFD1048576"].number_format = "0"
    assert [(row["tissue"], row["group"]) for row in read(book)] == [("a", "x"), ("b", "x"), ("c", "")]
    assert caplog.messages == ["Rows that are hidden or filtered out of the sheet are run too: 4"]


def test_one_of_several_sheets_must_be_named():
    book = book_of(["a"], [1])
    book.create_sheet("empty")
    book.create_sheet("Run #7").append(["b"])
    book["Run #7"].append([2])
    with pytest.raises(InvalidSpec, match="the sheets 'Sheet', 'Run #7'; choose one"):
        read(book)
    with pytest.raises(InvalidSpec, match="no sheet 'x'"):
        read(book, "#x")
    assert read(book, "#Run #7") == [{"b": "2"}]
    book["Run #7"].sheet_state = "hidden"
    assert read(book) == [{"a": "1"}]


def test_a_formula_gives_its_stored_value():
    with pytest.raises(InvalidSpec, match="cell B2 has a formula with no stored value"):
        read(book_of(["a", "b"], [1, "=A2+2"]))
    rewrite("s.xlsx", "xl/worksheets/sheet1.xml", b"</f>", b"</f><v>3</v>")
    assert read_sheet(Path("s.xlsx")) == [{"a": "1", "b": "3"}]


def test_what_a_workbook_cannot_tell_is_refused():
    with pytest.raises(InvalidSpec, match="cell A2 shows the error #N/A"):
        read(book_of(["a"], ["#N/A"]))
    with pytest.raises(InvalidSpec, match="is one cell"):
        read(book_of(["sample;reads"], ["a;1"]))
    (book := book_of(["a"], [0.5])).active["A2"].number_format = "# ?/?"
    with pytest.raises(InvalidSpec, match="cell A2 has the format"):
        read(book)
    rewrite("s.xlsx", "xl/worksheets/sheet1.xml", b"</row>", b"")
    with pytest.raises(InvalidSpec, match="damaged"):
        read_sheet("s.xlsx")
    with zipfile.ZipFile("s.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/workbook.xml", bytes(65 * 2**20))
    with pytest.raises(InvalidSpec, match="unpacked, it is larger than the limit"):
        read_sheet("s.xlsx")


def cell(text="", **attributes):
    named = "".join(f' {name.replace("__", ":").replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f"<table:table-cell{named}>{text and f'<text:p>{text}</text:p>'}</table:table-cell>"


def row(*cells, more=""):
    return f"<table:table-row {more}>{''.join(cells)}</table:table-row>"


def read_ods(*rows):
    document = odfdo.Document("spreadsheet")
    document.body.clear()
    document.body.append(odfdo.Element.from_tag(f'<table:table table:name="one">{"".join(rows)}</table:table>'))
    document.save("s.ods")
    return read_sheet("s.ods")


def test_open_document_cells_are_as_they_are_shown(caplog):
    rest = cell(table__number_columns_repeated=16000)
    assert read_ods(
        row(cell("Liver study", table__number_columns_spanned=2), "<table:covered-table-cell/>", rest),
        row(cell("tissue"), cell("dose"), rest),
        row(
            cell("007", office__value_type="float", office__value=7),
            cell('a<text:s text:c="2"/><text:span>b</text:span>'),
        ),
        row(cell("x", table__number_columns_repeated=2), more='table:visibility="filter"'),
        row(cell(office__value_type="float", office__value=3.0)),
        row(rest, more='table:number-rows-repeated="1048000"'),
    ) == [{"tissue": "007", "dose": "a  b"}, {"tissue": "x", "dose": "x"}, {"tissue": "3", "dose": ""}]
    assert "are run too: 4" in caplog.text


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (row(cell("#DIV/0!", table__formula="of:=1/0")), "cell A2 shows the error #DIV/0!"),
        (row(cell(table__formula="of:=1+1")), "no stored value"),
        (row(cell("x", table__number_columns_repeated=9999), more='table:number-rows-repeated="999999"'), "limit of"),
    ],
)
def test_what_an_open_document_cannot_tell_is_refused(last, words):
    with pytest.raises(InvalidSpec, match=words):
        read_ods(row(cell("a")), last)


def test_reading_text_loads_neither_a_workbook_library_nor_the_client():
    Path("s.csv").write_text("a\n1\n")
    heavy = "{'openpyxl', 'odfdo', 'gridjobs.client', 'httpx'}"
    program = f"import sys, gridjobs; print(gridjobs.read_sheet('s.csv'), {heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[{'a': '1'}] set()\n"
