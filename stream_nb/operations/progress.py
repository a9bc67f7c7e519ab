"""A model's position in its Kafka topics, and the number of workers that consume them."""

from contextlib import closing
from dataclasses import dataclass

from stream_nb.kafka.batch import parse_partition
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.settings import Settings
from stream_nb.store.client import ModelSnapshot


@dataclass
class ConsumerProgress:
    """Offsets are keyed by `topic:partition`, and exclude the repairs topic."""

    #: None if Kafka does not report the group's members.
    worker_count: int | None
    #: The next offset that the model will read.
    offsets: dict[str, int]
    end_offsets: dict[str, int]
    #: The number of repair messages that have not been applied.
    pending_repair_count: int

    @property
    def lags(self) -> dict[str, int]:
        return {
            partition: max(0, end_offset - self.offsets.get(partition, 0))
            for partition, end_offset in self.end_offsets.items()
        }

    @property
    def reached_offsets(self) -> dict[str, int]:
        """`offsets`, except that one of a topic that has since been recreated is the end offset."""
        return {
            partition: min(end_offset, self.offsets.get(partition, 0))
            for partition, end_offset in self.end_offsets.items()
        }


def get_input_offsets(settings: Settings, snapshot: ModelSnapshot) -> dict[str, int]:
    """Return the next offset of each input partition, sorted by topic and partition."""
    return {
        partition: snapshot.offsets[partition].next_offset
        for partition in sorted(snapshot.offsets, key=parse_partition)
        if parse_partition(partition)[0] != settings.repairs_topic
    }


def fetch_consumer_progress(settings: Settings, snapshot: ModelSnapshot) -> ConsumerProgress:
    """Compare the offsets of `snapshot` with Kafka's end offsets.

    The input topics come from `snapshot` and from the workers' assignments, so the caller needs
    no --input option.
    """
    stored_topics = {parse_partition(partition)[0] for partition in snapshot.offsets}
    with closing(TopicScanner(settings)) as scanner:
        member_topics = scanner.cluster.get_member_topics()
        input_topics = stored_topics.union(*member_topics or ()) - {settings.repairs_topic}
        repair_end_offsets = scanner.get_end_offsets([settings.repairs_topic])
        end_offsets = scanner.get_end_offsets(input_topics)
    next_offsets = {partition: offset.next_offset for partition, offset in snapshot.offsets.items()}
    return ConsumerProgress(
        worker_count=None if member_topics is None else len(member_topics),
        offsets=get_input_offsets(settings, snapshot),
        end_offsets=end_offsets,
        pending_repair_count=sum(
            max(0, end_offset - next_offsets.get(partition, 0))
            for partition, end_offset in repair_end_offsets.items()
        ),
    )
