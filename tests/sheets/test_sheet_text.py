"""Sample sheets as people save them."""

import contextlib
import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from gridjobs import InvalidSpec, read_sheet
from gridjobs.sheets.delimited import parse_sheet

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
        ("Run 7\n" + TABS.replace("\t", ";")).encode(),
        ("Run 7;\n" + TABS.replace("\t", ";")).encode(),
        ("Liver study, March\n" + CLEAN).encode(),
        ("#Liver study, March\n" + CLEAN).encode(),
        ("Liver, lung, and skin\nby Ann\n\n" + CLEAN).encode(),
        ("Liver study, March\n" + TABS).encode(),
        ("```csv\n" + CLEAN + "```\n").encode(),
        ("Here it is, as CSV:\n\n```\n" + TABS + "```").encode(),
        "| sample | note |\n|---|:--|\n| 007 | Zoë, 1.10 |\n| b | |\n".encode(),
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
        (b"PK\x03\x04", "damaged"),
        (b"\xd0\xcf\x11\xe0", "old .xls"),
        (b"Run 7\nliver;lung\na;b\n", "line 1 may be a title"),
        (b"Liver study, March\ntissue,group\na,b\n", "line 1 may be a title"),
        (b"Liver study,March\nsample,reads\na,1\n", "line 1 may be a title"),
        (b"Liver study, March\ntissue, dose\na, 1\n", "line 1 may be a title"),
        (b"Patient, March\nsample,reads\na,1\n", "line 1 may be a title"),
        (b"Run 7\nsample\na\n", "line 1 may be a title"),
        (b"Sample ID\nSmith, J\nJones, K2\n", "column 2"),
        (b"id;x,y\na;1,2\n", "could separate the columns"),
        (b'"sample,reads"\n"a,1"\n', "is one cell"),
        (b"```\na,b\n1,2\n```\n3,4\n", "line 5 is outside the Markdown fence"),
        (b"a,b\n1,2\n```\n", "Markdown fence"),
        pytest.param(b"a\n" + b"1\n" * 100_001, "limit of 100,000 rows", id="rows"),
        (b"a\0,\0b\0", "not text"),
    ],
)
def test_what_is_unclear_is_refused(data, words):
    Path("sheet").write_bytes(data)
    with pytest.raises(InvalidSpec, match=words):
        read_sheet("sheet")


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("id;length, in mm\na;1,5\n", {"id": "a", "length_in_mm": "1,5"}),
        ("id;size (w,h,d)\na;1,2,3\n", {"id": "a", "size_w_h_d": "1,2,3"}),
        ("id,a|b|c\n1,2\n", {"id": "1", "a_b_c": "2"}),
        ("id|w,h\na|1\n", {"id": "a", "w_h": "1"}),
        ("sep=;\nid;x,y\na;1,2\n", {"id": "a", "x_y": "1,2"}),
        ("id,\tn\na,\t1\n", {"id": "a", "n": "1"}),
        ("Run 7\ntissue;dose\na;1\n", {"tissue": "a", "dose": "1"}),
        ("Cell type,dose\ncontrol,none\na,5\n", {"Cell_type": "control", "dose": "none"}),
        ("sample, group\na,b\n", {"sample": "a", "group": "b"}),
        ('a,b\n"x\n```\ny",1\n', {"a": "x\n```\ny", "b": "1"}),
    ],
)
def test_the_header_and_its_separator_are_found(text, row):
    assert parse_sheet(text)[0] == row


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


@given(st.text('ab#1 ,;|`-\t"\n\r='))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(ValueError):
        assert all(name.isidentifier() for row in parse_sheet(text) for name in row)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Project,Liver\nOperator,Ann\n\nsample,n\na,1\nb,2", "line 4 be the header"),
        ("s1,3x\ns2,4x", "cannot name a variable"),
        ("s1,liver\ns2,lung\ns10,skin", "line 1 looks like a row"),
        ("liver,a.fq\nlung,b.fq", "line 1 looks like a row"),
        ("sample,Größe\na,1", "no letters but A to Z"),
        ("| sample | n |\n| --- | --- |\n| a | 1 |\nThat is all.", "1 of the header's 2 columns"),
    ],
)
def test_a_row_or_a_title_never_passes_for_the_header(text, words):
    with pytest.raises(ValueError, match=words):
        parse_sheet(text)


def test_headers_with_digits_and_qiimes_types_are_no_rows():
    assert parse_sheet("fastq_1,R2,p.value\na.fq,b_R2.fq,0.1") == [
        {"fastq_1": "a.fq", "R2": "b_R2.fq", "p_value": "0.1"}
    ]
    assert parse_sheet("#SampleID\tCode\n#q2:types\tcategorical\ns1\tAC") == [{"SampleID": "s1", "Code": "AC"}]


def test_a_header_or_row_that_is_written_as_a_comment_does_not_vanish_silently(caplog):
    for header in ("# sample;dose", "# sample; dose", "## Sample ID;dose"):
        with pytest.raises(ValueError, match="line 1 is a comment, but looks like the header"):
            parse_sheet(f"{header}\nliver;low\nlung;high")
    for title in ("# sample,dose\n", "# Liver study, March", "# Samples"):
        assert parse_sheet(f"{title}\ngene,dose\na,1\n# the end") == [{"gene": "a", "dose": "1"}]
    assert not caplog.messages
    parse_sheet("# tissue;dose\nliver;low\nlung;high")
    assert parse_sheet("sample;dose\n# 1;5\n# 2;6\nctrl;7") == [{"sample": "ctrl", "dose": "7"}]
    assert caplog.messages == [
        "Line 1 of the sheet is left out as a comment, although it looks like the header",
        "Lines of the sheet that look like rows are left out as comments: 2-3",
    ]
