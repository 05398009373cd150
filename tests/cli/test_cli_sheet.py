"""Sample sheets as people save them."""

import contextlib
import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from gridjobs import InvalidSpec
from gridjobs.cli.sheet import parse_sheet, read_sheet

ROWS = [{"sample": "007", "note": "Zoë, 1.10"}, {"sample": "b", "note": ""}]
CLEAN = 'sample,note\n007,"Zoë, 1.10"\nb,\n'
TABS = "sample\tnote\n007\tZoë, 1.10\nb\t\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("cp1252"),
        TABS.encode("utf-16"),
        TABS.replace("\t", ";").encode(),
        ("sep=;\n" + TABS.replace("\t", ";")).encode(),
        ("#" + TABS).encode(),
        ("# made by a tool, on Monday\n" + CLEAN + "# the end\n").encode(),
        ("My samples,\n,\n" + CLEAN + ",\n\n").encode(),
        (CLEAN.replace("\n", ",,\n")).encode(),
        ' sample , note\n007 , "Zoë, 1.10"\nsample,note\n b,'.encode(),
    ],
)
def test_the_ways_to_save_one_sheet(data):
    Path("sheet").write_bytes(data)
    assert read_sheet("sheet") == ROWS


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n3\n4,5\n", "line 3 has 1 of"),
        (b"a,b\n1,2,3\n", "line 2 has '3' in column 3"),
        (b"name\nSmith, J\nJones, K\n", "column 2"),
        (b'a,b\n1,"open\n2,3\n', "never closed"),
        (b"a,a\n1,2\n", "both called a"),
        (b"1,2\n3,4\n", "must name the columns"),
        (b"PATH,b\n1,2\n", "own \\$PATH"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"a\0,\0b\0", "not text"),
    ],
)
def test_what_is_unclear_is_refused(data, words):
    Path("sheet").write_bytes(data)
    with pytest.raises(InvalidSpec, match=words):
        read_sheet("sheet")


def test_one_column_and_no_rows():
    assert parse_sheet("file\na b;c\nd\n") == [{"file": "a b;c"}, {"file": "d"}]
    assert parse_sheet("a,b\n") == []


def test_rows_of_units_and_totals_are_pointed_out(caplog):
    assert len(parse_sheet("sample,size\n,MB\na,1\nTotal,1\n")) == 3
    assert [message[:6] for message in caplog.messages] == ["Line 2", "Line 4"]


values = st.text("ab1 ,;\t|\"'\né", min_size=1).filter(lambda value: value == value.strip())


@given(st.integers(2, 4), st.sampled_from(",;\t|"), st.data())
def test_what_a_csv_writer_writes_is_read_back(width, delimiter, data):
    names = [f"column{place}" for place in range(width)]
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, values)), max_size=4))
    writer = csv.DictWriter(text := io.StringIO(), names, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    assert parse_sheet(text.getvalue()) == rows


@given(st.text('ab#1 ,;\t"\n\r='))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(ValueError):
        assert all(name.isidentifier() for row in parse_sheet(text) for name in row)
