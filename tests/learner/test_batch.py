from dataclasses import replace

import numpy as np

from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.native.columns import BytesColumn


def test_raw_events_and_labellers_stay_with_their_rows():
    labels = replace(DecodedBatch.from_ids(["a", "b"], RowKind.LABEL), labellers={1: "agent"})
    events = replace(
        DecodedBatch.from_ids(["c"], RowKind.EVENT), raw_events=BytesColumn.from_items([b"[1]"])
    )

    batch = DecodedBatch.concatenate([events, labels]).take(np.array([2, 0]))

    assert list(batch.ids) == ["b", "c"]
    assert list(batch.raw_events) == [b"", b"[1]"]
    assert batch.labellers == {0: "agent"}
