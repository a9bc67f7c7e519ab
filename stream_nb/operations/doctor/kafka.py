"""Check that Kafka has the topics, permissions, transactions and offsets that a worker needs."""

from stream_nb.kafka.admin import ClusterClient
from stream_nb.kafka.batch import parse_partition
from stream_nb.kafka.output_producer import check_producer
from stream_nb.kafka.permissions import (
    describe_denial,
    get_repairs_use,
    is_repairs_access_required,
    list_command_topics,
    list_worker_topics,
)
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.operations.doctor.results import CheckStatus, ResultCollector
from stream_nb.settings import Settings
from stream_nb.store.client import ModelSnapshot

#: By `topic:partition`, the first retained offset and the end offset.
type PartitionWatermarks = dict[str, tuple[int, int]]

_COMPACTED_INPUT_WARNING = (
    "The topic is compacted, so a worker that lags or rebuilds reads only the last message of each "
    "key, and may miss an event that its label replaced. Set cleanup.policy=delete, or send the "
    "features and the label in one message."
)
_COMPACTED_OUTPUT_WARNING = (
    "The topic is compacted, so Kafka rejects messages without a key, and one input without a key "
    "would block the worker. Set cleanup.policy=delete, unless every input has a key."
)


def check_topics(
    settings: Settings, scanner: TopicScanner, collector: ResultCollector
) -> PartitionWatermarks:
    """Add a result for each configured topic, and return the input partitions' watermarks."""
    uses = list_worker_topics(settings)
    denied_uses = scanner.cluster.find_denied_uses(uses)
    watermarks: PartitionWatermarks = {}
    for use in uses:
        topic, _, option = use
        check = f"topic {topic}"
        is_input = topic in settings.input_topics
        with collector.capture_errors(check):
            description = scanner.cluster.describe_topic(topic)
            if description.is_denied or use in denied_uses:
                collector.add_result(check, "problem", describe_denial(use))
                continue
            if not description.partitions:
                is_auto_create_enabled = scanner.cluster.get_auto_create_enabled()
                collector.add_result(check, *_assess_missing_topic(option, is_auto_create_enabled))
            elif description.is_compacted:
                detail = _COMPACTED_INPUT_WARNING if is_input else _COMPACTED_OUTPUT_WARNING
                collector.add_result(check, "warning", detail)
            else:
                detail = f"Used as {option}. Partitions: {len(description.partitions)}."
                collector.add_result(check, "ok", detail)
            if is_input:
                watermarks |= {
                    partition: scanner.get_watermarks(partition)
                    for partition in description.partitions
                }
    return watermarks


def _assess_missing_topic(
    option: str, is_auto_create_enabled: bool | None
) -> tuple[CheckStatus, str]:
    """Return a status and its detail. `is_auto_create_enabled` is None if it is unknown."""
    hint = f"Create it, or correct {option}."
    if is_auto_create_enabled is False:
        return "problem", (
            f"The topic does not exist, and the broker has auto.create.topics.enable=false. {hint}"
        )
    if is_auto_create_enabled is None:
        return "warning", (
            f"The topic does not exist, and the broker may not create it on first use. {hint}"
        )
    if option in ("--input", "--labels"):
        return "warning", (
            f"The topic does not exist, so a worker would start on an empty one. {hint}"
        )
    return "ok", (
        f"Used as {option}. The topic does not exist yet, and the broker creates it on first use."
    )


def check_permissions(
    settings: Settings, cluster: ClusterClient, collector: ResultCollector
) -> None:
    """Check the group, the repairs topic, and what the commands other than `run` need."""
    if cluster.is_group_denied():
        detail = f"Kafka denies this user the group {settings.group_id}. Grant READ on it."
        collector.add_result("group", "problem", detail)
    repairs_use = get_repairs_use(settings)
    denied_uses = cluster.find_denied_uses([repairs_use, *list_command_topics(settings)])
    if repairs_use in denied_uses:
        denied_uses.remove(repairs_use)
        status: CheckStatus = "problem" if is_repairs_access_required(settings) else "warning"
        collector.add_result(f"topic {repairs_use.topic}", status, describe_denial(repairs_use))
    creation_hint = (
        f"Commands need CREATE on {settings.repairs_topic} and {settings.replays_topic} until "
        "those exist."
    )
    if denied_uses:
        detail = f"{describe_denial(*denied_uses)} {creation_hint}"
        collector.add_result("commands", "warning", detail)
    else:
        detail = f"Kafka reports no missing permission. {creation_hint}"
        collector.add_result("commands", "ok", detail)


def check_transactions(settings: Settings, collector: ResultCollector) -> None:
    """Start a producer as a worker does. A failure raises the error that the worker would get."""
    check_producer(settings)
    if settings.delivery == "exactly-once":
        detail = "Kafka allows transactions."
    else:
        detail = "--delivery at-least-once needs no transactions."
    collector.add_result("transactions", "ok", detail)


def check_offsets(
    settings: Settings,
    scanner: TopicScanner,
    watermarks: PartitionWatermarks,
    snapshot: ModelSnapshot | None,
    collector: ResultCollector,
) -> None:
    """Check that a worker can resume from `snapshot`, which is None if there is no model yet."""
    instance_ids = {offset.instance_id for offset in scanner.get_group_offsets(watermarks).values()}
    if instance_ids - {"", snapshot and snapshot.instance_id}:
        collector.add_result(
            "offsets",
            "warning" if settings.rebuild else "problem",
            f"The offsets of the group {settings.group_id} belong to a model that is not in this "
            "Redis: Redis lost its data, or --redis is incorrect. Correct --redis or restore a "
            "backup; --rebuild retrains from the earliest retained message, without publishing "
            "outputs again.",
        )
        return

    stored_offsets = snapshot.offsets if snapshot else {}
    topic_ids = scanner.cluster.get_topic_ids(settings.input_topics)
    lag = 0
    for partition, (first_offset, end_offset) in watermarks.items():
        if partition not in stored_offsets:
            if snapshot is not None or settings.start != "latest":
                lag += end_offset - first_offset
            continue
        next_offset, stored_topic_id = stored_offsets[partition]
        current_topic_id = topic_ids.get(parse_partition(partition)[0], stored_topic_id)
        is_recreated = bool(stored_topic_id) and current_topic_id != stored_topic_id
        # Redis was read before Kafka, so a running worker cannot have passed `end_offset`.
        if is_recreated or not first_offset <= next_offset <= end_offset:
            if is_recreated:
                cause = "the topic was recreated"
            else:
                cause = f"Kafka retains only offsets {first_offset} to {end_offset}"
            collector.add_result(
                "offsets",
                "warning" if settings.accept_gap else "problem",
                f"The model is at offset {next_offset} of {partition}, but {cause}. "
                "--accept-gap resumes from the earliest retained message.",
            )
            return
        lag += end_offset - next_offset
    detail = f"Redis and the group {settings.group_id} are consistent. Lag: {lag:,}."
    collector.add_result("offsets", "ok", detail)
