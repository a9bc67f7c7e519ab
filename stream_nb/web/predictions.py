"""The reports that need a replica of the model: latest predictions, one id, and ad hoc events."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import Any

from msgspec import Raw

from stream_nb.errors import UsageError
from stream_nb.learner.batch import NO_FEATURES
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.model.scores import ABSTENTION_REASONS
from stream_nb.operations.mistakes import explain_mistake
from stream_nb.operations.predict import PredictionReport, parse_features, predict_event
from stream_nb.operations.why import build_id_report, require_records
from stream_nb.records.schema import PredictionStatus
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.store.changelog import ChangelogGapError
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.tokenizer.vectors import remove_embeddings
from stream_nb.web.data_access import StoreProvider, ThrottledCache
from stream_nb.web.records import RecordFilter, TimedRecord, find_latest_records

_MAX_ROWS = 10
_MAX_FILTERED_ROWS = 25
_MAX_CACHED_FILTERS = 16
_MAX_EVIDENCE_PER_ROW = 3
_MAX_EVIDENCE_PER_PREDICTION = 8
#: If the replica lags the changelog by more bytes, reloading the model is probably cheaper.
_MAX_CATCH_UP_BYTES = 4 * 2**20
#: Larger features are not sent with a row.
_MAX_FEATURES_BYTES = 16_384


class PredictionReporter:
    """Explains predictions with a replica that is refreshed on demand, at a throttled rate.

    Following every commit would cost as much as running a worker. Any thread may call the methods.
    """

    def __init__(self, store_provider: StoreProvider) -> None:
        self._store_provider = store_provider
        self._lock = Lock()
        self._replica: Replica | None = None
        self._replica_cache = ThrottledCache(self._refresh_replica, min_interval=1)
        self._get_rows_cache = lru_cache(_MAX_CACHED_FILTERS)(self._create_rows_cache)

    def get_latest_predictions(self, record_filter: RecordFilter) -> dict[str, Any]:
        """Return the latest matching predictions, with the evidence of the current replica."""
        with self._lock:
            self._replica_cache.get_value()  # first, so that its cost does not throttle the rows
            return self._get_rows_cache(record_filter).get_value()

    def explain_id(self, event_id: str) -> dict[str, Any]:
        """Return what `why` reports. Raise `FatalError` if the id is not in the record store."""
        with self._store_provider.use_store() as store:
            records, snapshot = require_records(store, event_id)
        with self._lock:
            replica = self._replica_cache.get_value(force_reload=True)
            report = build_id_report(records, snapshot, replica)
        newest = report.newest
        mistake = report.mistake
        return {
            "served": newest.served,
            "label": newest.label,
            "learned": newest.learned,
            "features": newest.features and bytes(newest.features).decode(),
            "mistake": mistake
            and replace(mistake, evidence=mistake.evidence[:_MAX_EVIDENCE_PER_PREDICTION]),
            "today": report.today and _serialize_prediction(report.today),
            "read_at": time.time(),
        }

    def predict_features(self, text: bytes) -> dict[str, Any]:
        """Predict a message or bare features. Raise `UsageError` if `text` is neither."""
        features = _extract_features(text, self._store_provider.settings)
        with self._lock:
            replica = self._replica_cache.get_value(force_reload=True)
            return _serialize_prediction(predict_event(features, replica))

    def _create_rows_cache(self, record_filter: RecordFilter) -> ThrottledCache[dict[str, Any]]:
        return ThrottledCache(partial(self._read_rows, record_filter), min_interval=1)

    def _refresh_replica(self) -> Replica:
        replica = self._replica
        self._replica = None  # a replica must be discarded after any error
        with self._store_provider.use_store() as store:
            snapshot = store.require_snapshot()
            if replica is None or not _try_catch_up(replica, store, snapshot):
                replica = None  # release its memory before the load
                settings = self._store_provider.settings
                replica = Replica(settings, store, snapshot, index_records=False)
        self._replica = replica
        return replica

    def _read_rows(self, record_filter: RecordFilter) -> dict[str, Any]:
        max_count = _MAX_ROWS if record_filter == RecordFilter() else _MAX_FILTERED_ROWS
        with self._store_provider.use_store() as store:
            result = find_latest_records(store, store.require_snapshot(), record_filter, max_count)
        replica = self._replica or self._replica_cache.get_value()
        return {
            "rows": [_build_row(item, replica) for item in result.records],
            "is_complete": result.is_complete,
            "read_at": time.time(),
        }


def _try_catch_up(replica: Replica, store: ModelStore, snapshot: ModelSnapshot) -> bool:
    """Apply the changelog to `replica`. Return False if the model must be reloaded instead."""
    # After a connection error, the replica's own store may point to a former primary.
    if replica.store is not store or replica.instance_id != snapshot.instance_id:
        return False
    if snapshot.position.byte_offset - replica.position.byte_offset >= _MAX_CATCH_UP_BYTES:
        return False
    try:
        replica.catch_up()
    except ChangelogGapError:
        return False
    return True


def _extract_features(text: bytes, settings: Settings) -> Raw:
    """Return the features of a message in the configured or the default layout, or else `text`."""
    messages = MessageBatch.from_values([text], settings.input[0])
    for layout in (settings, Settings(input=settings.input)):
        decoded = Decoder(layout).decode(messages)
        if not decoded.errors and len(decoded.kinds) and decoded.features[0] != NO_FEATURES:
            return Raw(decoded.features[0])
    return parse_features(text)


def _serialize_prediction(report: PredictionReport) -> dict[str, Any]:
    explanation = report.explanation
    return {
        "prediction": report.prediction["prediction"],
        "confidence": report.prediction["confidence"],
        "reason": report.prediction.get("reason"),
        "novelty": explanation.novelty,
        "probabilities": list(report.prediction["probabilities"].items()),
        "compared": sorted(explanation.scores, key=lambda name: name != explanation.prediction)[:2],
        "evidence": explanation.evidence[:_MAX_EVIDENCE_PER_PREDICTION],
        "unseen_fields": report.unseen_fields,
    }


def _build_row(item: TimedRecord, replica: Replica) -> dict[str, Any]:
    record = item.record
    features = remove_embeddings(bytes(record.features))
    row: dict[str, Any] = {
        "id": record.id,
        "time": item.written_at,
        "predicted_class": record.predicted_class,
        "confidence": record.served_confidence,
        "reason": ABSTENTION_REASONS[record.abstention],
        "is_replayed": record.prediction_status == PredictionStatus.REPLAYED,
        "label": record.label,
        # As text, since JavaScript would round a large integer.
        "features": features.decode() if len(features) <= _MAX_FEATURES_BYTES else None,
    }
    with suppress(UsageError):  # the workers' limits may be higher than the defaults
        if mistake := explain_mistake(record, replica):
            row["unknown_classes"] = mistake.unknown_classes
            evidence = mistake.evidence
        else:
            explanation = predict_event(record.features, replica).explanation
            row["current_prediction"] = explanation.prediction
            evidence = explanation.evidence
        row["evidence"] = [token for token in evidence if token.weight > 0][:_MAX_EVIDENCE_PER_ROW]
    return row
