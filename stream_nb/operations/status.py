"""`status`: report a model's contents, consumer lag and record retention."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from stream_nb.errors import RetriableError
from stream_nb.model.deltas import TableName
from stream_nb.model.weights import PRIOR_GROUP, Weights
from stream_nb.operations.progress import fetch_consumer_progress, get_input_offsets
from stream_nb.quality.counters import Counters
from stream_nb.quality.daily import DailyTotals
from stream_nb.records.segments import EVENT_LOG, LABEL_LOG
from stream_nb.settings import TOKENIZER_VERSION, Settings, mask_secrets
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.store.daily_totals import read_daily_totals
from stream_nb.store.waiting import WaitingLabelCounter
from stream_nb.tokenizer.config import UPGRADE_HINT, parse_tokenizer_config


@dataclass
class FieldStatus:
    tokens: int
    #: The adaptive scorer's effective weights, by token type and then by evidence component.
    weights: dict[str, dict[str, float]]


@dataclass
class RetentionStatus:
    """The contents of one record log."""

    ids: int
    #: Every record from this Unix time on is retained. None if the log never had a record.
    since: float | None
    #: The age of `since`.
    seconds: float | None
    #: True if no record has been evicted, by age or by size.
    complete: bool


@dataclass
class LabelCoverage:
    """The published predictions, abstentions included, since the model was created or migrated."""

    served: int
    #: Those that got a label, and those that `--confirm-after` confirmed.
    labeled: int
    confirmed: int
    #: `labeled / served`, or None if nothing was served.
    labeled_share: float | None


@dataclass
class WaitingStatus:
    """The labels that wait for their event, or for room under `--max-classes`."""

    labels: int
    #: The age of the oldest one's timestamp, or None if there is none.
    seconds: float | None


@dataclass
class PartitionStatus:
    offset: int
    end: int | None
    lag: int | None


@dataclass
class StatusReport:
    model: str
    format: int
    tokenizer_version: int
    #: How to move to the current tokenizer version, or None if the model has it.
    tokenizer_upgrade: str | None
    examples: int
    classes: dict[str, int]
    #: The current name of each old one.
    relabeled: dict[str, str]
    retired: list[str]
    dropped_fields: list[str]
    tokens: int
    #: The number of count entries.
    cells: int
    #: Sorted by token count, descending. The name "" stands for field pairs.
    fields: dict[str, FieldStatus]
    prior_weights: dict[str, float]
    #: None if Redis denies MEMORY USAGE.
    redis_bytes: dict[str, int] | None
    #: By record log: `events` can still be labeled, and `lessons` can still be undone.
    remembered: dict[str, RetentionStatus]
    predictions: LabelCoverage
    #: The last 90 days, oldest first, without those that had no prediction and no scored label.
    daily: list[DailyTotals]
    waiting: WaitingStatus
    partitions: dict[str, PartitionStatus]
    #: `lag`, `workers` and `repairs_waiting` are None if Kafka does not report them.
    lag: int | None
    workers: int | None
    repairs_waiting: int | None
    #: The error message, if Kafka is unavailable.
    kafka_problem: str | None


def get_status(settings: Settings) -> StatusReport:
    """Return the model's status. If Kafka is unavailable, the values from Redis are still set."""
    with closing(ModelStore(settings)) as store, ThreadPoolExecutor(1) as executor:
        snapshot = store.require_snapshot()
        progress_future = executor.submit(fetch_consumer_progress, settings, snapshot)
        token_counts = Counter(store.read_token_counts())
        table_sizes = store.read_table_sizes(snapshot.table_names)
        counters = store.read_counters()
        daily_totals = read_daily_totals(store)
        label_count, oldest = WaitingLabelCounter().count_labels(store, snapshot.segments)
        memory_usage = store.read_memory_usage(snapshot)
    progress = None
    kafka_error = None
    try:
        progress = progress_future.result()
    except RetriableError as error:
        kafka_error = mask_secrets(str(error))

    weights = Weights.parse(snapshot.weights).get_effective_weights() if snapshot.weights else {}
    offsets = get_input_offsets(settings, snapshot)
    end_offsets = progress.end_offsets if progress else {}
    lags = progress.lags if progress else {}
    tokenizer_version = parse_tokenizer_config(snapshot.tokenizer_config).version
    return StatusReport(
        model=settings.model,
        format=snapshot.format_version,
        tokenizer_version=tokenizer_version,
        tokenizer_upgrade=UPGRADE_HINT if tokenizer_version < TOKENIZER_VERSION else None,
        examples=sum(snapshot.class_counts.values()),
        classes=dict(sorted(snapshot.class_counts.items(), key=lambda item: (-item[1], item[0]))),
        relabeled=snapshot.edits.class_aliases,
        retired=list(snapshot.edits.retired_classes),
        dropped_fields=list(snapshot.edits.dropped_fields),
        tokens=token_counts.total(),
        cells=sum(table_sizes.values()),
        fields=_build_field_statuses(token_counts, snapshot.table_names, weights),
        prior_weights=_round_weights(weights.get(PRIOR_GROUP, {})),
        redis_bytes=memory_usage,
        remembered={
            "events": _get_retention_status(snapshot, EVENT_LOG),
            "lessons": _get_retention_status(snapshot, LABEL_LOG),
        },
        predictions=_compute_label_coverage(counters),
        daily=daily_totals,
        waiting=WaitingStatus(label_count, oldest and max(0.0, time.time() - oldest)),
        partitions={
            partition: PartitionStatus(
                offsets.get(partition, 0), end_offsets.get(partition), lags.get(partition)
            )
            for partition in end_offsets | offsets
        },
        lag=sum(lags.values()) if progress else None,
        workers=progress.worker_count if progress else None,
        repairs_waiting=progress.pending_repair_count if progress else None,
        kafka_problem=kafka_error,
    )


def _compute_label_coverage(counters: Counters) -> LabelCoverage:
    served = counters["served",]
    labeled = counters["labeled", "label"]
    # After a migration, labels also arrive for predictions that were not counted.
    share = min(1.0, labeled / served) if served else None
    return LabelCoverage(served, labeled, counters["labeled", "confirmation"], share)


def _build_field_statuses(
    token_counts: Counter[str],
    table_names: list[str],
    weights: dict[tuple[str, str], dict[str, float]],
) -> dict[str, FieldStatus]:
    """Return each field's token count, and the weights of its feature groups that have counts."""
    statuses = {field: FieldStatus(count, {}) for field, count in token_counts.most_common()}
    for table_name in map(TableName.parse, table_names):
        field = table_name.field
        token_type = table_name.token_type.external_name
        if field in statuses and (field, token_type) in weights:
            statuses[field].weights[token_type] = _round_weights(weights[field, token_type])
    return statuses


def _round_weights(weights: dict[str, float]) -> dict[str, float]:
    return {component: round(weight, 4) for component, weight in weights.items()}


def _get_retention_status(snapshot: ModelSnapshot, record_log: int) -> RetentionStatus:
    segments = [segment for segment in snapshot.segments if segment.log == record_log]
    evicted_until = snapshot.watermarks.evicted_until[record_log]
    since = evicted_until or min((segment.opened_at for segment in segments), default=None)
    return RetentionStatus(
        ids=sum(segment.record_count - segment.erased_count for segment in segments),
        since=since,
        seconds=since and max(0.0, time.time() - since),
        complete=not evicted_until,
    )
