"""Encoding of predictions."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.messages.encoder import PredictionEncoder
from stream_nb.model.scores import ABSTENTION_REASONS, PREDICTION_DTYPE, EvidenceColumns, Scores
from stream_nb.native.columns import BytesColumn, StringColumn
from stream_nb.settings import Settings

IDS = StringColumn.from_items(["e1"])


def make_scores(classes, probabilities, reason=None, example_count=14):
    """Return Scores with the provided values at step 1, after an unscored step."""
    predictions = np.zeros(2, PREDICTION_DTYPE)
    predictions["predicted_class"] = [-1, classes[0]]
    predictions["confidence"] = [0, 0 if reason == "untrained" else probabilities[0]]
    predictions["novelty"] = [0, 0.25]
    predictions["abstention"] = [1, ABSTENTION_REASONS.index(reason)]
    predictions["example_count"] = [0, example_count]
    return Scores(
        classes=np.array([[-1] * len(classes), classes], np.int32),
        probabilities=np.array([[0] * len(classes), probabilities], np.float64),
        predictions=predictions,
        collect_evidence=lambda steps: EvidenceColumns(
            [("outlook", "sunny")], np.zeros((len(steps), 1), np.int64), steps[:, None] / 2
        ),
    )


def encode_prediction(scores, raw_events=None, **settings):
    encoder = PredictionEncoder(Settings(**settings))
    raw_events = raw_events and BytesColumn.from_items(raw_events)
    [prediction] = encoder.encode(IDS, scores, [1], ["yes", "no"], raw_events)
    return prediction


def test_a_prediction_has_the_documented_format():
    assert encode_prediction(make_scores([1, 0, -1], [0.795417, 0.204583, 0])) == (
        b'{"id":"e1","prediction":"no","confidence":0.7954,'
        b'"probabilities":{"no":0.7954,"yes":0.2046},"novelty":0.25,"model":"default","learned":14}'
    )


@pytest.mark.parametrize("reason", ["no-evidence", "low-confidence", "novel"])
def test_an_abstention_has_its_reason_and_the_probabilities(reason):
    prediction = json.loads(encode_prediction(make_scores([1, 0], [0.5, 0.5], reason)))
    assert (prediction["prediction"], prediction["reason"]) == (None, reason)
    assert prediction["probabilities"] == {"no": 0.5, "yes": 0.5}


def test_a_costly_prediction_is_written_although_it_is_not_among_the_top_classes():
    scores = make_scores([1], [0.9])
    scores.predictions[1]["predicted_class"] = 0
    scores.predictions[1]["confidence"] = 0.1

    prediction = json.loads(encode_prediction(scores))

    assert (prediction["prediction"], prediction["confidence"]) == ("yes", 0.1)
    assert prediction["probabilities"] == {"no": 0.9}


def test_a_model_with_one_class_reports_zero_confidence():
    prediction = json.loads(encode_prediction(make_scores([0, -1], [1, 0], "untrained")))
    assert prediction["prediction"] is None
    assert (prediction["confidence"], prediction["probabilities"]) == (0, {})


def test_evidence_and_the_event_are_included_on_request():
    prediction = json.loads(encode_prediction(make_scores([0], [1]), [b'{"a": 1}'], explain=1))
    assert prediction["evidence"] == [{"field": "outlook", "token": "sunny", "weight": 0.5}]
    assert prediction["event"] == {"a": 1}


@given(st.lists(st.tuples(st.text(), st.text(), st.floats(-1000, 1000)), max_size=3))
def test_arbitrary_evidence_round_trips_with_nine_decimals(items):
    padding = 3 - len(items)
    columns = EvidenceColumns(
        [item[:2] for item in items],
        np.array([[*range(len(items)), *[-1] * padding]]),
        np.array([[item[2] for item in items] + [0.0] * padding]),
    )
    scores = replace(make_scores([0], [1]), collect_evidence=lambda steps: columns)
    assert json.loads(encode_prediction(scores, explain=3))["evidence"] == [
        {"field": field, "token": token, "weight": pytest.approx(weight, abs=5.1e-10)}
        for field, token, weight in items
    ]


def test_an_empty_batch_gives_no_predictions():
    encoder = PredictionEncoder(Settings())
    assert not encoder.encode(StringColumn.from_items([]), make_scores([0], [1]), [], ["yes"])


def test_a_class_that_is_added_later_is_encoded_by_name():
    encoder = PredictionEncoder(Settings())
    class_names = ["yes"]
    encoder.encode(IDS, make_scores([0], [1]), [1], class_names)
    class_names.append("maybe")
    assert b'"maybe"' in encoder.encode(IDS, make_scores([1], [1]), [1], class_names)[0]


@given(
    st.lists(st.text(), min_size=1, max_size=4),
    st.dictionaries(st.text(), st.floats(0, 1), min_size=1, max_size=5),
    st.integers(0, 2**63 - 1),
)
def test_arbitrary_ids_class_names_and_numbers_round_trip(ids, probabilities, example_count):
    class_names = list(probabilities)
    scores = make_scores(
        range(len(class_names)), list(probabilities.values()), example_count=example_count
    )
    predictions = PredictionEncoder(Settings()).encode(
        StringColumn.from_items(ids), scores, [1] * len(ids), class_names
    )
    assert list(map(json.loads, predictions)) == [
        {
            "id": event_id,
            "prediction": class_names[0],
            "confidence": pytest.approx(probabilities[class_names[0]], abs=0.0000501),
            "probabilities": pytest.approx(probabilities, abs=0.0000501),
            "novelty": 0.25,
            "model": "default",
            "learned": example_count,
        }
        for event_id in ids
    ]
