"""The id rules, as a helpdesk meets them on real servers."""

import time

import pytest

from tests.operations.tickets import (
    compute_expected_counts,
    create_repairs_topic,
    dump_model_keys,
    generate_tickets,
    produce_and_wait,
    read_counts,
)
from tests.worker.helpdesk import get_report, make_event, write_csv


def test_solved_tickets_score_the_published_prediction_and_teach_only_served_features(stack):
    worker = stack.start_worker()
    tickets = list(generate_tickets("t", 300))
    messages = []
    for ticket in tickets:
        leaked_fields = {"status": "solved", "assignee": f"agent-{ticket['label']}"}
        messages += [make_event(ticket), ticket | {"features": ticket["features"] | leaked_fields}]
    unlabeled_events = list(map(make_event, generate_tickets("open", 100)))

    produce_and_wait(stack, messages + unlabeled_events)

    worker.wait_until_committed(700)
    predictions = stack.read_predictions(400)[:300]
    correct_count = sum(
        next(iter(prediction["probabilities"]), None) == ticket["label"]
        for prediction, ticket in zip(predictions, tickets, strict=True)
    )
    metrics = worker.scrape_metrics()
    assert 150 < correct_count < 295
    assert metrics.get_total("scores_total", result="right") == correct_count
    assert metrics.get_total("scores_total") == 300
    assert metrics.get_total("labeled_predictions_total", source="label") == 300
    assert get_report(stack, "status")["predictions"]["labeled_share"] == 0.75
    assert not [key for key in read_counts(stack) if key[0].endswith(("status", "assignee"))]
    assert read_counts(stack) >= compute_expected_counts(tickets)
    assert "look reused" not in worker.read_log()


def test_entity_keeps_one_label_through_edits_skewed_clocks_and_the_class_limit(make_stack):
    stack = make_stack(partitions=2)
    early_labels = [{"id": id, "label": id} for id in ("a", "b")]
    ticket = {"id": "t", "features": {"text": "refund"}, "label": "billing"}
    stack.produce([*early_labels, ticket], partition=0)
    worker = stack.start_worker("--max-classes", 2)
    worker.wait_until_committed(3)
    assert stack.read_class_counts() == {"billing": 1}

    def apply_message(message, **options):
        expected_count = worker.get_metric("messages_total") + 1
        stack.produce([message], **options)
        worker.wait_until_committed(expected_count)
        return stack.read_class_counts()

    edited_copy = {"id": "t", "features": {"text": "refund the vpn"}, "label": "network"}
    assert apply_message(edited_copy, partition=0) == {"network": 1}
    assert apply_message({"id": "t", "retract": True}, partition=0) == {}
    assert read_counts(stack) == {}

    future_timestamp = round(time.time() + 1800) * 1000
    assert apply_message(ticket, partition=1, timestamp=future_timestamp) == {"billing": 1}
    assert apply_message({"id": "t", "label": "network"}, partition=0) == {"network": 1}


def test_sending_a_file_again_reverts_nothing_but_applies_its_own_corrections(stack, tmp_path):
    worker = create_repairs_topic(stack).start_worker()
    tickets = list(generate_tickets("t", 20))
    tickets[2] |= {"id": "erased-id", "features": {"text": "confidential", "channel": "mail"}}
    path = write_csv(tmp_path / "tickets.csv", tickets)

    def send_file():
        expected_count = worker.get_metric("messages_total") + len(tickets)
        get_report(stack, "send", path)
        worker.wait_until_committed(expected_count)

    send_file()
    produce_and_wait(stack, [{"id": "t-0", "label": "spam"}, {"id": "t-1", "retract": True}])
    get_report(stack, "forget", "erased-id", "--yes")
    worker.wait_until_committed(23)
    expected_counts = read_counts(stack)
    assert sum(stack.read_class_counts().values()) == 18

    send_file()
    assert read_counts(stack) == expected_counts
    stored_text = repr(dump_model_keys(stack))
    assert "confidential" not in stored_text
    assert "erased-id" not in stored_text

    tickets[5]["label"] = "sales"
    write_csv(path, tickets)
    send_file()
    class_counts = stack.read_class_counts()
    assert (class_counts["sales"], class_counts["spam"], sum(class_counts.values())) == (1, 1, 18)


@pytest.fixture
def host_examples():
    return [ticket | {"id": "db1"} for ticket in generate_tickets("host", 12_000, "script")]


def test_worker_and_doctor_report_reused_ids(stack, host_examples):
    worker = stack.start_worker()

    produce_and_wait(stack, host_examples[:100])

    assert sum(stack.read_class_counts().values()) == 1
    worker.wait_until(lambda: "--id-scope event" in worker.read_log(), "the warning")
    assert "Ids look reused: 'db1'" in stack.run_command("doctor", "--json").stdout
    assert "reused" not in stack.run_command("doctor", "--json", "--id-scope", "event").stdout


def test_undo_reverts_an_id_with_thousands_of_versions(stack, host_examples):
    create_repairs_topic(stack).start_worker("--id-scope", "event")
    for index, example in enumerate(host_examples):
        example["features"]["sequence"] = index
    produce_and_wait(stack, host_examples)
    assert sum(stack.read_class_counts().values()) == len(host_examples)

    assert get_report(stack, "undo", "--labeller", "script", "--yes")["state"] == "applied"

    assert read_counts(stack) == {}
