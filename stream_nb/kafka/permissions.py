"""The topics that each command uses, and the Kafka permissions that it needs on them."""

from typing import Literal, NamedTuple

from stream_nb.settings import Settings

#: Either one implies DESCRIBE.
type Operation = Literal["READ", "WRITE"]


class TopicUse(NamedTuple):
    topic: str
    operation: Operation
    #: The option that names the topic, or the commands that need `operation`.
    purpose: str

    def __str__(self) -> str:
        return f"{self.operation} on the topic '{self.topic}' (for {self.purpose})"


def list_worker_topics(settings: Settings) -> list[TopicUse]:
    """Return the topics without which a worker cannot run."""
    uses: list[tuple[str | None, Operation, str]] = [
        *((topic, "READ", "--input") for topic in settings.input),
        (settings.labels, "READ", "--labels"),
        (settings.output, "WRITE", "--output"),
        (settings.output if settings.confirm_after else None, "READ", "--confirm-after"),
        (settings.dead_letter, "WRITE", "--dead-letter"),
        (settings.review, "WRITE", "--review"),
    ]
    return [TopicUse(topic, operation, option) for topic, operation, option in uses if topic]


def get_repairs_use(settings: Settings) -> TopicUse:
    return TopicUse(settings.repairs_topic, "READ", "workers to apply undo and forget")


def is_repairs_access_required(settings: Settings) -> bool:
    """Under this protocol, one denied topic fails a consumer's whole subscription."""
    return settings.kafka_consumer.get("group.protocol") == "consumer"


def list_command_topics(settings: Settings) -> list[TopicUse]:
    """Return what the commands other than `run` need in addition."""
    return [
        *(TopicUse(topic, "WRITE", "send, serve and --replay") for topic in settings.input_topics),
        TopicUse(settings.repairs_topic, "WRITE", "undo and forget"),
        TopicUse(settings.output, "READ", "scoring labels of evicted events"),
        TopicUse(settings.dead_letter, "READ", "dead-letters"),
        TopicUse(settings.replays_topic, "READ", "dead-letters"),
        TopicUse(settings.replays_topic, "WRITE", "--replay"),
    ]


def describe_denial(*uses: TopicUse) -> str:
    return f"Kafka denies this user a permission. Grant {'; '.join(map(str, uses))}."
