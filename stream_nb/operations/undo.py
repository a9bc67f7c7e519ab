"""`undo`: revert the labels and retractions of a time range, a labeller or a class."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from stream_nb.errors import UsageError
from stream_nb.operations.repairs import (
    RepairState,
    SizedTarget,
    fetch_validated_progress,
    submit_repair,
)
from stream_nb.records.schema import NO_LABEL_VERSION, LabelVersion, Record, RepairTarget
from stream_nb.records.segments import LABEL_LOG
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import scan_labeled_records

_MAX_SAMPLE_IDS = 5


@dataclass(frozen=True)
class LabelFilter:
    """Matches the label versions that meet every provided condition. Times are Unix seconds."""

    since: float | None = None
    until: float | None = None
    labellers: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.since is None and self.until is None and not self.labellers and not self.classes:
            raise UsageError("undo needs a filter. Pass --since, --until, --labeller or --class.")
        if self.since is not None and self.until is not None and self.since >= self.until:
            raise UsageError("The time range is empty: --since is not before --until. Swap them.")

    def matches(self, version: LabelVersion) -> bool:
        return (
            (not self.labellers or version.labeller in self.labellers)
            and (not self.classes or version.label in self.classes)
            and (self.since is None or version.timestamp >= self.since * 1000)
            and (self.until is None or version.timestamp < self.until * 1000)
            and version != NO_LABEL_VERSION
        )


@dataclass
class LabelChange:
    """The number of ids whose label changes from `before` to `after`. None means no label."""

    before: str | None
    after: str | None
    labeller: str | None
    ids: int


@dataclass
class UndoReport:
    #: The number of ids with a reverted label version, whether or not their label changes.
    ids: int
    changes: list[LabelChange]
    samples: list[str]
    #: The timestamps of the earliest and the latest reverted label version, in Unix seconds.
    first: float | None
    last: float | None
    #: The time up to which labeled records were evicted, if the filter's time range includes it.
    forgotten_until: float | None
    #: The number of unread input messages. The repair does not apply to them.
    lag: int
    workers: int | None
    state: RepairState


class _Revert(NamedTuple):
    """The planned change to one record."""

    sized_target: SizedTarget
    #: The `before`, `after` and `labeller` of its LabelChange.
    change_key: tuple[str | None, str | None, str | None]


class UndoPlan:
    """A preview of an undo. Nothing changes until `apply`, which does only what `report` lists."""

    def __init__(self, settings: Settings, label_filter: LabelFilter) -> None:
        self._settings = settings
        # Keyed by id and features, because a record that changes during the scan is yielded again.
        self._reverts: dict[tuple[str, int], _Revert] = {}
        with closing(ModelStore(settings)) as store:
            matches = label_filter.matches
            for record in scan_labeled_records(store):
                if matches(record.current_version) or any(map(matches, record.label_history)):
                    record_key = (record.id, hash(bytes(record.features)))
                    self._reverts[record_key] = _plan_revert(record, label_filter)
            evicted_until = store.require_snapshot().watermarks.evicted_until[LABEL_LOG]
            progress = fetch_validated_progress(settings, store)
        self._barrier = progress.reached_offsets

        change_counts = Counter(revert.change_key for revert in self._reverts.values())
        timestamps = [
            version.timestamp / 1000
            for revert in self._reverts.values()
            for version in revert.sized_target.target.reverted_versions
        ]
        since = -math.inf if label_filter.since is None else label_filter.since
        self.report = UndoReport(
            ids=len(self._reverts),
            changes=[LabelChange(*key, id_count) for key, id_count in change_counts.most_common()],
            samples=[event_id for event_id, _ in list(self._reverts)[:_MAX_SAMPLE_IDS]],
            first=min(timestamps, default=None),
            last=max(timestamps, default=None),
            forgotten_until=evicted_until if evicted_until and since <= evicted_until else None,
            lag=sum(progress.lags.values()),
            workers=progress.worker_count,
            state="previewed" if self._reverts else "nothing-to-do",
        )

    def apply(self) -> None:
        """Submit the repair, wait for it, and store the result in `report.state`."""
        sized_targets = (revert.sized_target for revert in self._reverts.values())
        self.report.state = submit_repair(
            self._settings, sized_targets, self._barrier, is_forget=False
        )


def _plan_revert(record: Record, label_filter: LabelFilter) -> _Revert:
    """Return the change to `record`, which must have a version that `label_filter` matches."""
    current_version = record.current_version
    versions = (current_version, *record.label_history)
    reverted = tuple(filter(label_filter.matches, versions))
    next_label = next((version.label for version in versions if version not in reverted), None)
    target = RepairTarget(record.id, reverted, record.timestamp, current_version in reverted)
    return _Revert(
        SizedTarget(target, len(record.features)), (record.label, next_label, reverted[0].labeller)
    )
