"""`dead-letters`: count and sample a model's dead letters, or replay them to their source topics.

A replay writes a progress marker to the model's replays topic in the same transaction as the
messages, so that no dead letter is replayed twice. An event would otherwise get two predictions.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import starmap

import msgspec

from stream_nb.errors import FatalError
from stream_nb.kafka.admin import ClusterClient
from stream_nb.kafka.batch import OutputBatch, format_partition, parse_partition
from stream_nb.kafka.permissions import TopicUse, describe_denial
from stream_nb.kafka.producers import ReplayProducer
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.messages.batch import ConsumedMessage, Headers
from stream_nb.messages.dead_letters import DEAD_LETTER_HEADERS, add_replay_header
from stream_nb.operations.batching import batch_by_size
from stream_nb.records.schema import OriginalMessage
from stream_nb.settings import Settings

logger = logging.getLogger(__name__)

_MAX_SAMPLE_BYTES = 200
_MAX_TRANSACTION_MESSAGES = 10_000
_MAX_TRANSACTION_BYTES = 16 * 2**20
#: The assumed size of a truncated dead letter's original, which is fetched only after batching.
_ESTIMATED_ORIGINAL_BYTES = 2**20

#: Maps "reason topic:partition" to the last replayed offset of that dead-letter partition, and the
#: latest timestamp up to that offset. A recreated topic repeats its offsets but not its timestamps.
_ReplayProgress = dict[str, tuple[int, int]]


@dataclass(slots=True)
class _ConsumedDeadLetter:
    message: ConsumedMessage
    reason: str
    detail: str
    is_truncated: bool
    #: `topic:partition`.
    source_partition: str
    source_offset: int
    source_timestamp: int
    source_headers: Headers

    @property
    def timestamp(self) -> int:
        """The time of the rejection, in Unix milliseconds."""
        return self.message.timestamp

    @property
    def progress_key(self) -> str:
        return f"{self.reason} {format_partition(self.message.topic, self.message.partition)}"

    def is_replayed(self, progress: _ReplayProgress) -> bool:
        last_offset, last_timestamp = progress.get(self.progress_key, (-1, -1))
        return self.message.offset <= last_offset and self.timestamp <= last_timestamp


@dataclass
class DeadLetterSample:
    reason: str
    detail: str
    #: The `topic:partition:offset` of the rejected message.
    message: str
    #: The time of the rejection, in Unix seconds.
    at: float
    value: str


@dataclass
class DeadLetterReport:
    topic: str
    #: The number of dead letters that have not been replayed, by reason code.
    reasons: dict[str, int]
    replayed: int
    samples: list[DeadLetterSample]


@dataclass
class ReplayReport:
    topic: str
    #: The number of replayed messages, by reason code.
    replayed: Counter[str] = field(default_factory=Counter)
    #: The number of truncated dead letters whose original Kafka no longer retains.
    lost: int = 0


def list_dead_letters(
    settings: Settings, reasons: tuple[str, ...], max_samples: int
) -> DeadLetterReport:
    """Count the dead letters, and return the `max_samples` newest of each reason.

    An empty `reasons` selects every reason.
    """
    reason_counts: Counter[str] = Counter()
    newest_by_reason: dict[str, list[_ConsumedDeadLetter]] = {}
    replayed_count = 0
    with closing(TopicScanner(settings)) as scanner:
        # Kafka does not list a denied topic, so it would read as empty.
        dead_letter_use = TopicUse(settings.dead_letter, "READ", "--dead-letter")
        replays_use = TopicUse(settings.replays_topic, "READ", "telling which were replayed")
        if denied_uses := scanner.cluster.find_denied_uses([dead_letter_use, replays_use]):
            if dead_letter_use in denied_uses:
                raise FatalError(describe_denial(*denied_uses))
            logger.warning("%s", describe_denial(replays_use))
        progress = _read_replay_progress(settings, scanner)
        for dead_letter in _read_dead_letters(settings, scanner, reasons):
            if dead_letter.is_replayed(progress):
                replayed_count += 1
                continue
            reason_counts[dead_letter.reason] += 1
            newest = newest_by_reason.setdefault(dead_letter.reason, [])
            newest.insert(0, dead_letter)
            newest.sort(key=lambda candidate: -candidate.timestamp)
            del newest[max_samples:]
    sorted_counts = dict(reason_counts.most_common())
    samples = [
        _build_sample(dead_letter)
        for reason in sorted_counts
        for dead_letter in newest_by_reason[reason]
    ]
    return DeadLetterReport(settings.dead_letter, sorted_counts, replayed_count, samples)


def replay_dead_letters(settings: Settings, reasons: tuple[str, ...]) -> ReplayReport:
    """Send each dead letter that has not been replayed back to its source partition.

    An empty `reasons` selects every reason. A message that is rejected again during the replay is
    left for the next replay.
    """
    report = ReplayReport(settings.dead_letter)
    replays_topic = settings.replays_topic
    cluster = ClusterClient(settings)
    read_uses = [
        TopicUse(topic, "READ", "--replay") for topic in (settings.dead_letter, replays_topic)
    ]
    write_use = TopicUse(replays_topic, "WRITE", "--replay")
    if denied_uses := cluster.find_denied_uses([*read_uses, write_use]):
        raise FatalError(describe_denial(*denied_uses))
    cluster.ensure_topic(write_use)
    producer = ReplayProducer(settings)
    # Originals need a second scanner, because the first is still iterating over the dead letters.
    with (
        closing(TopicScanner(settings)) as scanner,
        closing(TopicScanner(settings)) as source_scanner,
    ):
        progress = _read_replay_progress(settings, scanner)
        pending = (
            dead_letter
            for dead_letter in _read_dead_letters(settings, scanner, reasons)
            if not dead_letter.is_replayed(progress)
        )
        source_hashes: set[int] = set()
        for dead_letters in batch_by_size(pending, _estimate_size, _MAX_TRANSACTION_BYTES):
            originals: dict[str, list[OriginalMessage]] = defaultdict(list)
            for dead_letter in dead_letters:
                _record_progress(progress, dead_letter)
                # Without transactions, a worker may have published the same dead letter twice.
                source_hash = _hash_source(dead_letter)
                if source_hash in source_hashes or dead_letter.reason == "bad-repair":
                    continue
                source_hashes.add(source_hash)
                if original := _restore_original(settings, source_scanner, dead_letter):
                    originals[dead_letter.source_partition].append(original)
                    report.replayed[dead_letter.reason] += 1
                else:
                    report.lost += 1
            progress_marker = OutputBatch.from_items(
                replays_topic, [msgspec.json.encode(progress)], partition=0
            )
            producer.send(list(starmap(_build_replay_batch, originals.items())), progress_marker)
    return report


def _record_progress(progress: _ReplayProgress, dead_letter: _ConsumedDeadLetter) -> None:
    key = dead_letter.progress_key
    _, last_timestamp = progress.get(key, (0, 0))
    progress[key] = (dead_letter.message.offset, max(dead_letter.timestamp, last_timestamp))


def _hash_source(dead_letter: _ConsumedDeadLetter) -> int:
    return hash(
        (dead_letter.source_partition, dead_letter.source_offset, dead_letter.message.value)
    )


def _restore_original(
    settings: Settings, source_scanner: TopicScanner, dead_letter: _ConsumedDeadLetter
) -> OriginalMessage | None:
    """Return the message to replay, or None if it was truncated and Kafka no longer retains it."""
    source_partition = dead_letter.source_partition
    topic, _ = parse_partition(source_partition)
    if topic not in settings.input_topics:
        raise FatalError(
            f"A dead letter came from the topic '{topic}', and a replay writes only to the model's "
            "input topics. Pass that topic with --input or --labels."
        )
    message = dead_letter.message
    headers = dead_letter.source_headers
    if dead_letter.is_truncated:
        original = source_scanner.read_message(source_partition, dead_letter.source_offset)
        if original is None or not (original.value or b"").startswith(message.value or b""):
            return None
        message = original
        headers = original.headers or []
    headers = add_replay_header(
        headers, source_partition, dead_letter.source_offset, dead_letter.source_timestamp
    )
    return OriginalMessage(message.key, message.value, headers)


def _build_replay_batch(partition_name: str, messages: list[OriginalMessage]) -> OutputBatch:
    topic, partition = parse_partition(partition_name)
    return OutputBatch.from_items(
        topic,
        [message.value for message in messages],
        [message.key for message in messages],
        [message.headers for message in messages],
        partition=partition,
    )


def _estimate_size(dead_letter: _ConsumedDeadLetter) -> int:
    """Return the replayed size in bytes, with a minimum that also bounds a batch's length."""
    size = len(dead_letter.message.value or b"")
    if dead_letter.is_truncated:
        size = _ESTIMATED_ORIGINAL_BYTES
    return max(size, _MAX_TRANSACTION_BYTES // _MAX_TRANSACTION_MESSAGES)


def _read_dead_letters(
    settings: Settings, scanner: TopicScanner, reasons: tuple[str, ...]
) -> Iterator[_ConsumedDeadLetter]:
    """Yield this model's dead letters. Models may share the topic, so the rest are skipped."""
    for message in scanner.read_topic(settings.dead_letter):
        headers = message.headers or []
        metadata = {
            DEAD_LETTER_HEADERS[name]: (value or b"").decode(errors="replace")
            for name, value in headers
            if name in DEAD_LETTER_HEADERS
        }
        if metadata.get("model") != settings.model:
            continue
        if reasons and metadata.get("reason") not in reasons:
            continue
        try:
            dead_letter = _ConsumedDeadLetter(
                message=message,
                reason=metadata["reason"],
                detail=metadata["detail"],
                is_truncated="truncated" in metadata,
                source_partition=format_partition(metadata["topic"], int(metadata["partition"])),
                source_offset=int(metadata["offset"]),
                source_timestamp=int(metadata.get("timestamp", message.timestamp)),
                source_headers=[
                    (name, value) for name, value in headers if name not in DEAD_LETTER_HEADERS
                ],
            )
        except KeyError, ValueError:
            continue
        yield dead_letter


def _read_replay_progress(settings: Settings, scanner: TopicScanner) -> _ReplayProgress:
    topic = settings.replays_topic
    markers = [message.value for message in scanner.read_topic(topic)]
    try:
        return msgspec.json.decode(markers[-1] or b"", type=_ReplayProgress) if markers else {}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FatalError(
            f"The last message of the topic '{topic}' is not a replay progress marker. Delete that "
            "topic to treat every dead letter as not replayed."
        ) from error


def _build_sample(dead_letter: _ConsumedDeadLetter) -> DeadLetterSample:
    value = dead_letter.message.value or b""
    text = value[:_MAX_SAMPLE_BYTES].decode(errors="backslashreplace")
    return DeadLetterSample(
        reason=dead_letter.reason,
        detail=dead_letter.detail,
        message=f"{dead_letter.source_partition}:{dead_letter.source_offset}",
        at=dead_letter.timestamp / 1000,
        value=f"{text}..." if len(value) > _MAX_SAMPLE_BYTES else text,
    )
