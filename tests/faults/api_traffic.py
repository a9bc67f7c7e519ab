"""Sends part of the seeded stream through a real `serve`, and audits what became of its answers."""

import json
from collections import Counter, deque
from contextlib import closing
from itertools import batched, count

from stream_nb.records.schema import PredictionStatus
from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import find_records
from tests.support import wait_until

#: `serve` uses an id as the Kafka key. These are numbers too, above every sequence number.
FIRST_API_KEY = 10**12
#: In events. So a fault often falls between an event and its label.
_LABEL_DELAY = 20


class ApiTraffic:
    def __init__(self, api, stream):
        self._api = api
        self._stream = stream
        self._keys = count(FIRST_API_KEY)
        self._unsent_labels = deque()
        #: By id. An event that got 503 has none: it is never labeled, and may be in Kafka or not.
        self.answers = {}

    def send_requests(self):
        """Post one event, and the label of an earlier one."""
        features, label = self._stream.generate_example()
        id = str(next(self._keys))
        status, answer = self._api.post("/v1/predict", {"id": id, "features": features})
        assert status in (200, 503), answer
        if status == 503:
            assert self._api.post("/v1/predict", {"features": features})[0] == 200
            return
        self.answers[id] = answer
        self._unsent_labels.append({"id": id, "label": label})
        self._stream.expect_example(features, label)
        if len(self._unsent_labels) > _LABEL_DELAY and self._post_label(self._unsent_labels[0]):
            self._unsent_labels.popleft()

    def drain(self):
        wait_until(lambda: self._post_label(list(self._unsent_labels)), "the labels' acceptance")
        self._unsent_labels.clear()

    def _post_label(self, body):
        status, reply = self._api.post("/v1/label", body)
        assert status in (202, 503), reply
        return status == 202

    def count_mismatches(self, outputs, settings):
        """Return how many answers were not published once as given, or not scored as given.

        `outputs` are the output topic's messages. An evicted record cannot be checked.
        """
        assert self.answers
        equal_counts = Counter()
        mismatched_ids = set()
        for message in outputs:
            id = message.key().decode()
            if id in self.answers:
                equal_counts[id] += 1
                if json.loads(message.value()) != self.answers[id]:
                    mismatched_ids.add(id)
        mismatched_ids |= {id for id in self.answers if equal_counts[id] != 1}
        checked_count = 0
        with closing(ModelStore(settings)) as store:
            for ids in batched(self.answers, 1000, strict=False):
                for id, records in find_records(store, list(ids)).items():
                    checked_count += len(records)
                    if not all(_is_scored_as(record, self.answers[id]) for record in records):
                        mismatched_ids.add(id)
        assert checked_count
        return len(mismatched_ids)


def _is_scored_as(record, answer):
    return record.prediction_status == PredictionStatus.SCORED and (
        answer["prediction"] is None
        or (record.predicted_class, record.served_confidence)
        == (answer["prediction"], answer["confidence"])
    )
