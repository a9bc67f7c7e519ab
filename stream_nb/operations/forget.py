"""`forget`: unlearn ids, and erase their records from Redis."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass

from stream_nb.native.columns import StringColumn
from stream_nb.operations.repairs import (
    RepairState,
    SizedTarget,
    fetch_validated_progress,
    submit_repair,
)
from stream_nb.records.index import hash_ids
from stream_nb.records.schema import Record, RepairTarget
from stream_nb.records.segments import LABEL_LOG
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import find_records

#: Messages per second. It only sets how long to wait for a worker's lookup in Kafka.
_MIN_LOOKUP_RATE = 20_000


@dataclass
class RetainedId:
    #: One for each distinct set of features of the id, or one for a pending label.
    records: int
    #: The label of each record that has been learned.
    learned: list[str | None]


@dataclass
class ForgetReport:
    ids: dict[str, RetainedId]
    #: The requested ids that are not in the record store.
    unknown: list[str]
    #: The time up to which labeled records were evicted, if one of the ids may be among them.
    forgotten_until: float | None
    #: The number of unread input messages. The repair waits for them, and applies to them too.
    lag: int
    workers: int | None
    state: RepairState
    #: Once applied: the ids that may have an evicted example which could not be unlearned.
    unerased: list[str]


class ForgetPlan:
    """A preview of forgetting `ids`. Nothing changes until `apply` is called."""

    def __init__(self, settings: Settings, ids: Iterable[str]) -> None:
        self._settings = settings
        requested_ids = list(dict.fromkeys(ids))
        with closing(ModelStore(settings)) as store:
            records_by_id = find_records(store, requested_ids)
            evicted_until = store.require_snapshot().watermarks.evicted_until
            progress = fetch_validated_progress(settings, store)
        self._ids = requested_ids
        self._barrier = progress.end_offsets
        self._sized_targets = [
            _build_target(event_id, records_by_id.get(event_id, [])) for event_id in requested_ids
        ]
        unknown_ids = [event_id for event_id in requested_ids if event_id not in records_by_id]
        needs_lookup = evicted_until[LABEL_LOG] and not all(
            any(record.has_labeled_features for record in records_by_id.get(event_id, ()))
            for event_id in requested_ids
        )
        # The repair also stops a later label from finding an evicted event in Kafka.
        may_have_effect = records_by_id or any(evicted_until)
        lag = sum(progress.lags.values())
        self.report = ForgetReport(
            ids={
                event_id: _summarize_records(records_by_id[event_id])
                for event_id in requested_ids
                if event_id in records_by_id
            },
            unknown=unknown_ids,
            forgotten_until=evicted_until[LABEL_LOG] if needs_lookup else None,
            lag=lag,
            workers=progress.worker_count,
            state="previewed" if may_have_effect or lag else "nothing-to-do",
            unerased=[],
        )

    def apply(self) -> None:
        """Submit the repair, wait for it, and store the result in `report.state`."""
        lookup_seconds = 0.0
        if self.report.forgotten_until is not None:
            lookup_seconds = sum(self._barrier.values()) / _MIN_LOOKUP_RATE
        self.report.state = submit_repair(
            self._settings,
            self._sized_targets,
            self._barrier,
            is_forget=True,
            extra_timeout=lookup_seconds,
        )
        if self.report.state == "applied":
            self.report.unerased = self._find_unerased_ids()

    def _find_unerased_ids(self) -> list[str]:
        with closing(ModelStore(self._settings)) as store:
            snapshot = store.require_snapshot()
        unerased_keys = set(snapshot.lookup_state.unerased_keys if snapshot.lookup_state else ())
        keys = hash_ids(StringColumn.from_items(self._ids), snapshot.seed).tolist()
        return [id for id, key in zip(self._ids, keys, strict=True) if key in unerased_keys]


def _build_target(event_id: str, records: list[Record]) -> SizedTarget:
    return SizedTarget(RepairTarget(event_id), sum(len(record.features) for record in records))


def _summarize_records(records: list[Record]) -> RetainedId:
    return RetainedId(len(records), [record.label for record in records if record.is_learned])
