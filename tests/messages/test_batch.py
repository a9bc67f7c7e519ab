"""Row selection in a MessageBatch, and its packed headers."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.messages.batch import HeadersColumn, MessageBatch
from stream_nb.messages.headers import find_header, prepare_output_headers

ENCODING_NAMES = ["__value_schema_id", "__TypeId__", "Content-Type", "stream-nb.shape"]
any_name = st.sampled_from(["trace", "Trace", "", "größe", *ENCODING_NAMES])
any_headers = st.lists(st.tuples(any_name, st.none() | st.binary(max_size=9)), max_size=4)


def test_take_selects_every_column():
    messages = MessageBatch.from_values(
        [b"a", None, b""],
        ["events", "labels", "events"],
        keys=[None, b"k1", b"k2"],
        headers=[None, [("trace", b"t1")], None],
        partitions=[0, 1, 2],
        offsets=[10, 11, 12],
        timestamps=[100, 101, 102],
    )

    assert list(messages.take(np.array([2, 1]))) == [
        (b"k2", b"", None, "events", 2, 12, 102),
        (b"k1", None, [("trace", b"t1")], "labels", 1, 11, 101),
    ]


@given(st.lists(any_headers, max_size=5), any_name)
def test_find_header_returns_the_last_value_of_that_exact_name(items, name):
    values = find_header(HeadersColumn.from_items(items), name)

    assert list(values) == [dict(headers).get(name) for headers in items]


@given(st.lists(any_headers, max_size=5))
def test_outputs_keep_all_headers_but_those_about_the_encoding(items):
    rows = np.repeat(np.arange(len(items)), 2)

    prepared = prepare_output_headers(HeadersColumn.from_items(items).take(rows))

    kept = [[pair for pair in items[row] if pair[0] not in ENCODING_NAMES] for row in rows]
    assert list(prepared) == [headers or None for headers in kept]
