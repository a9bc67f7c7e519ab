"""Conversion of a table's columns: numbers, ids and labels."""

import datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.files.chunks import MAX_CHUNK_ROWS
from stream_nb.files.reader import read_file
from stream_nb.settings import Settings
from tests.files.formats import format_csv, format_xlsx


@pytest.mark.parametrize(
    ("cells", "expected_values"),
    [
        (["3.5", "+3.5", "35e-1", ".5", "\u22123"], [3.5, 3.5, 3.5, 0.5, -3]),
        (["1,234.5", "$1,234.50", "1,234", "1,234,567"], [1234.5, 1234.5, 1234, 1234567]),
        (["1.234,5", "1 234,5", "1,234", "1.234", "5 €"], [1234.5, 1234.5, 1.234, 1234, 5]),
        (["４７２.５６", "－３．５", "１２％"], [472.56, -3.5, 0.12]),
        (["1.234", "12%"], [1.234, 0.12]),
        (
            ["($4.89)", "(5)", "$(1,200.50)", "12.50-", "- $21.50"],
            [-4.89, -5, -1200.5, -12.5, -21.5],
        ),
        (
            ["CHF 8.00", "USD -3", "R$ 2.5", "7.25 DR", "₹1,23,456.50"],
            [8, -3, 2.5, -7.25, 123456.5],
        ),
        (["-4,89 EUR", "1.200,00EUR", "12 kr.", "9,99 zł", "Rs.15"], [-4.89, 1200, 12, 9.99, 15]),
        (["INC 123", "CAD-12", "10+", "(5", "1-2", "(-5)", "%5", "5 kg"], None),
        (["1", "2", "n/a", ""], [1, 2, "n/a", None]),
        (["007", "192.168.100.200", "1e999", "31.01.2026", "1_000", "--1"], None),
        (["so", "no", "to", "go", "1,000", "7"], ["so", "no", "to", "go", "1,000", 7]),
    ],
)
def test_numeric_cells_are_parsed_and_other_cells_remain_text(cells, expected_values, read_rows):
    rows = read_rows(format_csv([["n", "label"], *[[cell, "x"] for cell in cells]]))
    assert [row["features"]["n"] for row in rows] == (expected_values or cells)


@pytest.mark.parametrize(("decimal_mark", "expected_value"), [(".", 1234), (",", 1.234)])
def test_the_decimal_mark_is_provided_or_inferred_from_another_column(
    decimal_mark, expected_value, read_rows
):
    assert read_rows("n;label\n1,234;x\n", decimal_mark)[0]["features"]["n"] == expected_value
    assert read_rows(f"n;m;label\n1,234;2{decimal_mark}5;x\n")[0]["features"]["n"] == expected_value


def test_a_number_has_the_same_value_in_every_chunk(read_rows):
    rows = read_rows("n;m;label\n1,5;1.5;x\n" + "1.234;1.234;x\n" * MAX_CHUNK_ROWS)
    assert rows[1]["features"] == rows[-1]["features"] == {"n": 1234, "m": 1.234}


def test_ids_categories_and_labels_remain_text(read_rows):
    rows = read_rows("id,v,label\n007,1.10,1.10\n7.0,1.1,1.1\n", fields=(("v", "category"),))
    assert rows == [
        {"id": "007", "features": {"v": "1.10"}, "label": "1.10"},
        {"id": "7", "features": {"v": "1.1"}, "label": "1.1"},
    ]


def test_workbook_dates_and_booleans_become_text(read_rows):
    [row] = read_rows(format_xlsx([["id", "day", "label"], [7.0, datetime.date(2026, 3, 1), True]]))
    assert row == {"id": "7", "features": {"day": "2026-03-01"}, "label": "true"}


def test_options_match_column_names_case_insensitively(read_rows):
    content = "Shop,No.,Text,Lang,Queue,Labeller\na,1,hi,en,ops,ana\na,2,hei,fi,ops,ana\n"
    rows = read_rows(
        content, id_at=("shop", "no."), label_at="queue", features_at="text", where="lang=en"
    )
    example = {"id": "a|1", "features": {"Text": "hi"}, "label": "ops", "labeller": "ana"}
    assert rows == [example, "skipped"]


def test_a_table_can_contain_only_labels_or_only_events(read_rows):
    assert read_rows("id,label\ne1,yes\n") == [{"id": "e1", "label": "yes"}]
    assert read_rows("Report\nid,a,b\ne1,x,y\n") == [{"id": "e1", "features": {"a": "x", "b": "y"}}]
    assert read_rows("text\nhello\n")[0]["features"] == {"text": "hello"}


def test_the_classes_option_determines_the_case_of_labels(read_rows):
    content = "n,label\n1,a\n2,A\n"
    assert [row["label"] for row in read_rows(content, classes=("A",))] == ["A", "A"]
    assert [row["label"] for row in read_rows(content, classes=("a", "A"))] == ["a", "A"]


def test_a_field_rule_matches_its_column_case_insensitively(read_rows):
    [row] = read_rows("Version,label\n1.10,x\n", fields=(("version", "category"),))
    assert row["features"] == {"Version": "1.10"}


def test_labels_that_a_data_frame_wrote_as_floats_get_a_note(read_batches):
    [batch] = read_batches("n,label\n1,1.0\n2,0.0\n3,\n")
    assert batch.decoded.labels == ["1.0", "0.0", None]
    assert "'1.0' is not the class '1'" in batch.notes[0]


@pytest.mark.parametrize("format_table", [format_csv, format_xlsx])
def test_repeated_columns_are_one_list(format_table, read_rows):
    table = [
        ["Labels", "label", "Labels", "labels"],
        ["sso", "x", 7, "ui"],
        [None, "y", "docs", None],
    ]
    for options in ({}, {"features_at": "labels"}):
        rows = read_rows(format_table(table), **options)
        assert [row["features"] for row in rows] == [
            {"Labels": ["sso", 7, "ui"]},
            {"Labels": ["docs"]},
        ]


@pytest.mark.parametrize("format_table", [format_csv, format_xlsx])
def test_unnamed_last_columns_are_features_where_they_have_a_value(format_table, read_rows):
    table = [["label", "text", None, None], ["ham", "hi"], ["spam", "win", " call", "today"]]
    assert [row["features"] for row in read_rows(format_table(table))] == [
        {"text": "hi"},
        {"text": "win", "column 3": "call", "column 4": "today"},
    ]


def test_unnamed_last_columns_do_not_turn_labels_into_examples(read_rows):
    assert read_rows("id,label,,\ne1,yes,,\n") == [{"id": "e1", "label": "yes"}]


@pytest.mark.parametrize("date", ["01/02/2024", "1/31/2024 9:15", "31.01.2024", "2024/01/31"])
def test_a_date_in_a_local_format_remains_text_and_gets_a_note(date, read_batches):
    content = f"opened,label\n{date},x\n"
    [batch] = read_batches(content)
    assert msgspec.json.decode(batch.decoded.features[0]) == {"opened": date}
    assert f"line 2: '{date}' in 'opened' is read as text" in batch.notes[0]
    assert read_batches(content, fields=(("opened", "category"),))[0].notes == []


def test_workbook_escapes_are_decoded(read_rows):
    [row] = read_rows(
        format_xlsx([["a", "label"], ["one_x000D_\ntwo _xD83D__xDE00_ _xD83D_", "x"]])
    )
    assert row["features"] == {"a": "one\r\ntwo \U0001f600 \ufffd"}


JSON_NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,16})(\.0{0,6}[0-9]{1,9}0{0,2})?", fullmatch=True)
WORDS = st.text(st.characters(codec="utf-8")).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(JSON_NUMBERS, WORDS), min_size=1, max_size=5))
def test_features_have_the_json_text_that_generated_ids_depend_on(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "canonical"
    table = [["n", "t", "label"], *([*row, "x"] for row in rows)]
    path.write_bytes(format_csv(table, lineterminator="\r\n").encode())
    [batch] = read_file(str(path), Settings())
    assert list(batch.decoded.features) == [
        msgspec.json.encode({"n": msgspec.json.decode(number), "t": text}) for number, text in rows
    ]
