"""Synthetic helpdesk tickets, and helpers that train a stack on them and inspect its Redis."""

import random
from collections import Counter

from confluent_kafka.admin import NewTopic
from redis import Redis

from tests.support import wait_until

WORDS_BY_TEAM = {
    "billing": ["invoice", "refund", "charge", "card", "price", "plan", "receipt", "tax"],
    "network": ["vpn", "dns", "latency", "router", "packet", "wifi", "proxy", "timeout"],
    "access": ["password", "login", "token", "locked", "account", "reset", "badge", "role"],
}
NEUTRAL_WORDS = [
    "please",
    "urgent",
    "today",
    "again",
    "customer",
    "problem",
    "cannot",
    "help",
    "since",
    "morning",
]


def generate_tickets(prefix, count, labeller="desk", is_mislabeled=False):
    """Yield `count` examples, seeded by `prefix`. `is_mislabeled` shifts each label by one team."""
    rng = random.Random(prefix)
    teams = list(WORDS_BY_TEAM)
    all_team_words = [word for words in WORDS_BY_TEAM.values() for word in words]
    for index in range(count):
        team_index = rng.randrange(len(teams))
        words = rng.sample(WORDS_BY_TEAM[teams[team_index]], 2)
        words += rng.sample(all_team_words, 2)
        words += rng.sample(NEUTRAL_WORDS, 2)
        channel = rng.choice(["mail", "chat", "phone"][: team_index + 1])
        yield {
            "id": f"{prefix}-{index}",
            "features": {"text": " ".join(words), "channel": channel},
            "label": teams[(team_index + is_mislabeled) % len(teams)],
            "labeller": labeller,
        }


def compute_expected_counts(examples):
    """Return what `read_counts` should return after `examples`, computed without the product."""
    counts = Counter()
    for example in examples:
        text = example["features"]["text"]
        label = example["label"]
        counts["classes", label] += 1
        counts["counts:value:channel", f"{example['features']['channel']}\t{label}"] += 1
        counts["counts:value:text", f"{text}\t{label}"] += len(text) <= 64
        counts.update(("counts:word:text", f"{word}\t{label}") for word in set(text.split()))
        stems = {word[:5] for word in text.split() if len(word) >= 5 and word.isalpha()}
        counts.update(("counts:stem:text", f"{stem}\t{label}") for stem in stems)
        pair = f"text\t{text}\tchannel\t{example['features']['channel']}"
        counts["counts:field-pair:", f"{pair}\t{label}"] += len(text) <= 64
    return +counts


def read_counts(stack):
    """Return the stored class and token counts, keyed by hash name and entry name."""
    table_names = stack.redis.smembers(stack.get_key("tables"))
    hash_names = [*(name for name in table_names if name.startswith("counts:")), "classes"]
    return Counter(
        {
            (hash_name, entry_name): int(count)
            for hash_name in hash_names
            for entry_name, count in stack.redis.hgetall(stack.get_key(hash_name)).items()
        }
    )


def dump_model_keys(stack, model=None):
    """Return the raw value of every Redis key of `model`, by key name without the prefix."""
    prefix = f"stream-nb:{{{model or stack.model}}}:"
    with Redis.from_url(stack.redis_url) as client:
        readers_by_type = {
            b"hash": client.hgetall,
            b"set": client.smembers,
            b"string": client.get,
            b"stream": client.xrange,
            b"none": lambda _: None,
        }
        keys = [key.decode() for key in client.scan_iter(prefix + "*", count=10_000)]
        return {key.removeprefix(prefix): readers_by_type[client.type(key)](key) for key in keys}


def count_committed_messages(stack):
    """Return the number of messages that the model has committed, excluding repairs."""
    offsets = stack.redis.hgetall(stack.get_key("offsets"))
    return sum(
        int(offset.split()[0])
        for partition, offset in offsets.items()
        if ".repairs:" not in partition
    )


def produce_and_wait(stack, messages):
    """Produce `messages` round-robin to the input partitions, and return them once committed."""
    messages = list(messages)
    expected_count = count_committed_messages(stack) + len(messages)
    topic_metadata = stack.admin.list_topics(stack.input, timeout=30).topics[stack.input]
    partition_count = len(topic_metadata.partitions)
    for partition in range(partition_count):
        stack.produce(messages[partition::partition_count], partition=partition)
    stack.workers[-1].wait_until(
        lambda: count_committed_messages(stack) >= expected_count, "the messages to be committed"
    )
    return messages


def create_repairs_topic(stack):
    """Create the repairs topic and return `stack`. Workers take seconds to discover a later one."""
    topic = stack.build_settings().repairs_topic
    stack.admin.create_topics([NewTopic(topic, 1)])[topic].result()
    return stack


def start_two_workers(stack, *options):
    """Start two workers, and return them once each has a partition."""
    workers = [stack.start_worker(*options, wait=False) for _ in range(2)]
    group_id = stack.build_settings().group_id

    def are_both_assigned():
        members = stack.admin.describe_consumer_groups([group_id])[group_id].result().members
        return sum(bool(member.assignment.topic_partitions) for member in members) == 2

    for worker in workers:
        worker.wait_until_ready()
    wait_until(are_both_assigned, "two workers to share the partitions")
    return workers
