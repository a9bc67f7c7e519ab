"""`why`: report what was served and learned for one id, and the current model's prediction."""

import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Raw

from stream_nb.errors import FatalError
from stream_nb.model.scores import ABSTENTION_REASONS
from stream_nb.operations.mistakes import MistakeReport, explain_mistake
from stream_nb.operations.predict import PredictionReport, predict_event
from stream_nb.records.schema import (
    NO_LABEL_VERSION,
    LabelVersion,
    PredictionStatus,
    Record,
)
from stream_nb.replication.partial_replica import load_partial_replica
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.store.lookup import find_records
from stream_nb.store.lookup_candidates import is_lookup_candidate, is_past_watermark
from stream_nb.tokenizer.vectors import remove_embeddings

type LookupStatus = Literal["pending", "no-event"]


@dataclass
class ServedPrediction:
    prediction: str | None
    confidence: float
    #: The abstention reason, if the worker abstained.
    reason: str | None
    #: True if a replay recomputed the prediction. The published one may have been different.
    rebuilt: bool


@dataclass
class LabelReport:
    #: None for a retraction.
    label: str | None
    labeller: str | None
    #: The timestamp of the label's message, in Unix seconds.
    at: float


@dataclass
class RecordReport:
    """The history of one id with one set of features."""

    features: Raw | None
    served: ServedPrediction | None
    label: LabelReport | None
    #: False while the label is pending: its event has not arrived, or the class limit is reached.
    learned: bool
    #: The `topic:partition:offset` of the last message that set or repeated a label.
    message: str | None
    other_labels: list[LabelReport]


@dataclass
class IdReport:
    id: str
    newest: RecordReport
    #: The records of the id's earlier sets of features.
    earlier: list[RecordReport]
    #: The current model's prediction for the newest features, or None if there are none.
    today: PredictionReport | None
    #: None unless the label contradicts the served prediction.
    mistake: MistakeReport | None
    #: The state of the search in Kafka, if a label waits for an event that may have been evicted.
    lookup: LookupStatus | None

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` report."""
        today = None if self.today is None else self.today.prediction | {"id": self.id}
        return {
            "id": self.id,
            **vars(self.newest),
            "earlier": self.earlier,
            "today": today,
            "mistake": self.mistake,
            "lookup": self.lookup,
        }


def explain_id(settings: Settings, event_id: str) -> IdReport:
    """Return the history of `event_id`. Raise FatalError if it is not in the record store."""
    with closing(ModelStore(settings)) as store:
        records, snapshot = require_records(store, event_id)
    newest = records[0]
    replica = load_partial_replica(settings, newest.features) if newest.has_features else None
    return build_id_report(records, snapshot, replica)


def require_records(store: ModelStore, event_id: str) -> tuple[list[Record], ModelSnapshot]:
    """Return the id's records, newest first, and a later snapshot. Raise FatalError without any."""
    records = find_records(store, [event_id]).get(event_id)
    snapshot = store.require_snapshot()
    if not records:
        raise FatalError(_describe_unknown_id(event_id, max(snapshot.watermarks.evicted_until)))
    return records, snapshot


def build_id_report(
    records: list[Record], snapshot: ModelSnapshot, replica: Replica | None
) -> IdReport:
    """Report the result of `require_records`. `replica` explains the newest features, if any."""
    newest, *earlier = map(_build_record_report, records)
    current_prediction = None
    mistake = None
    if replica is not None and newest.features is not None:
        current_prediction = predict_event(records[0].features, replica)
        mistake = explain_mistake(records[0], replica)
    lookup_status = _get_lookup_status(records[0], snapshot)
    return IdReport(records[0].id, newest, earlier, current_prediction, mistake, lookup_status)


def _get_lookup_status(record: Record, snapshot: ModelSnapshot) -> LookupStatus | None:
    if not is_lookup_candidate(record, snapshot.watermarks.evicted_until):
        return None
    state = snapshot.lookup_state
    return "pending" if state is None or is_past_watermark(record, state.watermark) else "no-event"


def _describe_unknown_id(event_id: str, evicted_until: float) -> str:
    if evicted_until:
        eviction_time = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(evicted_until))
        cause = (
            f"records from before {eviction_time} have been evicted, "
            "though a label still finds its event in Kafka"
        )
    else:
        cause = "the model has not read it, or `forget` has erased it"
    return (
        f"The id '{event_id}' is not in the record store: {cause}. "
        "Check the id, --model, and the lag in `stream-nb status`."
    )


def _build_record_report(record: Record) -> RecordReport:
    return RecordReport(
        features=Raw(remove_embeddings(bytes(record.features))) if record.has_features else None,
        served=_build_served_prediction(record),
        label=_build_label_report(record.current_version),
        learned=record.is_learned,
        message=record.partition and f"{record.partition}:{record.offset}",
        other_labels=list(filter(None, map(_build_label_report, record.label_history))),
    )


def _build_served_prediction(record: Record) -> ServedPrediction | None:
    if record.prediction_status == PredictionStatus.NOT_SERVED:
        return None
    abstention_reason = ABSTENTION_REASONS[record.abstention]
    return ServedPrediction(
        prediction=None if abstention_reason else record.predicted_class,
        confidence=record.served_confidence,
        reason=abstention_reason,
        rebuilt=record.prediction_status == PredictionStatus.REPLAYED,
    )


def _build_label_report(version: LabelVersion) -> LabelReport | None:
    if version == NO_LABEL_VERSION:
        return None
    return LabelReport(version.label, version.labeller, version.timestamp / 1000)
