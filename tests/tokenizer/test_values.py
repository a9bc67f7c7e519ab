"""A value or a field name is the same evidence however it is spelled."""

import pytest

from stream_nb.model.steps import Action
from stream_nb.settings import get_field_kind
from tests.model.harness import ModelHarness, parse_tables


@pytest.mark.parametrize("tokenizer_version", [1, 2])
@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
@pytest.mark.parametrize(("learned_type", "predicted_type"), [(int, str), (str, int), (str, float)])
def test_a_number_and_its_string_are_evidence_for_each_other(
    tokenizer_version, scorer, learned_type, predicted_type
):
    examples = [({"code": learned_type(code)}, f"team {code}") for code in (55, 170, 2403)] * 5
    harness = ModelHarness(examples, scorer=scorer, tokenizer_version=tokenizer_version)

    for code in (55, 170, 2403):
        assert harness.predict({"code": predicted_type(code)}) == f"team {code}"
    assert harness.predict({"code": "055"}) == "no-evidence"


def test_a_quoted_decimal_has_a_magnitude_and_stays_distinct():
    labels = {"12.50": "small", "900.00": "large", "1.1": "old", "1.10": "new"}
    harness = ModelHarness([({"f": value}, label) for value, label in labels.items()] * 10)

    values = ["12.75", 12.5, "910.10", "1.1", "1.10"]
    expected = ["small", "small", "large", "old", "new"]
    assert [harness.predict({"f": value}) for value in values] == expected


@pytest.mark.parametrize("tokenizer_version", [1, 2])
def test_mixed_spellings_give_the_same_model_in_any_batches_and_unlearn_exactly(tokenizer_version):
    examples = [
        ({"Code": [55, "55"], "note": "vpn"}, "a"),
        ({"code": 55, "Note": "vpn is down"}, "b"),
        ({"CODE": "55", "note": "down"}, "a"),
        ({"code": "5.5", "note": "a/vpn/12345"}, "b"),
    ] * 3
    whole = ModelHarness(examples, tokenizer_version=tokenizer_version)
    single = ModelHarness(tokenizer_version=tokenizer_version)
    for example in examples:
        single.learn([example])

    assert parse_tables(single.model.dump_tables()) == parse_tables(whole.model.dump_tables())
    assert single.explain(examples[0][0]) == whole.explain(examples[0][0])

    tokens = whole.tokenize([features for features, _ in examples])
    whole.steps["action"] = Action.UNLEARN
    whole.model.run(tokens, whole.steps)
    assert parse_tables(whole.model.dump_tables()) == {}


@pytest.mark.parametrize("name", ["ticket_text", "TICKET-TEXT", "ticketText", "ticket  text"])
def test_spellings_of_a_field_name_are_one_field_with_the_first_spelling(name):
    examples = [({"Ticket Text": text, "Open By": "x"}, text) for text in ("vpn", "pay")] * 3
    harness = ModelHarness(examples)

    explanation = harness.explain({name: "vpn", "open_by": "x"})

    assert explanation == harness.explain(examples[0][0])
    assert {item.field for item in explanation.evidence} == {"Ticket Text", "Open By", "(pairs)"}
    assert any("Ticket Text = vpn" in item.token for item in explanation.evidence)
    assert ModelHarness(examples, tokenizer_version=1).predict({name: "vpn"}) == "no-evidence"


def test_names_that_differ_in_more_than_separators_between_words_stay_distinct():
    names = ["id", "_id", "a.b", "ab", "x_1_2", "x_12"]

    harness = ModelHarness([(dict.fromkeys(names, "v"), "a")])

    assert list(harness.model.get_field_sizes()) == ["", *names]  # "" has the field pairs


def test_a_model_adopts_the_spelling_that_another_committed_first():
    first = ModelHarness([({"Text": "vpn"}, "a")])
    second = ModelHarness([({"text": "vpn"}, "a")])

    second.model.apply_delta(first.model.build_delta())

    assert second.get_pending_entries() == {("counts:value:Text", "vpn", "a"): 2}


@pytest.mark.parametrize(
    ("glob", "matching_names", "other_names"),
    [
        ("Ticket Text", ["ticket_text", "ticketText", "TICKET-TEXT"], ["ticket.text"]),
        ("*_id", ["User ID", "userId", "user-id"], ["paid"]),
        ("user_agent.*", ["UserAgent.name", "user agent.os"], ["user_agents"]),
        ("f_[a-c]", ["F_b"], ["f_d", "f__"]),
    ],
)
def test_field_rules_match_every_spelling(glob, matching_names, other_names):
    rules = ((glob, "ignore"),)

    assert {get_field_kind(name, rules) for name in matching_names} == {"ignore"}
    assert {get_field_kind(name, rules) for name in other_names} == {None}


def test_field_rules_of_version_1_match_only_their_own_spelling():
    assert get_field_kind("ticket_text", (("Ticket Text", "ignore"),), 1) is None
