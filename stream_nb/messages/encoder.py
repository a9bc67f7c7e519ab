"""Encodes predictions as JSON. A kernel writes a whole batch into one buffer."""

from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from stream_nb.model.scores import ABSTENTION_REASONS, UNTRAINED, Scores
from stream_nb.native.arrays import ByteArray, Float64Array, Int32Array, Int64Array, StructArray
from stream_nb.native.columns import BytesColumn, Spans, StringColumn
from stream_nb.native.jit import inline, kernel, subroutine
from stream_nb.native.json_writer import (
    get_items_size,
    get_max_strings_size,
    write_item,
    write_string,
)
from stream_nb.native.numbers import write_integer
from stream_nb.settings import Settings

# Indexes into the column of JSON fragments. The constant fragments are followed by one for
# each of ABSTENTION_REASONS, and then by one for each class name.
_ID_KEY, _CONFIDENCE_KEY, _PROBABILITIES_KEY, _NOVELTY_KEY, _LEARNED_KEY = range(5)
_EVIDENCE_KEY, _EVENT_KEY, _OBJECT_END = range(_LEARNED_KEY + 1, _LEARNED_KEY + 4)
_FIRST_PREDICTION_KEY = _OBJECT_END + 1
_FIRST_CLASS_NAME = _FIRST_PREDICTION_KEY + len(ABSTENTION_REASONS)

_ZERO, _DECIMAL_POINT, _COMMA, _COLON, _MINUS, _CLOSING_BRACE, _CLOSING_BRACKET = b"0.,:-}]"
_PROBABILITY_SCALE = 10_000  # four decimal digits
_MAX_PROBABILITY_SIZE = len(",:0.1234")
_MAX_INTEGER_SIZE = 20
_WEIGHT_SCALE = 10**9  # nine decimal digits
_MAX_WEIGHT = 1e9
_MAX_WEIGHT_SIZE = len("-1000000000.123456789},")

_encode_json = msgspec.json.Encoder().encode


class _Evidence(NamedTuple):
    """`EvidenceColumns` for the kernel. Without --explain, the arrays have no rows."""

    #: The JSON of each distinct token's object, up to its weight.
    prefixes: Spans
    prefix_indexes: Int64Array
    weights: Float64Array


_EMPTY_SPANS = BytesColumn.from_items([]).spans
_NO_EVIDENCE = _Evidence(_EMPTY_SPANS, np.empty((0, 0), np.int64), np.empty((0, 0)))


class PredictionEncoder:
    """Encodes the messages of the output topic."""

    def __init__(self, settings: Settings) -> None:
        self._includes_evidence = bool(settings.explain)
        self._constant_fragments = [
            b'{"id":',
            b',"confidence":',
            b',"probabilities":{',
            b'},"novelty":',
            b',"model":%b,"learned":' % _encode_json(settings.model),
            b',"evidence":[',
            b',"event":',
            b"}",
            b',"prediction":',
            *(
                b',"prediction":null,"reason":%b' % _encode_json(reason)
                for reason in ABSTENTION_REASONS[1:]
            ),
        ]
        self._class_names: list[str] = []
        self._fragments = BytesColumn.from_items(self._constant_fragments)

    def encode(
        self,
        ids: StringColumn,
        scores: Scores,
        step_indexes: ArrayLike,
        class_names: list[str],
        raw_events: BytesColumn | None = None,
    ) -> BytesColumn:
        """Return a JSON prediction for each of `ids`.

        `step_indexes` has each id's row in `scores`, and `raw_events` the JSON of its "event" key.
        """
        step_indexes = np.asarray(step_indexes, np.int64)
        if len(step_indexes) != len(ids):
            raise ValueError(
                f"ids and step_indexes must have equal lengths, "
                f"got {len(ids)} and {len(step_indexes)}"
            )
        if raw_events is not None and len(raw_events) != len(ids):
            raise ValueError(f"raw_events must have {len(ids)} items, got {len(raw_events)}")
        if class_names != self._class_names:
            self._class_names = list(class_names)
            self._fragments = BytesColumn.from_items(
                [*self._constant_fragments, *map(_encode_json, class_names)]
            )
        buffer, offsets = _write_predictions(
            ids.spans,
            step_indexes,
            scores.classes,
            scores.probabilities,
            scores.predictions,
            self._fragments.spans,
            _collect_evidence(scores, step_indexes) if self._includes_evidence else _NO_EVIDENCE,
            _EMPTY_SPANS if raw_events is None else raw_events.spans,
        )
        return BytesColumn(buffer.tobytes(), offsets[:-1], offsets[1:])


def _collect_evidence(scores: Scores, step_indexes: Int64Array) -> _Evidence:
    descriptions, indexes, weights = scores.collect_evidence(step_indexes)
    prefixes = [
        b'{"field":%b,"token":%b,"weight":' % (_encode_json(field), _encode_json(token))
        for field, token in descriptions
    ]
    return _Evidence(BytesColumn.from_items(prefixes).spans, indexes, weights)


@kernel
def _write_predictions(
    ids: Spans,
    step_indexes: Int64Array,
    classes: Int32Array,
    probabilities: Float64Array,
    predictions: StructArray,
    fragments: Spans,
    evidence: _Evidence,
    raw_events: Spans,
) -> tuple[ByteArray, Int64Array]:
    """Return a buffer with a prediction for each step, and the offsets that delimit them."""
    capacity = get_max_strings_size(ids) + _get_max_size_without_ids(
        step_indexes, classes, predictions, fragments
    )
    capacity += _get_max_evidence_size(evidence) + get_items_size(raw_events)
    output = np.empty(capacity, np.uint8)
    offsets = np.zeros(len(step_indexes) + 1, np.int64)
    offset = 0
    for row, step in enumerate(step_indexes):
        offset = write_item(fragments, _ID_KEY, output, offset)
        offset = write_string(ids, row, output, offset)
        prediction = predictions[step]
        abstention = prediction["abstention"]
        offset = write_item(fragments, _FIRST_PREDICTION_KEY + abstention, output, offset)
        if not abstention:
            name_index = _FIRST_CLASS_NAME + prediction["predicted_class"]
            offset = write_item(fragments, name_index, output, offset)
        # The single class of an untrained model would be reported with probability 1.
        rank_count = 0 if abstention == UNTRAINED else classes.shape[1]
        offset = write_item(fragments, _CONFIDENCE_KEY, output, offset)
        offset = _write_probability(prediction["confidence"], output, offset)
        offset = write_item(fragments, _PROBABILITIES_KEY, output, offset)
        for rank in range(rank_count):
            if classes[step, rank] < 0:
                break
            if rank:
                output[offset] = _COMMA
                offset += 1
            offset = write_item(fragments, _FIRST_CLASS_NAME + classes[step, rank], output, offset)
            output[offset] = _COLON
            offset = _write_probability(probabilities[step, rank], output, offset + 1)
        offset = write_item(fragments, _NOVELTY_KEY, output, offset)
        offset = _write_probability(prediction["novelty"], output, offset)
        offset = write_item(fragments, _LEARNED_KEY, output, offset)
        offset = write_integer(prediction["example_count"], output, offset)
        if len(evidence.weights):
            offset = write_item(fragments, _EVIDENCE_KEY, output, offset)
            offset = _write_evidence(evidence, row, output, offset)
        if len(raw_events[1]):
            offset = write_item(fragments, _EVENT_KEY, output, offset)
            offset = write_item(raw_events, row, output, offset)
        offset = write_item(fragments, _OBJECT_END, output, offset)
        offsets[row + 1] = offset
    return output[:offset], offsets


@kernel
def _get_max_size_without_ids(
    step_indexes: Int64Array, classes: Int32Array, predictions: StructArray, fragments: Spans
) -> int:
    """Return an upper bound on the size of the predictions in bytes, excluding their ids."""
    _, starts, ends = fragments
    constant_size = ends[_FIRST_CLASS_NAME - 1] + _MAX_INTEGER_SIZE + 2 * _MAX_PROBABILITY_SIZE
    size = len(step_indexes) * constant_size
    for step in step_indexes:
        for rank in range(-1, classes.shape[1]):
            class_index = predictions[step]["predicted_class"] if rank < 0 else classes[step, rank]
            fragment_index = _FIRST_CLASS_NAME + class_index
            if fragment_index >= len(ends):
                raise IndexError("scores has a class index that is not in class_names")
            size += ends[fragment_index] - starts[fragment_index] + _MAX_PROBABILITY_SIZE
    return int(size)


@inline
def _get_max_evidence_size(evidence: _Evidence) -> int:
    _, starts, ends = evidence.prefixes
    size = len(evidence.weights)
    for row in range(len(evidence.weights)):
        for index in evidence.prefix_indexes[row]:
            if index >= 0:
                size += ends[index] - starts[index] + _MAX_WEIGHT_SIZE
    return size


@subroutine
def _write_evidence(evidence: _Evidence, row: int, output: ByteArray, offset: int) -> int:
    """Write the items of a row's evidence and the closing bracket; return the new offset."""
    for rank, index in enumerate(evidence.prefix_indexes[row]):
        if index < 0:
            break
        output[offset] = _COMMA
        offset = write_item(evidence.prefixes, index, output, offset + (rank > 0))
        offset = _write_weight(evidence.weights[row, rank], output, offset)
        output[offset] = _CLOSING_BRACE
        offset += 1
    output[offset] = _CLOSING_BRACKET
    return offset + 1


@inline
def _write_weight(weight: float, output: ByteArray, offset: int) -> int:
    """Write `weight` with one to nine decimals; return the new offset. NaN is written as 0.0."""
    scaled = int(min(abs(weight), _MAX_WEIGHT) * _WEIGHT_SCALE + 0.5) if abs(weight) > 0 else 0
    output[offset] = _MINUS
    point = write_integer(scaled // _WEIGHT_SCALE, output, offset + (weight < 0 and scaled > 0))
    # A leading 1 keeps the fraction's leading zeros. The decimal point then replaces it.
    end = write_integer(_WEIGHT_SCALE + scaled % _WEIGHT_SCALE, output, point)
    output[point] = _DECIMAL_POINT
    while end > point + 2 and output[end - 1] == _ZERO:
        end -= 1
    return end


@inline
def _write_probability(probability: float, output: ByteArray, offset: int) -> int:
    """Write `probability` with one to four decimals (0.7954, 0.25, 1.0); return the new offset.

    NaN, which no scorer produces, is written as 0.0.
    """
    scaled = (
        np.uint32(min(probability, 1.0) * _PROBABILITY_SCALE + 0.5)
        if probability > 0
        else np.uint32(0)
    )
    output[offset] = _ZERO + scaled // _PROBABILITY_SCALE
    output[offset + 1] = _DECIMAL_POINT
    output[offset + 2] = _ZERO + scaled // 1000 % 10
    output[offset + 3] = _ZERO + scaled // 100 % 10
    output[offset + 4] = _ZERO + scaled // 10 % 10
    output[offset + 5] = _ZERO + scaled % 10
    return offset + 3 + int(scaled % 1000 > 0) + int(scaled % 100 > 0) + int(scaled % 10 > 0)
