"""Real-world variants of a file give the same rows, or an error that names the cause."""

import csv
import gzip
import io
import json
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.errors import UsageError
from stream_nb.files.chunks import MAX_CHUNK_ROWS
from stream_nb.files.reader import FileOptions, read_file
from stream_nb.settings import Settings
from tests.files.formats import format_csv, format_xlsx
from tests.messages.decoding import describe_rows

TABLE = [
    ["id", "outlook", "load", "note", "label"],
    ["r1", "Sunny", 20.5, 'café, "open"', "yes"],
    ["r2", "Rain", -1200, "two\nlines", "no"],
    ["r3", "Rain", 0.125, None, "yes"],
]
EXPECTED_ROWS = [
    {"id": row[0], "features": dict(zip(TABLE[0][1:-1], row[1:-1], strict=True)), "label": row[-1]}
    for row in TABLE[1:]
]
TITLE_ROWS = [["Weather report"], ["Exported", "2026-03-01"], []]


def map_cells(function):
    return [[None if cell is None else function(cell) for cell in row] for row in TABLE]


CSV = format_csv(TABLE)
JSON_LINES = "".join(json.dumps(message) + "\n" for message in EXPECTED_ROWS)
DECIMAL_COMMA_TABLE = map_cells(lambda cell: str(cell).replace(".", ","))

VARIANTS = {
    "csv": CSV,
    "tsv": format_csv(TABLE, delimiter="\t"),
    "pipes": format_csv(TABLE, delimiter="|"),
    "semicolons and decimal commas": format_csv(DECIMAL_COMMA_TABLE, delimiter=";"),
    "quoted decimal commas": format_csv(DECIMAL_COMMA_TABLE, quoting=csv.QUOTE_ALL),
    "byte-order mark and CRLF": "\ufeff" + format_csv(TABLE, lineterminator="\r\n"),
    "no trailing newline": CSV.rstrip(),
    "a delimiter hint": "sep=;\n" + format_csv(TABLE, delimiter=";"),
    "a title": format_csv(TITLE_ROWS + TABLE),
    "a padded title": format_csv(
        [(row + [""] * 5)[:5] for row in TITLE_ROWS] + TABLE, delimiter=";"
    ),
    "empty rows": format_csv([[], TABLE[0], [""] * 5, *TABLE[1:], [" "], []]),
    "surrounding whitespace": format_csv(map_cells(lambda cell: f" {cell}\u00a0")),
    "trailing delimiters": format_csv([[*row, ""] for row in TABLE]),
    "a row counter": format_csv([[index or "", *row] for index, row in enumerate(TABLE)]),
    "a repeated header": format_csv(TABLE[:2]) + "\ufeff" + format_csv(TABLE[:1] + TABLE[2:]),
    "uppercase column names": CSV.replace("id,", "ID,").replace("label", "Label"),
    "a label variant": CSV.removesuffix("yes\n") + "YES.\n",
    "UTF-16 from Excel": format_csv(TABLE, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CSV).encode("utf-16-be"),
    "UTF-16 json lines from PowerShell": JSON_LINES.encode("utf-16"),
    "xlsx": format_xlsx(TABLE),
    "xlsx with a cover sheet, a title and a margin": format_xlsx(
        TITLE_ROWS, [[None, *row] for row in [*TITLE_ROWS, *TABLE]]
    ),
    "xlsx with numbers as text": format_xlsx(DECIMAL_COMMA_TABLE),
    "json lines": JSON_LINES,
    "json lines from Windows": "\ufeff" + JSON_LINES.replace("\n", " \r\n\r\n"),
    "json lines with uppercase keys": (
        JSON_LINES.replace('"label"', '"Label"').replace('"id"', '"ID"')
    ),
    "a json array": json.dumps(EXPECTED_ROWS),
    "an indented json array": "\ufeff" + json.dumps(EXPECTED_ROWS, indent=2),
    "indented json objects": "\n".join(json.dumps(message, indent=2) for message in EXPECTED_ROWS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_same_rows_from_a_file_gzip_and_stdin(name, read_rows, monkeypatch):
    content = VARIANTS[name]
    content = content.encode() if isinstance(content, str) else content
    assert read_rows(content) == EXPECTED_ROWS
    assert read_rows(gzip.compress(content)) == EXPECTED_ROWS
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    batches = read_file("-", Settings())
    assert [row for batch in batches for row in describe_rows(batch.decoded)] == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("", "the file is empty"),
        ("a,label\n", "no rows"),
        ("[]", "no rows"),
        ("a,label\nx,y\n".encode("utf-16-le"), "line 1 .*--encoding utf-16le"),
        (CSV.encode("utf-16")[:-1], "is not UTF-16"),
        (CSV.encode("cp1252"), "line 2 is not UTF-8 .*--encoding"),
        (b"a,label\n" + b"x,y\n" * 50_000 + b"\xe9,y\n", "line 50002 is not UTF-8"),
        (b'{"features": {"a": "\xe9"}}', "line 1 is not UTF-8 .*--encoding"),
        (gzip.compress(JSON_LINES.encode(), mtime=0)[:-20], "truncated"),
        (b"PK\3\4 and no more", "xlsx"),
        ("a,Label,label\n1,2,x\n", "2 columns are named 'label'"),
        ('ham\tsee you\nspam\t"win now\nham\tsoon\n', "no header with a label column"),
        ("1.5,2,yes\n2.5,3,no\n", "add a header"),
        ('n,label\n"1,234",x\n', r"line 2: '1,234' in 'n' may be 1.234 or 1234: .*--decimal"),
        ("n;label\n1.234;x\n", "line 2: '1.234'"),
        ("n;label\n1.5;x\n2,5;x\n1,234;x\n", "line 4: '1,234'"),
        ("n,label\n" + "1.234,x\n" * MAX_CHUNK_ROWS + '"2,5",x\n', "another decimal mark"),
        ("n,label\n1,a\n2,A\n", "line 3: .* letter case: .*--classes"),
        ('[\n{"features": {}},\n{"features": oops}]', "line 3: invalid JSON"),
        ('[\n{"features": {"a": NaN}}]', "line 2: invalid JSON: NaN, .*json.dumps.*null"),
        ('[\n{"features": {}}', "line 2: invalid JSON"),
        ('[{"a": "' + "x" * 3_000_000 + '"}]', "--max-message-size"),
        ("a,label\n" + "x" * 2_000_000, "line 2 .*--max-message-size"),
        ('a,label\n"open' + "x,y\n" * 400_000, "line 2: .*quote"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_unreadable_or_ambiguous_file_is_rejected_with_the_cause(
    content, error_pattern, read_rows
):
    with pytest.raises(UsageError, match=error_pattern):
        read_rows(content)


@pytest.mark.parametrize("encoding", ["cp1252", "cp850", "mac-roman", "utf-16le", "gb18030"])
def test_the_encoding_option_decodes_a_file_without_a_byte_order_mark(encoding, read_rows):
    json_array = json.dumps(EXPECTED_ROWS, ensure_ascii=False)
    for content in (CSV.encode(encoding), json_array.encode(encoding), CSV.encode("utf-8-sig")):
        assert read_rows(content, encoding=encoding) == EXPECTED_ROWS


def test_a_missing_label_column_is_reported_before_an_invalid_row(tmp_path):
    (tmp_path / "file").write_text("ham,see you\nspam,win, now\n")
    with pytest.raises(UsageError, match=r"no header with a label column: .*--label-at"):
        next(read_file(str(tmp_path / "file"), Settings(), FileOptions(requires_labels=True)))


def test_the_error_names_a_missing_file_or_column(read_rows, tmp_path):
    with pytest.raises(UsageError, match="missing cannot be read: No such file"):
        next(read_file(str(tmp_path / "missing"), Settings()))
    with pytest.raises(UsageError, match="--label-at names 'play', but the columns are 'id', "):
        read_rows(CSV, label_at="play")


@pytest.mark.parametrize(
    ("content", "expected_line_numbers"),
    [
        ('Title\n\na,label\n"two\nlines",x\n\n1,2,3\nshort\n4,y\n', [7, 8]),
        ('a,label\n"stray,x\nswallowed,y\nsays "hi" too,x\nfine,y\n', [2]),
        ('a,label\nfine,y\n1,"stray\n', [3]),
        ('oops\n\n{"features": {}}\n{"features": 1}\n', [1, 4]),
        ('{"features": {"a": "' + "x" * 3_000_000 + '"}}\n{"features": {}}\n{', [1, 3]),
        ('[\n{"features": {}},\n5\n]', [3]),
        (format_xlsx([["a", "label"], [], [1, "x" * 300], [2, "y"]]), [3]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_invalid_row_is_reported_with_its_line_number(
    content, expected_line_numbers, read_batches
):
    batches = read_batches(content, file_name="file.jsonl" if content[:4] == "oops" else "file")
    assert [
        batch.line_numbers[row] for batch in batches for row in sorted(batch.decoded.errors)
    ] == expected_line_numbers
    assert sum(len(batch.decoded) for batch in batches) > len(expected_line_numbers)


def test_json_lines_keep_their_line_numbers_across_chunks(read_batches):
    lines = [
        f' {{"features": {{"n": {number}}}}}' if number % 3 else "" for number in range(1, 12_000)
    ]
    batches = read_batches("\r\n".join(lines))
    assert len(batches) > 1
    numbers = [json.loads(row)["n"] for batch in batches for row in batch.decoded.features]
    assert numbers == [number for number in range(1, 12_000) if number % 3]
    assert numbers == [number for batch in batches for number in batch.line_numbers]


def test_json_labels_keep_their_case_and_get_a_note(read_batches):
    [batch] = read_batches(JSON_LINES + JSON_LINES.replace("yes", "Yes"))
    assert set(batch.decoded.labels) == {"yes", "Yes", "no"}
    assert "line 4: the labels 'Yes' and 'yes'" in batch.notes[0]


def test_flat_json_is_read_as_a_table_unless_its_rows_could_be_labels(read_batches, read_rows):
    assert read_rows('[{"a": 1, "label": "x"}]')[0]["features"] == {"a": 1}
    [batch] = read_batches('[{"id": "e1", "time": 1, "label": "x"}]')
    assert describe_rows(batch.decoded) == [{"id": "e1", "label": "x"}]
    assert "--features-at ." in batch.notes[0]


def test_generated_ids_depend_on_the_content_and_not_on_the_format(read_rows):
    def read_ids(content):
        return [row["id"] for row in read_rows(content)]

    table = [["a", "label"], ["x", "yes"], ["x", "yes"], ["y", "no"]]
    original_ids = read_ids(format_csv(table))
    assert len(set(original_ids)) == 3
    assert read_ids(format_xlsx(table)) == original_ids
    assert read_ids(format_csv(table, delimiter=";")) == original_ids
    assert set(read_ids(format_csv([*table[:-1], ["y", "yes"]]))).isdisjoint(original_ids)

    long_csv = "a,label\n" + "x,yes\n" * (MAX_CHUNK_ROWS + 1)
    *preceding_ids, appended_id = read_ids(long_csv + "y,no\n")
    assert preceding_ids == read_ids(long_csv)
    assert read_ids(long_csv + "y,yes\n")[-1] == appended_id
    assert read_ids(long_csv + "z,no\n")[-1] != appended_id


def test_an_extended_or_relabeled_file_keeps_its_ids_and_another_file_gets_new_ids(read_rows):
    def read_ids(texts, label):
        table = [["a", "label"], *([text, label] for text in texts)]
        return [row["id"] for row in read_rows(format_csv(table))]

    texts = [f"ticket {number}" for number in range(30)]
    original_ids = read_ids(texts[:20], "billing")
    assert read_ids(texts, "ops")[:20] == original_ids
    assert set(read_ids([*texts[:19], "another"], "billing")).isdisjoint(original_ids)
    assert set(read_ids(texts[:19], "ops")).isdisjoint(read_ids(texts[:19], "billing"))


@pytest.mark.parametrize(
    ("prefix", "row_template", "suffix"),
    [
        ("a,label\n", "{0}x,y\n", ""),
        ("", '{{"features": {{"a": {0}}}}}\n', ""),
        ("[", '{{"features": {{"a": {0}}}}},', '{"features": {}}]'),
    ],
)
def test_memory_use_does_not_grow_with_the_file(prefix, row_template, suffix, tmp_path):
    def measure_peak_memory(chunk_count):
        row_count = chunk_count * MAX_CHUNK_ROWS
        path = tmp_path / "file"
        path.write_text(prefix + "".join(map(row_template.format, range(row_count))) + suffix)
        tracemalloc.start()
        try:
            batches = read_file(str(path), Settings())
            assert sum(len(batch.decoded) for batch in batches) >= row_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(16) < 1.3 * measure_peak_memory(6)


FRAGMENTS = st.sampled_from(
    [*'\n\r\t ,;"{}[]:.\0\ufeff', "label", "id", "features", '"label"', "1", "234", "é", "e"]
)


@given(st.lists(FRAGMENTS, max_size=40).map("".join).map(str.encode) | st.binary())
def test_an_arbitrary_file_gives_rows_or_a_usage_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "arbitrary"
    path.write_bytes(content)
    try:
        batches = list(read_file(str(path), Settings()))
    except UsageError:
        return
    assert all(
        len(describe_rows(batch.decoded)) == len(batch.line_numbers) > 0 for batch in batches
    )
