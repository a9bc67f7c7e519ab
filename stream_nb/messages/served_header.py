"""Reads the answers that `serve` has written, with their events, to the input topic."""

import numpy as np

from stream_nb.learner.batch import DecodedBatch, RowKind, ServedPrediction
from stream_nb.messages.batch import HeadersColumn
from stream_nb.messages.headers import SERVED_HEADER, find_header
from stream_nb.messages.predictions import parse_prediction
from stream_nb.settings import Settings

_MAX_EXAMPLE_COUNT = 2**63 - 1


class ServedHeaderReader:
    """Any producer can write the header, so one that `serve` cannot have written is ignored."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        #: The model keeps an index for each of these, so their number is limited.
        self._class_names: set[str] = set()

    def read_predictions(
        self, headers: HeadersColumn, decoded: DecodedBatch
    ) -> dict[int, ServedPrediction]:
        """Return, by EVENT row of `decoded`, the answer that this model has given over HTTP."""
        if not headers.has_headers:
            return {}
        values = find_header(headers, SERVED_HEADER).take(decoded.message_indexes)
        rows = np.flatnonzero((values.sizes > 0) & (decoded.kinds == RowKind.EVENT))
        items = zip(rows.tolist(), decoded.ids.take(rows), values.take(rows), strict=True)
        predictions = {}
        for row, id, value in items:
            parsed = parse_prediction(value, self._settings.model)
            if parsed and parsed[0] == id and self._admit_prediction(parsed[1]):
                predictions[row] = parsed[1]
        return predictions

    def _admit_prediction(self, prediction: ServedPrediction) -> bool:
        fractions = [prediction.novelty, *(probability for _, probability in prediction.ranking)]
        new_names = {name for name, _ in prediction.ranking} - self._class_names
        is_valid = (
            0 <= min(fractions) <= max(fractions) <= 1
            and 0 <= prediction.example_count <= _MAX_EXAMPLE_COUNT
            and bool(prediction.ranking or prediction.abstention)
            and all(0 < len(name.encode()) <= self._settings.max_name_size for name in new_names)
            and len(self._class_names) + len(new_names) <= 2 * self._settings.max_classes
        )
        if is_valid:
            self._class_names |= new_names
        return is_valid
