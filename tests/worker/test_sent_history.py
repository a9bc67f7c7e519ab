"""A new model learns what `send` has produced before it answers a topic's older events."""

import pytest

from tests.operations.tickets import compute_expected_counts, generate_tickets, read_counts
from tests.worker.helpdesk import get_report, make_event, write_csv


@pytest.mark.parametrize("start", ["earliest", "latest"])
def test_history_is_learned_once_and_first_on_a_topic_with_traffic(make_stack, tmp_path, start):
    stack = make_stack(partitions=2)
    old_events = list(map(make_event, generate_tickets("old", 20)))
    stack.produce(old_events[:10], partition=0)
    stack.produce(old_events[10:], partition=1)
    history = list(generate_tickets("history", 200))
    unlabeled_row = next(generate_tickets("unlabeled", 1)) | {"label": ""}
    path = write_csv(tmp_path / "tickets.csv", [*history, unlabeled_row])
    get_report(stack, "send", path)

    worker = stack.start_worker("--start", start)

    assert read_counts(stack) >= compute_expected_counts(history)
    new_event = make_event(next(generate_tickets("new", 1)))
    stack.produce([new_event, {"id": "history-0", "label": "spam"}], partition=0)
    answered = [*old_events, unlabeled_row, new_event] if start == "earliest" else [new_event]
    worker.wait_until(lambda: "spam" in stack.read_class_counts(), "the correction")
    predictions = stack.read_predictions(len(answered))
    assert sorted(prediction["id"] for prediction in predictions) == sorted(
        event["id"] for event in answered
    )
    assert {prediction["learned"] for prediction in predictions} == {200}

    expected_counts = read_counts(stack)
    get_report(stack, "send", path)
    worker.wait_until_committed(203 + (221 if start == "earliest" else 0))
    assert read_counts(stack) == expected_counts
    assert len(stack.read_predictions()) == len(answered)
