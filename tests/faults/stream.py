"""A seeded stream with every kind of message, and the results that it must produce.

The stream interleaves scenarios. Each is a sequence of messages about one id, spread over time and
partitions, with a known result. The expected counts are therefore independent of the product.
"""

import heapq
import json
import random
import time
from collections import Counter
from functools import partial
from itertools import count
from typing import NamedTuple

CLASS_NAMES = ("billing", "bug", "outage", "spam")
#: The options with which a worker tokenizes as `extract_tokens` does.
FIELD_OPTIONS = ("--field", "site:category", "--field", "text:text")
INVALID_VALUES = (b"{oops", b"[1, 2]", b'{"id": "x", "features": {"site": "a"}, "label": {}}')
# Kafka expires a producer id whose timestamps are a day old, and then duplicates its retries.
_BASE_TIMESTAMP_MS = int(time.time() - 6 * 3600) * 1000


class StreamMessage(NamedTuple):
    #: Its position in the stream, from 1. It is also the Kafka key, which outputs preserve.
    sequence_number: int
    value: bytes | None
    partition: int
    is_for_labels_topic: bool
    headers: list | None = None
    is_future_dated: bool = False

    @property
    def timestamp(self):
        if self.is_future_dated:
            return round((time.time() + 1800) * 1000)
        return _BASE_TIMESTAMP_MS + self.sequence_number


class _Scenario(NamedTuple):
    #: The key `send` makes a value a row of that run of `send`, and `is_future_dated` postdates it.
    values: list
    #: The (features, label) pairs that remain learned after all of `values`.
    expected_examples: list
    needs_one_partition: bool = False
    #: The last value may come after the id's records have been evicted.
    has_late_end: bool = False


def extract_tokens(features):
    """Yield the (table name, token) pairs whose counts a training example increments."""
    yield "counts:value:site", features["site"]
    for word in features["text"].split():
        yield "counts:word:text", word
        if len(word) >= 5 and word.isalpha():
            yield "counts:stem:text", word[:5]


class SeededStream:
    """The `expected_*` attributes are complete once `drain` has been exhausted."""

    def __init__(self, seed, partitions, max_delay=3000, max_late_delay=3000):
        """Fewer than `max_delay` other scenarios start between two messages of a scenario.

        Before the last message of a late scenario, the limit is `max_late_delay`.
        """
        self._random = random.Random(seed)
        self.partition_count = partitions
        self._max_delay = max_delay
        self._max_late_delay = max_late_delay
        #: A heap of (due time in scenarios, tiebreaker, value, partition, is_for_labels_topic).
        self._scheduled = []
        self._tiebreakers = count()
        self._scenario_count = 0
        self.sent_count = 0
        self.expected_class_counts = Counter()
        #: By (table name, token, class name).
        self.expected_count_entries = Counter()
        #: The sequence numbers of the messages that must produce each kind of output.
        self.expected_predictions = set()
        self.expected_dead_letters = set()
        #: By sequence number, the features of the events whose id has no other message.
        self.unlabeled_features = {}

    def add_partition(self):
        """Use one more partition in the scenarios that start from now on."""
        self.partition_count += 1

    def take(self, message_count):
        """Yield the next `message_count` messages, starting scenarios as needed."""
        for _ in range(message_count):
            while not self._scheduled or self._scheduled[0][0] > self._scenario_count:
                self._start_scenario()
            yield self._pop_message()

    def drain(self):
        """Yield the remaining messages of the scenarios that have started."""
        while self._scheduled:
            yield self._pop_message()

    def _pop_message(self):
        _, _, value, partition, is_for_labels_topic = heapq.heappop(self._scheduled)
        self.sent_count += 1
        headers = None
        is_future_dated = False
        if isinstance(value, dict):
            value = dict(value)
            is_future_dated = value.pop("is_future_dated", False)
            if send_id := value.pop("send", None):
                headers = [("stream-nb.send", send_id)]
            if value.pop("is_unlabeled", False):
                self.unlabeled_features[self.sent_count] = value["features"]
            if "features" in value and "label" not in value:
                self.expected_predictions.add(self.sent_count)
            value = json.dumps(value).encode()
        elif value is not None:
            self.expected_dead_letters.add(self.sent_count)
        return StreamMessage(
            self.sent_count, value, partition, is_for_labels_topic, headers, is_future_dated
        )

    def _start_scenario(self):
        self._scenario_count += 1
        rng = self._random
        due_time = self._scenario_count
        scenario = self._generate_scenario(f"id{self._scenario_count}")
        fixed_partition = rng.randrange(self.partition_count)
        for number, value in enumerate(scenario.values, 1):
            if scenario.has_late_end and number == len(scenario.values):
                due_time += rng.randrange(self._max_late_delay)
            if scenario.needs_one_partition:
                partition = fixed_partition
                is_for_labels_topic = False
            else:
                partition = rng.randrange(self.partition_count)
                is_for_labels_topic = "features" not in value and rng.random() < 0.5
            heapq.heappush(
                self._scheduled,
                (due_time, next(self._tiebreakers), value, partition, is_for_labels_topic),
            )
            # The delay is often 0, so that two workers process the same id concurrently.
            due_time += rng.choice((0, 0, rng.randrange(self._max_delay)))
        for features, label in scenario.expected_examples:
            self.expect_example(features, label)

    def expect_example(self, features, label):
        self.expected_class_counts[label] += 1
        self.expected_count_entries.update(
            (table_name, token, label) for table_name, token in extract_tokens(features)
        )

    def _generate_scenario(self, event_id):
        rng = self._random
        true_class, wrong_class = rng.sample(CLASS_NAMES, 2)
        features = self._generate_features(true_class)
        event = {"id": event_id, "features": features}
        retraction = {"id": event_id, "retract": True}
        label = {"id": event_id, "label": true_class}
        wrong_label = {"id": event_id, "label": wrong_class}
        example = event | label
        learned = [(features, true_class)]
        new_features = features | {"text": features["text"] + " again"}
        new_event = {"id": event_id, "features": new_features}
        first_send = {"send": b"1"}
        second_send = {"send": b"2"}
        # Between partitions, only labels have a defined order.
        ordered = partial(_Scenario, needs_one_partition=True)
        late = partial(_Scenario, has_late_end=True)
        match rng.randrange(33):
            case 0:
                return _Scenario([example, example], learned)
            case 1:
                return _Scenario([event, label, label], learned)
            case 2:
                return _Scenario([label, event], learned)
            case 3:
                return _Scenario([event, wrong_label, label], learned)
            case 4:
                return _Scenario([event | wrong_label, label, event], learned)
            case 5:
                return _Scenario([event, label, retraction], [])
            case 6:
                return _Scenario([wrong_label, retraction, event], [])
            case 7:
                return _Scenario([event | wrong_label, retraction, label], learned)
            case 8:
                return ordered([example, new_event, wrong_label], [(new_features, wrong_class)])
            case 9:
                return _Scenario([{"features": features, "label": true_class}], learned)
            case 10:
                value = rng.choice((None, *INVALID_VALUES))
                return ordered([value], [])
            case 11:
                return _Scenario([{"features": features, "is_unlabeled": True}], [])
            case 12 | 13:
                return _Scenario([example], learned)
            case 14 | 15:
                return _Scenario([event, label], learned)
            case 16:  # the solved copy has other features
                return ordered([event, new_event | label], learned)
            case 17:
                return ordered([event, label, new_event], learned)
            case 18:
                return _Scenario([new_event | wrong_label, example], learned)
            case 19:
                return ordered([example, new_event, retraction], [])
            case 20:
                row = event | wrong_label
                return ordered([row | first_send, label, row | second_send], learned)
            case 21:
                return ordered([example | first_send, retraction, example | second_send], [])
            case 22:
                return ordered([event | wrong_label | first_send, example | second_send], learned)
            case 23:
                return ordered([event, wrong_label | {"is_future_dated": True}, label], learned)
            case 24:
                return late([event, label], learned)
            case 25:
                return late([event, label, label], learned)
            case 26:
                return late([event | wrong_label, label], learned)
            case 27:
                return late([event, label, retraction], [])
        return _Scenario([event | {"is_unlabeled": True}], [])

    def generate_example(self):
        """Return features and their label, for a message that is not sent as part of the stream."""
        class_name = self._random.choice(CLASS_NAMES)
        return self._generate_features(class_name), class_name

    def _generate_features(self, class_name):
        rng = self._random
        words = [f"{class_name}{'abcdefghij'[rng.randrange(10)]}"]
        words += ["w" + "".join(rng.choices("abcdefghijkl", k=length)) for length in (1, 3)]
        return {"site": f"s{rng.randrange(40)}", "text": " ".join(words)}
