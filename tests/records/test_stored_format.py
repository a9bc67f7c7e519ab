"""The serialized names and field order of format 1, whatever the attributes are called."""

import msgspec

from stream_nb.records.schema import LabelVersion, Repair, RepairTarget
from stream_nb.records.segments import (
    LABEL_LOG,
    IndexAppend,
    LogWatermarks,
    RecordLogDelta,
    Segment,
)


def test_record_log_delta_keeps_its_stored_field_names():
    segment = Segment(LABEL_LOG, 2, 3.0, 4.0, 5, size=6, record_count=7, erased_count=8)
    delta = RecordLogDelta(LogWatermarks(), [segment], [], [IndexAppend(LABEL_LOG, 2, b"")])

    assert segment.name == "lessons:2"
    assert msgspec.json.encode(delta) == (
        b'{"marks":{"ends":[0,0],"forgotten_until":[0.0,0.0],"serial":0},'
        b'"segments":[{"tape":1,"start":2,"opened_at":3.0,"written_at":4.0,"serial":5,'
        b'"size":6,"records":7,"erased":8,"had_waiting_labels":false,'
        b'"waiting_count":null,"compressed_size":0}],'
        b'"dropped":[],"additions":[{"tape":1,"position":2,"listing":""}],"lookup_state":null}'
    )


def test_repair_message_keeps_its_published_field_names():
    target = RepairTarget("1", (LabelVersion("yes", "agent", 5),), timestamp=6, was_current=True)

    assert msgspec.json.encode(Repair(False, [target], {"t:0": 7})) == (
        b'{"forget":false,"targets":[["1",[["yes","agent",5]],6,true]],"barrier":{"t:0":7},'
        b'"topic_ids":{}}'
    )
