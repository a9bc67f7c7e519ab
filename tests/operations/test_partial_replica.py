"""The partial replica that `predict` and `why` load."""

import json

import pytest
from msgspec import Raw

from stream_nb.operations.predict import predict_event
from stream_nb.replication import partial_replica
from stream_nb.replication.replica import Replica
from tests.operations.tickets import generate_tickets
from tests.replication.harness import ReplicaHarness, create_model


def count_tokens(replica):
    return sum(replica.model.get_field_sizes().values())


@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
def test_partial_replica_predicts_its_event_as_the_full_replica_does(stack, monkeypatch, scorer):
    examples = [*generate_tickets("a", 400), *generate_tickets("b", 100, is_mislabeled=True)]
    for index, example in enumerate(examples):
        example["features"] |= {
            "size": index * 1.7,
            "host": f"h{index % 90}",
            "who\t": {"é": f"ü{index}"},
        }
        example["label"] += "\t\\"
    settings = create_model(stack, scorer=scorer, fields=(("size", "number"),))
    ReplicaHarness(settings).learn(examples).commit()
    full_replica = Replica.open(settings)
    monkeypatch.setattr(partial_replica, "MAX_FULL_READ_ENTRIES", 0)

    short_texts = ["refund", "Refund!", "vpn/dns", "quince", ["vpn", "card"]]
    for features in [
        *({"text": text} for text in short_texts),
        {"size": "17"},
        {},
        *(example["features"] for example in examples[::50]),
    ]:
        features_json = Raw(json.dumps(features).encode())
        replica = partial_replica.load_partial_replica(settings, features_json)
        expected = predict_event(features_json, full_replica)
        assert predict_event(features_json, replica) == expected, features
    is_partial = count_tokens(replica) < count_tokens(full_replica) / 2
    assert is_partial == (scorer == "adaptive")
