"""A repair waits for the labels that it refers to, which a replay may not have reached."""

from contextlib import closing

from stream_nb.kafka.batch import parse_partition
from stream_nb.kafka.promotions import fetch_output_topics
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.records.schema import Repair
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.store.changelog import CONFIRMATION_CURSOR_PREFIX


class RepairBarrier:
    """Tells whether the replica has reached the barrier of the oldest pending repair."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._repair: Repair | None = None
        self._barrier: dict[str, int] = {}

    def is_reached(self, repair: Repair) -> bool:
        if self._has_reached(repair.barrier):
            return True
        if repair is not self._repair:
            with closing(TopicScanner(self._replica.settings)) as scanner:
                self._barrier = get_valid_barrier(self._replica.settings, scanner, repair)
                self._barrier |= self._get_valid_cursors(scanner, repair)
            self._repair = repair
        return self._has_reached(self._barrier)

    def _get_valid_cursors(self, scanner: TopicScanner, repair: Repair) -> dict[str, int]:
        """Return the confirmation cursors of `repair` that the output topic can still reach."""
        if not self._replica.settings.confirm_after:
            return {}
        topics = fetch_output_topics(self._replica.settings, scanner)
        start_offsets = scanner.get_start_offsets(topics)
        return {
            cursor_name: cursor
            for name, end_offset in scanner.get_end_offsets(topics).items()
            if (cursor := repair.barrier.get(cursor_name := CONFIRMATION_CURSOR_PREFIX + name, 0))
            and start_offsets[name] < cursor <= end_offset
        }

    def _has_reached(self, barrier: dict[str, int]) -> bool:
        if self._replica.settings.confirm_after and any(
            self._replica.cursors.get(name, 0) < cursor
            for name, cursor in barrier.items()
            if name.startswith(CONFIRMATION_CURSOR_PREFIX)
        ):
            return False
        offsets = self._replica.offsets
        return all(
            (offsets[name].next_offset if name in offsets else 0) >= offset
            for name, offset in barrier.items()
            if parse_partition(name)[0] in self._replica.settings.input_topics
        )


def get_valid_barrier(settings: Settings, scanner: TopicScanner, repair: Repair) -> dict[str, int]:
    """Return the barrier of `repair` without the offsets of topics that were recreated since."""
    end_offsets = scanner.get_end_offsets(settings.input_topics)
    return repair.filter_barrier(scanner.cluster.get_topic_ids(settings.input_topics), end_offsets)
