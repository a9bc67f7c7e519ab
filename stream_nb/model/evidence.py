"""A prediction's strongest evidence: selected in the kernel, and formatted on demand."""

import numpy as np

from stream_nb.model.scores import EvidenceColumns
from stream_nb.model.scoring import ModelArrays, score_token
from stream_nb.model.state import ModelState
from stream_nb.model.steps import NONE
from stream_nb.model.vector_scoring import VectorArrays
from stream_nb.native.arrays import Array, ByteArray, Int64Array, StructArray
from stream_nb.native.jit import inline, subroutine
from stream_nb.tokenizer.token_names import MAX_NAME_BYTES
from stream_nb.tokenizer.token_types import TOKEN_TYPE_COUNT, TokenType, format_token

#: A known token's log odds, its feature group and the offset of its name.
EVIDENCE_DTYPE = np.dtype(
    [("weight", "f8"), ("group", "u4"), ("name_offset", "u4"), ("is_set", "?")], align=True
)

#: Replaces the score of -inf from a token that rules a class out, so that log odds are finite.
MIN_TOKEN_SCORE = -99.0

#: The field that is reported for a pair or a triple of fields.
_FIELD_PAIRS_DISPLAY_NAME = "(pairs)"
#: The token that is reported for a vector.
VECTOR_TOKEN = "(embedding)"
#: A vector's evidence has this name offset, minus the index of its field. No name is that far.
_LAST_NAME_OFFSET = 2**32 - 1


@subroutine
def select_strongest_evidence(
    model: ModelArrays, tokens: StructArray, classes: Array, divisor: float, output: StructArray
) -> None:
    """Fill `output` with the tokens that best separate the two `classes`.

    A token's weight is its score for the first class minus that for the second. `output` is kept
    in descending order of |weight| by insertion. The model's scores and sums are overwritten.
    """
    scores = model.classes.scores
    output_count = 0
    for token in tokens:
        if token["table_index"] == NONE:
            continue
        header = model.counts.headers[token["table_index"]]
        score_token(model, token, classes, divisor, scores)
        first_score = max(scores[classes[0]], MIN_TOKEN_SCORE)
        weight = first_score - max(scores[classes[1]], MIN_TOKEN_SCORE)
        _insert_evidence(output, output_count, weight, header["group"], header["name_offset"])
        output_count = min(output_count + 1, len(output))


@subroutine
def insert_vector_evidence(vectors: VectorArrays, classes: Array, output: StructArray) -> None:
    """Add each vector field's log odds to the result of `select_strongest_evidence`."""
    output_count = 0
    for evidence in output:
        output_count += evidence["is_set"]
    for field in range(len(vectors.sums)):
        if vectors.scales[field]:
            weight = vectors.terms[field, classes[0]] - vectors.terms[field, classes[1]]
            _insert_evidence(output, output_count, weight, 0, _LAST_NAME_OFFSET - field)
            output_count = min(output_count + 1, len(output))


@inline
def _insert_evidence(
    output: StructArray, output_count: int, weight: float, group: int, name_offset: int
) -> None:
    """Insert an item among the first `output_count`, unless it is too weak to fit."""
    index = output_count
    while index > 0 and abs(weight) > abs(output[index - 1]["weight"]):
        if index < len(output):
            output[index] = output[index - 1]
        index -= 1
    if index < len(output):
        output[index]["weight"] = weight
        output[index]["group"] = group
        output[index]["name_offset"] = name_offset
        output[index]["is_set"] = True


def describe_token(
    names: ByteArray, state: ModelState, group: int, name_offset: int
) -> tuple[str, str]:
    """Return the display forms of a known token's field and of its name in `names`."""
    if (vector_index := _LAST_NAME_OFFSET - name_offset) < len(state.vectors.fields):
        return state.get_field_name(state.vectors.fields[vector_index]), VECTOR_TOKEN
    field_index, token_type = divmod(group, TOKEN_TYPE_COUNT)
    name = names[name_offset : name_offset + MAX_NAME_BYTES].tobytes().partition(b"\n")[0]
    field = state.field_names[field_index] or _FIELD_PAIRS_DISPLAY_NAME
    return field, format_token(TokenType(token_type), name.decode(), state.get_field_name)


class EvidenceFormatter:
    """Formats one run's [step, rank] evidence lazily, from the name buffer that each step used."""

    def __init__(self, evidence: StructArray, state: ModelState) -> None:
        self._evidence = evidence
        self._state = state
        self._first_steps: list[int] = []
        self._name_buffers: list[ByteArray] = []

    def add_name_buffer(self, first_step: int, names: ByteArray) -> None:
        """Resolve offsets in `names` from `first_step` on. Growing the count table moves names."""
        self._first_steps.append(first_step)
        self._name_buffers.append(names)

    def collect_evidence(self, steps: Int64Array) -> EvidenceColumns:
        """Return the evidence of `steps`. Each distinct token is formatted once."""
        is_set = self._evidence["is_set"][steps]
        buffer_indexes = np.searchsorted(self._first_steps, steps, side="right") - 1
        locations = (buffer_indexes[:, None] << 32 | self._evidence["name_offset"][steps])[is_set]
        distinct_locations, indexes = np.unique(locations, return_inverse=True)
        groups = np.empty(len(distinct_locations), np.int64)
        groups[indexes] = self._evidence["group"][steps][is_set]
        descriptions = [
            describe_token(
                self._name_buffers[location >> 32], self._state, group, location & 0xFFFFFFFF
            )
            for location, group in zip(distinct_locations.tolist(), groups.tolist(), strict=True)
        ]
        description_indexes = np.full(is_set.shape, NONE)
        description_indexes[is_set] = indexes
        return EvidenceColumns(descriptions, description_indexes, self._evidence["weight"][steps])
