"""`--confirm-after`: a prediction that gets no label in time is scored and learned as correct."""

from collections import Counter

from tests.operations.tickets import create_repairs_topic, generate_tickets, produce_and_wait
from tests.worker.helpdesk import get_report, make_event


def test_labeling_only_mistakes_gives_the_result_of_labeling_everything(stack):
    worker = create_repairs_topic(stack).start_worker()
    history = produce_and_wait(stack, generate_tickets("history", 30))
    tickets = list(generate_tickets("live", 200))
    abstained_event = {"id": "unknown", "features": {"other": "xyzzy"}}
    stack.produce([*map(make_event, tickets), abstained_event])
    predictions = stack.read_predictions(201)[:200]
    corrections = [
        {"id": ticket["id"], "label": ticket["label"]}
        for ticket, prediction in zip(tickets, predictions, strict=True)
        if prediction["prediction"] != ticket["label"]
    ]
    assert 0 < len(corrections) < 100
    # The next worker finds the predictions due, and must read these labels before it confirms any.
    assert worker.stop() == 0
    stack.produce(corrections)
    worker = stack.start_worker("--confirm-after", "0.5s")

    # The topic is idle from here on.
    worker.wait_until(lambda: worker.get_metric("scores_total") == 200, "the confirmations")
    expected_counts = Counter(ticket["label"] for ticket in history + tickets)
    assert stack.read_class_counts() == expected_counts
    assert worker.get_metric("scores_total", result="wrong") == len(corrections)
    assert worker.get_metric("messages_total") == len(corrections)
    coverage = get_report(stack, "status")["predictions"]
    assert (coverage["labeled"], coverage["confirmed"]) == (
        len(corrections),
        200 - len(corrections),
    )

    corrected_ids = {correction["id"] for correction in corrections}
    confirmed_ticket = next(ticket for ticket in tickets if ticket["id"] not in corrected_ids)
    # Even a label that is older than the confirmation corrects it.
    stack.produce([{"id": confirmed_ticket["id"], "label": "spam"}], timestamp=1000)
    worker.wait_until(lambda: "spam" in stack.read_class_counts(), "the correction")
    assert sum(stack.read_class_counts().values()) == 230

    get_report(stack, "undo", "--labeller", "confirmed", "--yes")
    assert sum(stack.read_class_counts().values()) == 30 + len(corrections) + 1


def test_delay_beyond_the_retention_is_rejected(stack):
    process = stack.run_command("run", "--confirm-after", "30d")

    assert process.returncode == 2
    assert "--remember" in process.stderr
