"""Small inputs on which other online classifiers have failed, under both scorers."""

import pytest

from stream_nb.learner.offline import OfflineLearner
from stream_nb.settings import Settings
from tests.learner.streams import decode_messages
from tests.model.harness import ModelHarness

pytestmark = pytest.mark.parametrize("scorer", ["adaptive", "textbook"])


def make_text_examples(**text_by_label):
    return [({"text": text}, label) for label, text in text_by_label.items()]


def test_unknown_words_abstain_and_change_nothing(scorer):
    harness = ModelHarness(make_text_examples(no="cloudy cold", yes="sunny warm"), scorer=scorer)
    expected_delta = harness.model.build_delta()
    expected_sizes = harness.model.get_field_sizes()

    assert harness.predict({"text": "new word", "other": 1}) == "no-evidence"
    assert harness.model.build_delta() == expected_delta
    assert harness.model.get_field_sizes() == expected_sizes


def test_a_third_label_becomes_a_separate_class(scorer):
    examples = [({"a": "x"}, "yes"), ({"a": "y"}, "no"), ({"a": "z"}, "maybe")]
    harness = ModelHarness(examples, scorer=scorer)

    assert harness.model.get_class_counts() == {"yes": 1, "no": 1, "maybe": 1}
    assert [harness.predict({"a": value}) for value in "xyz"] == ["yes", "no", "maybe"]


def test_categories_numbers_and_text_are_combined(scorer):
    examples = [
        ({"a": "x", "n": 3, "text": "hello you"}, "yes"),
        ({"a": "x", "n": 100, "text": "bye now"}, "no"),
    ]

    assert ModelHarness(examples, scorer=scorer).predict({"n": 3.2, "text": "hello there"}) == "yes"


def test_a_model_with_one_class_abstains(scorer):
    harness = ModelHarness(make_text_examples(yes="hello"), scorer=scorer)

    assert harness.predict({"text": "hello"}) == "untrained"


def test_empty_values_train_only_the_prior(scorer):
    harness = ModelHarness(make_text_examples(yes="", no=""), scorer=scorer)

    assert harness.predict({"text": "hello"}) == "no-evidence"
    assert harness.explain({"text": "hello"}).probabilities == {"no": 0.5, "yes": 0.5}


def test_a_script_without_spaces_has_words(scorer):
    examples = make_text_examples(billing="请给我退款", ops="服务器宕机了")

    assert ModelHarness(examples, scorer=scorer).predict({"text": "退款"}) == "billing"


def test_a_single_word_is_looked_up_among_the_word_tokens(scorer):
    examples = make_text_examples(ops="server is down", billing="refund my order")
    harness = ModelHarness(examples, scorer=scorer)

    assert [harness.predict({"text": word}) for word in ("Refund", "server")] == ["billing", "ops"]


def test_twenty_thousand_words_are_learned(scorer):
    text = " ".join(f"w{index}" for index in range(20_000))
    harness = ModelHarness(make_text_examples(short="hello there", long=text), scorer=scorer)

    assert harness.model.get_field_sizes()["text"] > 20_000
    assert harness.predict({"text": text}) == "long"


def test_labels_of_different_types_do_not_collide(scorer):
    learner = OfflineLearner(Settings(scorer=scorer))
    labels = [1, "1", True, 0, False, None]
    messages = [{"features": {"a": "x"}, "label": label} for label in labels]

    [update] = learner.learn(*decode_messages(messages))

    assert learner.model.get_class_counts() == {"1": 2, "true": 1, "0": 1, "false": 1}
    assert update.event_rows.tolist() == [5]


def test_many_classes_are_ranked_by_score_and_then_by_name(scorer):
    examples = [({"a": f"v{index % 5}"}, f"c{index * index % 41}") for index in range(200)]
    harness = ModelHarness(examples, scorer=scorer, alpha=0, top=100)

    scores = harness.score_event({"a": "v1"})

    probabilities = harness.explain({"a": "v1"}).probabilities
    ranked = [harness.model.class_names[index] for index in scores.classes[0]]
    assert ranked == sorted(probabilities, key=lambda name: (-round(probabilities[name], 9), name))
    assert ranked == list(probabilities)
    assert len(ranked) == 21
