"""Splitting of CSV and TSV into cells, compared with the `csv` module."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.files.delimited import DelimitedGrid
from stream_nb.files.source import TextBuffer
from tests.files.formats import format_csv

CELLS = st.text(' ,;"\n\r\u00a0\u3000aé😀', max_size=6)
LINE_BREAKS = st.sampled_from(["\n", "\r\n", "\r"])


def split_text(text, width=2, max_rows=1000):
    """Return the line number and the cells of each row below the header."""
    data = text.encode()
    blocks = (data[start : start + 1000] for start in range(0, len(data), 1000))
    grid = DelimitedGrid(TextBuffer(blocks, "utf-8"), "label", 2**20)
    return [
        row
        for chunk in grid.read_chunks(1, width, max_rows)
        for row in zip(chunk.line_numbers.tolist(), chunk.to_lists(), strict=True)
    ]


def split_with_csv_module(text, delimiter):
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line_number = 1
    for cells in reader:
        if any(map(str.strip, cells)):
            rows.append((line_number, list(map(str.strip, cells))))
        line_number = reader.line_num + 1
    return rows[1:]


@given(st.lists(st.lists(CELLS, max_size=3)), st.sampled_from(",;\t|"), LINE_BREAKS)
def test_quoted_rows_are_split_as_the_csv_module_splits_them(rows, delimiter, line_break):
    table = [["a", "b", "label"], *([*row, "", "", ""][:3] if row else [] for row in rows)]
    lines = (format_csv([row], delimiter=delimiter, lineterminator="\r\n")[:-2] for row in table)
    text = line_break.join(lines)
    assert split_text(text, width=3, max_rows=2) == split_with_csv_module(text, delimiter)


@given(st.text(' ,"\n\raé', max_size=30))
def test_arbitrary_text_is_split_as_the_csv_module_splits_it_or_is_invalid(body):
    text = f"a,label\n{body}"
    expected_rows = dict(split_with_csv_module(text, ","))
    rows = dict(split_text(text))
    assert rows.keys() >= expected_rows.keys()
    assert all(cells == expected_rows[line] for line, cells in rows.items() if cells)


@pytest.mark.parametrize("padding_size", range(11))
def test_a_row_is_split_in_the_same_way_wherever_a_read_ends(padding_size):
    text = "a,label" + " " * padding_size + "\r\n" + '"x""\ny",z\r\n' * 8000
    assert split_text(text, max_rows=7000) == split_with_csv_module(text, ",")


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    "texts",
    [
        ['"win now', "see you", 'a 24"', "bye"],
        ['"win now', "see you"],
        ['"Hi" she said', '"open', '"open again', 'says "hi" too'],
        ["first", '"'],
    ],
)
def test_quotes_in_an_unquoted_file_are_text(texts, delimiter):
    for rows in ([[text, "x"] for text in texts], [["x", text] for text in texts]):
        text = "".join(f"{delimiter.join(row)}\n" for row in [["a", "label"], *rows])
        assert split_text(text) == list(enumerate(rows, 2))
