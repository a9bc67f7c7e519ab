"""Predicts messages in the default layout with a replica, from any thread."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

import numpy as np

from stream_nb.errors import InvalidMessageError, RetriableError
from stream_nb.learner.admission import is_allowed_class, make_rejection_error
from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.encoder import PredictionEncoder
from stream_nb.messages.row_encoder import encode_rows
from stream_nb.messages.row_errors import RowErrors
from stream_nb.model.steps import Action, make_steps
from stream_nb.replication.replica import Replica
from stream_nb.store.changelog import ChangelogPage
from stream_nb.tokenizer.sentence_model import load_sentence_model
from stream_nb.tokenizer.tokenizer import TokenizedRows

_EMPTY_ID_PREFIX = b'{"id":""'
_NULL_ID_PREFIX = b'{"id":null'
#: The line break and the id each need a kernel of their own.
_WARM_UP_EVENT = b'{"id": 1,\n"features": {"text": "warm up"}}'

_NOT_AN_EVENT_ERROR = InvalidMessageError(
    "not-an-event", "an event cannot have a label or be a retraction: post it to /v1/label"
)
_NO_FEATURES_ERROR = InvalidMessageError("no-features", 'an event needs "features", an object')
_NO_LABEL_ERROR = InvalidMessageError(
    "no-label", 'the message needs "label", or "retract": true. Post events to /v1/predict'
)
#: In place of the decoder's details, which recommend the worker's layout options.
_LAYOUT_ERRORS = {
    "no-id": InvalidMessageError("no-id", 'a retraction, or a label without features, needs "id"'),
    "bad-features": InvalidMessageError("bad-features", '"features" must be a JSON object'),
}


class CheckedRows(NamedTuple):
    """One row for each message. The rows lack the fields that the model ignores."""

    decoded: DecodedBatch
    #: By row: the worker would reject it, or it is the wrong kind of message.
    errors: RowErrors
    #: By row, for events: the prediction's JSON, or b"" if the row is in `errors`.
    predictions: Sequence[bytes] = ()
    #: The same without "evidence" and "event".
    plain_predictions: Sequence[bytes] = ()


class Predictor:
    """Thread-safe. One thread may replace or update the replica while others predict."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._pipeline: _Pipeline | None = None

    @property
    def has_replica(self) -> bool:
        return self._pipeline is not None

    @property
    def replica(self) -> Replica:
        """The current replica. Raise RetriableError if none has been loaded."""
        return self._get_pipeline().replica

    def set_replica(self, replica: Replica) -> None:
        """Predict with `replica` from now on. Its kernels are loaded first."""
        pipeline = _Pipeline(replica)
        encode_rows(pipeline.predict_events([_WARM_UP_EVENT]).decoded)
        self._pipeline = pipeline

    def apply_page(self, page: ChangelogPage) -> None:
        """Update the replica. Predictions see all of `page` or none, and never wait for Redis."""
        self.replica.apply_page(page, self._lock)

    def predict_events(self, values: Sequence[bytes]) -> CheckedRows:
        """Predict each valid event of `values`. A prediction without an id has `"id": null`."""
        with self._lock:
            return self._get_pipeline().predict_events(values)

    def check_labels(self, values: Sequence[bytes]) -> CheckedRows:
        """Decode and validate labels, examples and retractions."""
        with self._lock:
            return self._get_pipeline().check_labels(values)

    def _get_pipeline(self) -> _Pipeline:
        if self._pipeline is None:
            raise RetriableError("The model has not been loaded from Redis yet. See the log.")
        return self._pipeline


class _Pipeline:
    """The worker's decoder, tokenizer, kernel and encoder, for one replica. Not thread-safe."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        settings = replica.settings
        if set(settings.embed) & set(settings.vector_fields):
            load_sentence_model(settings)  # now, so that no request waits for it or fails
        self._decoder = Decoder(settings)
        self._encoder = PredictionEncoder(settings)
        # Both only grow. A prediction does not write to its step.
        self._row_numbers = np.arange(1)
        self._steps = make_steps(Action.PREDICT, self._row_numbers)
        self._plain_encoder = None
        if settings.explain or settings.with_event:
            self._plain_encoder = PredictionEncoder(replace(settings, explain=0))

    def predict_events(self, values: Sequence[bytes]) -> CheckedRows:
        decoded, tokens, errors = self._decode_values(values, _NO_FEATURES_ERROR)
        for row in decoded.kinds.nonzero()[0].tolist():  # EVENT is 0
            errors.setdefault(row, _NOT_AN_EVENT_ERROR)
        if len(values) > len(self._steps):
            self._row_numbers = np.arange(len(values))
            self._steps = make_steps(Action.PREDICT, self._row_numbers)
        events = decoded
        steps = self._steps[: len(values)]
        if errors:
            steps = np.delete(steps, list(errors))
            events = decoded.take(steps["row"])
        step_indexes = self._row_numbers[: len(steps)]
        model = self.replica.model
        scores = model.run(tokens, steps)
        arguments = (events.ids, scores, step_indexes, model.class_names)
        predictions = _align_predictions(
            self._encoder.encode(*arguments, events.raw_events), errors
        )
        plain_predictions = predictions
        if self._plain_encoder and events.ids.buffer:
            plain_predictions = _align_predictions(self._plain_encoder.encode(*arguments), errors)
        return CheckedRows(decoded, errors, predictions, plain_predictions)

    def check_labels(self, values: Sequence[bytes]) -> CheckedRows:
        decoded, _, errors = self._decode_values(values, _NO_LABEL_ERROR)
        for row in np.flatnonzero(decoded.kinds == RowKind.EVENT).tolist():
            errors.setdefault(row, _NO_LABEL_ERROR)
        settings = self.replica.settings
        for row, label in enumerate(decoded.labels):
            if label is not None and not is_allowed_class(settings, label):
                errors.setdefault(row, make_rejection_error(settings, label))
        return CheckedRows(decoded, errors)

    def _decode_values(
        self, values: Sequence[bytes], empty_message_error: InvalidMessageError
    ) -> tuple[DecodedBatch, TokenizedRows, RowErrors]:
        decoded = self._decoder.decode(MessageBatch.from_values(values), generate_ids=False)
        tokens = self.replica.tokenizer.tokenize(decoded.features)
        errors = self.replica.model.find_row_errors(tokens)
        for row, error in decoded.errors.items():
            is_empty = error.reason == "no-features"
            errors[row] = (
                empty_message_error if is_empty else _LAYOUT_ERRORS.get(error.reason, error)
            )
        return decoded, tokens, errors


def _align_predictions(predictions: Sequence[bytes], errors: RowErrors) -> list[bytes]:
    """Return `predictions` with null for each empty id, and b"" inserted for each of `errors`."""
    aligned = [
        _NULL_ID_PREFIX + prediction[len(_EMPTY_ID_PREFIX) :]
        if prediction.startswith(_EMPTY_ID_PREFIX)
        else prediction
        for prediction in predictions
    ]
    for row in sorted(errors):
        aligned.insert(row, b"")
    return aligned
