"""Starts lookups in the background, and turns their results into batches for the learner."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from stream_nb.errors import RetriableError
from stream_nb.learner.batch import DecodedBatch, Restoration, RowKind, RowOrigins, TokenizedBatch
from stream_nb.native.columns import BytesColumn, StringColumn
from stream_nb.records.index import hash_ids
from stream_nb.records.lookup_state import LookupOutcome, LookupWatermark
from stream_nb.records.segments import LABEL_LOG
from stream_nb.replication.replica import Replica
from stream_nb.store.lookup_candidates import may_need_lookup
from stream_nb.worker.background import BackgroundTask
from stream_nb.worker.lookup.passes import (
    ForgetLookupResult,
    LabelLookupResult,
    RecoveredEvent,
    look_up_examples,
    look_up_labels,
)

logger = logging.getLogger(__name__)

#: Passes are spaced so that the process uses at most this fraction of a core during them.
MAX_CPU_SHARE = 0.15
#: Seconds between two passes that cost nothing, and after one that failed.
_MIN_INTERVAL = 1.0
_RETRY_INTERVAL = 5.0
#: Input is read between two batches of found events.
_MAX_BATCH_EVENTS = 10_000


class LabelLookups:
    """Belongs to the learner stage. Only one worker of a model may call `poll`."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._task: BackgroundTask[LabelLookupResult] | None = None
        self._initial_cpu_seconds = 0.0
        self._was_urgent = False
        self._next_start = 0.0
        self._next_urgent_start = 0.0
        self._events: deque[RecoveredEvent] = deque()
        self._watermark: LookupWatermark | None = None
        self._forgotten_ids: set[str] = set()

    def poll(self, *, is_urgent: bool) -> tuple[TokenizedBatch, LookupOutcome | None] | None:
        """Return the next batch to commit, if there is one. `is_urgent` lifts the rate limit."""
        self._was_urgent |= is_urgent
        if self._task is not None and self._task.future.done():
            self._collect_result(self._task)
        if self._events:
            count = min(len(self._events), _MAX_BATCH_EVENTS)
            events = [self._events.popleft() for _ in range(count)]
            events = [event for event in events if event.id not in self._forgotten_ids]
            return self._build_batch(events), None
        if self._watermark is not None:
            outcome = LookupOutcome(self._watermark)
            self._watermark = None
            return self._build_batch([]), outcome
        now = time.monotonic()
        is_due = now >= self._next_start or (is_urgent and now >= self._next_urgent_start)
        if self._task is None and is_due and self._may_have_candidates():
            self._forgotten_ids.clear()
            self._was_urgent = is_urgent
            self._initial_cpu_seconds = time.process_time()
            self._task = BackgroundTask("lookup", partial(look_up_labels, self._replica.settings))
        return None

    def discard_ids(self, ids: Sequence[str]) -> None:
        """Drop what the current pass finds for `ids`, which have been forgotten since it began."""
        if self._task is not None or self._events:
            self._forgotten_ids.update(ids)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = None
        self._events.clear()
        self._watermark = None

    def _may_have_candidates(self) -> bool:
        records = self._replica.records
        evicted_until = records.watermarks.evicted_until
        watermark = records.lookup_watermark
        if any(
            may_need_lookup(segment, watermark, evicted_until)
            for segment in records.segments[LABEL_LOG].values()
        ):
            return True
        self._next_start = time.monotonic() + _MIN_INTERVAL
        return False

    def _collect_result(self, task: BackgroundTask[LabelLookupResult]) -> None:
        self._task = None
        # librdkafka's threads do much of the work, so the whole process's time is charged.
        cpu_seconds = time.process_time() - self._initial_cpu_seconds
        try:
            result = task.future.result()
        except RetriableError as error:
            logger.warning("A lookup for waiting labels failed, and will be repeated: %s", error)
            interval = _RETRY_INTERVAL
        else:
            self._events += result.events
            self._watermark = result.watermark
            interval = _MIN_INTERVAL
            cpu_seconds *= result.has_read_kafka and not self._was_urgent
        self._next_urgent_start = time.monotonic() + interval
        self._next_start = time.monotonic() + max(interval, cpu_seconds / MAX_CPU_SHARE)

    def _build_batch(self, events: list[RecoveredEvent]) -> TokenizedBatch:
        decoded = replace(
            DecodedBatch.from_ids([event.id for event in events], RowKind.EVENT),
            message_indexes=np.arange(len(events)),
            features=BytesColumn.from_items([event.features for event in events]),
        )
        return TokenizedBatch(
            decoded,
            self._replica.tokenizer.tokenize(decoded.features),
            RowOrigins.create_sequential(len(events)),
            # Like a replayed event, one without its served prediction is never scored.
            is_replay=np.array([event.served is None for event in events], np.bool_),
            served={row: event.served for row, event in enumerate(events) if event.served},
            restorations={row: event.restoration for row, event in enumerate(events)},
        )


class ForgetLookups:
    """Holds a `forget` back until the evicted examples of its ids have been looked up."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._task: BackgroundTask[ForgetLookupResult] | None = None
        self._searched_ids: set[str] = set()

    def poll(self, batch: TokenizedBatch) -> tuple[TokenizedBatch, LookupOutcome | None] | None:
        """Return `batch` with its rebuilt records, or None if the call must be repeated later."""
        records = self._replica.records
        if not records.watermarks.evicted_until[LABEL_LOG]:
            return batch, None
        if self._task is not None and not self._task.future.done():
            return None
        ids = list(batch.decoded.ids)
        keys = hash_ids(StringColumn.from_items(ids), records.seed)
        stored_records, _ = records.fetch_records(records.find_family_keys(keys))
        evicted_ids = set(ids) - {item.id for item in stored_records if item.has_labeled_features}
        # An example may also be evicted during the lookup for other ids.
        if not evicted_ids <= self._searched_ids:
            self._searched_ids = set(ids)
            function = partial(look_up_examples, self._replica.settings, self._searched_ids)
            self._task = BackgroundTask("forget-lookup", function)
            return None
        result = self._task.future.result() if self._task else ForgetLookupResult({}, set())
        self.cancel()
        restorations = {
            row: Restoration(result.records[id])
            for row, id in enumerate(ids)
            if id in result.records
        }
        unerased_ids = result.unerased_ids & evicted_ids
        unerased_keys = [
            key for id, key in zip(ids, keys.tolist(), strict=True) if id in unerased_ids
        ]
        return replace(batch, restorations=restorations), LookupOutcome(None, unerased_keys)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = None
        self._searched_ids = set()
