"""The lines that the kernel serializes parse back to the same records."""

import json

from hypothesis import given
from hypothesis import strategies as st

from stream_nb.learner.offline import OfflineLearner
from stream_nb.records.index import INDEX_ENTRY
from stream_nb.records.schema import parse_records
from stream_nb.settings import Settings
from tests.learner.streams import decode_messages, make_example

any_name = st.text(min_size=1, max_size=20).filter(lambda name: name == name.strip())
any_timestamp = st.integers(-(2**62), 2**62)


@given(st.dictionaries(any_name, st.tuples(any_name, any_name, any_timestamp), min_size=1))
def test_any_id_name_and_timestamp_round_trips(versions_by_id):
    messages = [
        make_example(id, id, label) | {"labeller": labeller, "origin": (1, timestamp)}
        for id, (label, labeller, timestamp) in versions_by_id.items()
    ]

    [update] = OfflineLearner(Settings()).learn(*decode_messages(messages))

    [block] = update.runs[0].blocks
    records = parse_records(block.lines)
    assert {
        record.id: (record.label, record.labeller, record.labeled_at) for record in records
    } == versions_by_id
    features = [json.loads(bytes(record.features)) for record in records]
    assert features == [{"a": id} for id in versions_by_id]
    assert block.index_entries.dtype == INDEX_ENTRY
    line_sizes = [len(line) + 1 for line in block.lines.split(b"\n")[:-1]]
    assert block.index_entries["size"].tolist() == line_sizes
