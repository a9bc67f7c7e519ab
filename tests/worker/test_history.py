"""What an evicted record held, inferred from its id's messages."""

import pytest

from stream_nb.learner.batch import RowKind
from stream_nb.records.schema import Record
from stream_nb.settings import Settings
from stream_nb.worker.lookup.archive import ArchivedRow, DeadLetter
from stream_nb.worker.lookup.history import IdHistory, WaitingLabel, rebuild_records

UNMATCHED = DeadLetter(b"unmatched-label", 500)


def make_row(offset, label=None, *, timestamp=None):
    kind = RowKind.EVENT if label is None else RowKind.LABEL
    timestamp = offset if timestamp is None else timestamp
    return ArchivedRow(
        kind, b'{"a":1}', label, None, "t:0", offset, timestamp, offset, timestamp, 0
    )


def get_learned_label(history):
    record = rebuild_records(Settings(), {"id": history}, read_at=1000).get("id")
    return record and record.label


@pytest.mark.parametrize(("evicted_offset", "expected_label"), [(1, None), (2, "a")])
def test_an_identical_label_was_learned_only_if_its_record_was_evicted(
    evicted_offset, expected_label
):
    rows = [make_row(0), make_row(1, "a", timestamp=7), make_row(2, "a", timestamp=7)]
    record = Record("id", label="a", labeled_at=7, partition="t:0", offset=2, timestamp=7)
    history = IdHistory.from_rows(rows, [])

    history.remove_waiting_rows(WaitingLabel.from_record(record), {"t:0": evicted_offset})

    assert get_learned_label(history) == expected_label


def test_labels_that_became_a_dead_letter_before_their_event_were_not_learned():
    history = IdHistory.from_rows([make_row(0, "a"), make_row(1, "b"), make_row(2)], [])

    history.remove_rejected_rows({("t:0", 1): UNMATCHED})

    assert (get_learned_label(history), history.is_uncertain) == (None, False)


def test_a_replayed_dead_letter_was_learned():
    replayed_row = make_row(0, "a")._replace(delivery_offset=2, delivery_timestamp=900)
    history = IdHistory.from_rows([make_row(0, "a"), make_row(1), replayed_row], [])

    history.remove_rejected_rows({("t:0", 0): UNMATCHED})

    assert get_learned_label(history) == "a"
