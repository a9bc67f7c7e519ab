"""The log of promotions. In each, two models swap their output topics at agreed input offsets.

It is in Kafka, so neither a Redis rollback nor a restart with old options loses it. A promotion is
two messages: a proposal, then a decision with the offsets. Every reader applies the same rules, so
the first decision wins, and a proposal that raced with another is void.

No worker may have published at or above the offsets before it knows them. A worker therefore
publishes only input that it read within `LEASE_SECONDS` of finding no open proposal, and the
offsets are the input's end once that long has passed since the proposal. Nobody has to acknowledge
anything, so a worker may be stopped or lagging, and whoever finds an open proposal can decide it.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from confluent_kafka import KafkaError
from msgspec import Struct

from stream_nb.errors import RetriableError
from stream_nb.kafka.batch import format_partition
from stream_nb.kafka.offsets import UNKNOWN_TOPIC_CODES
from stream_nb.kafka.permissions import TopicUse
from stream_nb.kafka.producers import MessageProducer
from stream_nb.kafka.scanner import TopicDeniedError, TopicScanner
from stream_nb.settings import Settings

PROMOTIONS_TOPIC = "stream-nb.promotions"
LEASE_SECONDS = 2.0
#: The margin covers differing clock rates, and a broker that learns late of the topic's creation.
DECISION_DELAY = LEASE_SECONDS + 0.5

_PARTITION = 0
_PARTITION_NAME = format_partition(PROMOTIONS_TOPIC, _PARTITION)
_POLL_INTERVAL = 0.05


class ModelIdentity(NamedTuple):
    name: str
    #: A new model with the same name inherits no promotion.
    instance_id: str


class Participant(Struct, frozen=True):
    model: ModelIdentity
    #: The model's output topic before the promotion.
    output: str
    #: The id of the model's previous promotion.
    previous_id: str | None


class Proposal(Struct, frozen=True, tag="proposal"):
    id: str
    champion: Participant
    challenger: Participant
    input_topics: tuple[str, ...]

    def get_outputs(self, model_name: str) -> tuple[str, str]:
        """Return the output topic of one of the two models before the promotion, and after it."""
        outputs = (self.champion.output, self.challenger.output)
        return outputs if model_name == self.champion.model.name else outputs[::-1]


class Decision(Struct, frozen=True, tag="decision"):
    id: str
    #: The first offset whose prediction goes to the new topic. Any other partition starts at 0.
    offsets: dict[str, int]
    topic_ids: dict[str, str]


@dataclass
class Promotion:
    proposal: Proposal
    #: The monotonic time at which this process read the proposal.
    read_at: float
    decision: Decision | None = None


_decoder = msgspec.json.Decoder(Proposal | Decision)


class PromotionLog:
    """A reader of the log, which is empty until `refresh`. Not thread-safe."""

    def __init__(self, settings: Settings, scanner: TopicScanner) -> None:
        self._settings = settings
        self._scanner = scanner
        self._next_offset = 0
        self._is_denied = False
        self._promotions_by_id: dict[str, Promotion] = {}
        self._promotions_by_model: dict[ModelIdentity, list[Promotion]] = {}

    @property
    def is_denied(self) -> bool:
        """Whether the last `refresh` lacked the permission to read the topic."""
        return self._is_denied

    def refresh(self) -> None:
        """Read every message that was written before this call."""
        error = self._scanner.cluster.look_up_topic(PROMOTIONS_TOPIC)
        self._is_denied = (
            error is not None and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
        )
        if error is None:
            try:
                self._read_new_messages()
            except TopicDeniedError:
                self._is_denied = True
        elif not self._is_denied and error.code() not in UNKNOWN_TOPIC_CODES:
            raise RetriableError(f"Kafka failed to look up '{PROMOTIONS_TOPIC}': {error.str()}.")

    def get_promotions(self, model: ModelIdentity) -> list[Promotion]:
        """Return the model's promotions and demotions, oldest first. Only the last may be open."""
        return list(self._promotions_by_model.get(model, ()))

    def get_effective_promotions(self, model: ModelIdentity, output_option: str) -> list[Promotion]:
        """Return those that apply to workers with that --output: none, if it is a new topic."""
        promotions = self.get_promotions(model)
        is_known = any(
            output_option in item.proposal.get_outputs(model.name) for item in promotions
        )
        return promotions if is_known else []

    def list_output_topics(self) -> list[str]:
        """Return --output, and the other existing topics that may have this model's predictions."""
        name = self._settings.model
        other_topics = {
            topic
            for model, promotions in self._promotions_by_model.items()
            if model.name == name
            for promotion in promotions
            for topic in promotion.proposal.get_outputs(name)
        } - {self._settings.output}
        cluster = self._scanner.cluster
        return [
            self._settings.output,
            *(topic for topic in sorted(other_topics) if cluster.look_up_topic(topic) is None),
        ]

    def propose(self, proposal: Proposal) -> Promotion | None:
        """Append `proposal`. Return its promotion, or None if another one came first."""
        self._scanner.cluster.ensure_topic(TopicUse(PROMOTIONS_TOPIC, "WRITE", "promote"))
        self._append(proposal)
        return self._promotions_by_id.get(proposal.id)

    def resolve_decision(self, promotion: Promotion, extra_delay: float = 0) -> Decision:
        """Return the decision. Make it, if nobody has `extra_delay` seconds after it is due."""
        deadline = promotion.read_at + DECISION_DELAY + extra_delay
        while promotion.decision is None and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            self.refresh()
        if promotion.decision is None:
            self._append(self._build_decision(promotion.proposal))
        if promotion.decision is None:
            raise RetriableError(f"The decision that was written to '{PROMOTIONS_TOPIC}' is lost.")
        return promotion.decision

    def _build_decision(self, proposal: Proposal) -> Decision:
        cluster = self._scanner.cluster
        for topic in proposal.input_topics:
            if error := cluster.look_up_topic(topic):
                raise RetriableError(
                    f"The promotion needs the end offsets of '{topic}': {error.str()}."
                )
        topic_ids = cluster.get_topic_ids(proposal.input_topics)
        return Decision(
            proposal.id, self._scanner.get_end_offsets(proposal.input_topics), topic_ids
        )

    def _append(self, message: Proposal | Decision) -> None:
        producer = MessageProducer(self._settings)
        value = msgspec.json.encode(message)
        producer.send_batch(PROMOTIONS_TOPIC, [value], [None], [None], _PARTITION)
        producer.flush()
        self.refresh()

    def _read_new_messages(self) -> None:
        end_offset = self._scanner.get_end_offsets([PROMOTIONS_TOPIC])[_PARTITION_NAME]
        if end_offset < self._next_offset:  # the topic was recreated
            self._next_offset = 0
        if end_offset > self._next_offset:
            ranges = {_PARTITION_NAME: (self._next_offset, end_offset)}
            for messages in self._scanner.read_ranges(ranges):
                for value in messages.values:
                    self._apply_message(value or b"")
                self._next_offset = int(messages.offsets[-1]) + 1

    def _apply_message(self, value: bytes) -> None:
        try:
            message = _decoder.decode(value)
        except msgspec.DecodeError, UnicodeDecodeError:
            return  # another program's message
        promotion = self._promotions_by_id.get(message.id)
        if isinstance(message, Decision):
            if promotion is not None and promotion.decision is None:
                promotion.decision = message
        elif promotion is None:
            participants = (message.champion, message.challenger)
            if all(map(self._is_current, participants)):
                promotion = self._promotions_by_id[message.id] = Promotion(
                    message, time.monotonic()
                )
                for participant in participants:
                    self._promotions_by_model.setdefault(participant.model, []).append(promotion)

    def _is_current(self, participant: Participant) -> bool:
        if not (promotions := self._promotions_by_model.get(participant.model)):
            return participant.previous_id is None
        last = promotions[-1]
        return last.decision is not None and last.proposal.id == participant.previous_id


def fetch_output_topics(settings: Settings, scanner: TopicScanner) -> list[str]:
    """Return the topics that may have predictions of `settings.model`."""
    log = PromotionLog(settings, scanner)
    log.refresh()
    return log.list_output_topics()
