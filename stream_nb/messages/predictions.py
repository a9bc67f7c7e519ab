"""Reads the messages that `encoder.PredictionEncoder` writes."""

import msgspec
import numpy as np

from stream_nb.learner.batch import ServedPrediction
from stream_nb.model.scores import ABSTENTION_REASONS
from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import NullableBytesColumn, Spans, StringColumn
from stream_nb.native.jit import kernel

_ID_OFFSET = len(b'{"id":"')
_QUOTE, _BACKSLASH = b'"\\'


class _Prediction(msgspec.Struct, gc=False):
    id: str
    model: str
    prediction: str | None
    probabilities: dict[str, float]
    learned: int
    reason: str | None = None
    confidence: float = 0.0
    novelty: float = 0.0


_decoder = msgspec.json.Decoder(_Prediction)


def find_prediction_ids(values: NullableBytesColumn) -> StringColumn:
    r"""Return the id of each prediction. Any other message yields arbitrary bytes.

    >>> escaped = rb'{"id":"\"b","model":"","prediction":null,"probabilities":{},"learned":0}'
    >>> list(find_prediction_ids(NullableBytesColumn.from_items([b'{"id":"a"}', None, escaped])))
    ['a', '', '"b']
    """
    starts, ends = _find_id_spans(values.spans)
    ids = StringColumn(values.buffer, starts, ends)
    escaped_rows = np.flatnonzero(ends < starts)
    if not escaped_rows.size:
        return ids
    predictions = map(_decode_prediction, values.take(escaped_rows))
    escaped_ids = StringColumn.from_items(item.id if item else "" for item in predictions)
    rows = np.arange(len(ids))
    rows[escaped_rows] = len(ids) + np.arange(len(escaped_rows))
    return StringColumn.concatenate([ids, escaped_ids]).take(rows)


def parse_prediction(value: bytes | None, model: str) -> tuple[str, ServedPrediction] | None:
    """Return the id and the answer in `value`, or None unless it is a prediction of `model`."""
    message = _decode_prediction(value)
    if message is None or message.model != model or message.reason not in ABSTENTION_REASONS:
        return None
    # Under --cost, the predicted class need not be the most probable one, or even be listed.
    ranking = sorted(message.probabilities.items(), key=lambda item: item[1] != message.confidence)
    if message.prediction is not None:
        other_classes = [item for item in ranking if item[0] != message.prediction]
        ranking = [(message.prediction, message.confidence), *other_classes]
    abstention = ABSTENTION_REASONS.index(message.reason)
    return message.id, ServedPrediction(ranking, abstention, message.learned, message.novelty)


def _decode_prediction(value: bytes | None) -> _Prediction | None:
    try:
        return _decoder.decode(value or b"")
    except msgspec.DecodeError, UnicodeDecodeError:
        return None


@kernel
def _find_id_spans(values: Spans) -> tuple[Int64Array, Int64Array]:
    """Return the span of each message's first string value. It is negative if it has an escape."""
    buffer, value_starts, value_ends = values
    starts = np.zeros(len(value_starts), np.int64)
    ends = np.zeros(len(value_starts), np.int64)
    for row in range(len(starts)):
        for offset in range(value_starts[row] + _ID_OFFSET, value_ends[row]):
            if buffer[offset] in (_QUOTE, _BACKSLASH):
                starts[row] = value_starts[row] + _ID_OFFSET
                ends[row] = offset if buffer[offset] == _QUOTE else 0
                break
    return starts, ends
