"""`compare`, the checks of `promote`, and erasures across models that read the same topics."""

import json
from collections import Counter
from copy import copy

import pytest

from tests.faults.instrumented_worker import InstrumentedWorker
from tests.learner.streams import make_event, make_example, make_label
from tests.operations.tickets import (
    create_repairs_topic,
    dump_model_keys,
    generate_tickets,
    read_counts,
)
from tests.replication.harness import ReplicaHarness, create_model


def create_challenger(stack, suffix):
    """Return a stack with the input of `stack`, and a model and output of its own."""
    challenger = copy(stack)
    challenger.model = f"{stack.model}-{suffix}"
    challenger.output = challenger.create_topic("predictions")
    return challenger


def test_compare_agrees_with_the_published_predictions(stack, run_cli, get_report):
    challenger = create_challenger(stack, "blind")
    workers = [InstrumentedWorker(stack), InstrumentedWorker(challenger, "--field", "text:ignore")]
    examples = list(generate_tickets("old", 100))
    tickets = list(generate_tickets("new", 300))
    stack.produce(examples, timestamp=1000)
    stack.produce([{"id": ticket["id"], "features": ticket["features"]} for ticket in tickets])
    labels = {ticket["id"]: ticket["label"] for ticket in tickets[:250]}
    stack.produce([make_label(*item) for item in labels.items()])
    for worker in workers:
        worker.wait_until_ready().wait_until_committed(650)
    assert workers[1].stop() == 0
    stack.produce([make_label(tickets[-1]["id"], "access")])  # scored by one model only
    workers[0].wait_until_committed(651)

    champion_ids, challenger_ids = (
        {
            item["id"]
            for item in model.read_predictions(300)
            if item["prediction"] == labels.get(item["id"])
        }
        for model in (stack, challenger)
    )
    report = get_report(stack, "compare", challenger.model, "--since", "1h")
    assert report["labels"] == 250
    assert report["champion"]["accuracy"] == len(champion_ids) / 250
    assert report["challenger"]["correct"] == len(challenger_ids)
    assert report["champion"]["only_correct"] == len(champion_ids - challenger_ids)
    assert report["challenger"]["only_correct"] == len(challenger_ids - champion_ids)
    assert report["better"] == stack.model
    correct_counts = Counter(labels[event_id] for event_id in challenger_ids)
    for name, label_count in Counter(labels.values()).items():
        recall = report["classes"][name]["challenger_recall"]
        assert recall == pytest.approx(correct_counts[name] / label_count)
    # The first example has no prediction, because the models knew no class.
    assert get_report(stack, "compare", challenger.model)["labels"] == 349
    assert f"'{stack.model}' is more accurate" in run_cli(stack, "compare", challenger.model)[1]
    days = get_report(challenger, "status")["daily"]
    assert [sum(day[name] for day in days) for name in ("served", "scored")] == [300, 350]


def test_compare_ignores_confirmations_and_reports_an_empty_intersection(
    stack, run_cli, get_report
):
    other_name = f"{stack.model}-other"
    confirmation = make_label("e", "yes") | {"labeller": "confirmed"}
    for model in (stack.model, other_name):
        messages = [make_example("a", "x", "yes"), make_event("e", "x"), confirmation]
        ReplicaHarness(create_model(stack, model=model)).learn(messages).commit()
    report = get_report(stack, "compare", other_name)
    assert (report["labels"], report["better"], report["champion"]["accuracy"]) == (0, None, None)
    assert "No retained label" in run_cli(stack, "compare", other_name)[1]
    for command in ("compare", "promote"):
        assert run_cli(stack, command, stack.model)[0] == 2
    assert "no model named 'missing'" in run_cli(stack, "compare", "missing")[2]
    assert "no worker of this release" in run_cli(stack, "promote", other_name)[2]


def test_an_erased_id_leaves_every_model_that_reads_the_same_topics(stack, run_cli, get_report):
    running = create_challenger(stack, "running")
    unrelated = create_challenger(stack, "unrelated")
    unrelated.input = unrelated.create_topic("events")
    create_repairs_topic(stack)
    workers = [InstrumentedWorker(model) for model in (stack, running, unrelated)]
    tickets = list(generate_tickets("t", 20))
    secret = {"id": "erased", "features": {"text": "zebra", "channel": "mail"}, "label": "access"}
    stack.produce([secret, *tickets])
    unrelated.produce([make_event("erased", "x"), *tickets])
    for worker in workers:
        worker.wait_until_ready().wait_until_committed(21)
    assert "--input is" in run_cli(stack, "promote", unrelated.model)[2]

    def wait_until_erased(model, worker):
        worker.wait_until_committed(22)  # the repair is a message too
        assert read_counts(model) == read_counts(unrelated) != {}
        assert "zebra" not in str(dump_model_keys(model))

    assert get_report(stack, "forget", "erased", "--yes")["state"] == "applied"
    wait_until_erased(running, workers[1])
    assert len(stack.read_topic(stack.build_settings().repairs_topic)) == 1  # no copy came back

    # The erasure outlasts the model on which it was requested.
    assert workers[0].stop() == 0
    [deletion] = stack.admin.delete_topics([stack.build_settings().repairs_topic]).values()
    deletion.result()
    later = create_challenger(stack, "later")
    wait_until_erased(later, InstrumentedWorker(later))
    for model in (running, later):
        [copied] = model.read_topic(model.build_settings().repairs_topic)
        assert json.loads(copied.value())["targets"][0][0] == "erased"
    assert get_report(unrelated, "why", "erased")["features"] == {"a": "x"}
