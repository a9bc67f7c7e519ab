"""`status` and `why`."""

import time

from scripts.servers import allocate_port
from stream_nb.kafka import clients
from tests.learner.streams import make_event, make_example, make_label, make_retraction
from tests.operations.tickets import create_repairs_topic, produce_and_wait
from tests.replication.harness import ReplicaHarness, create_model

#: Printed verbatim, this would clear a terminal, ring its bell, start a line and parse as markup.
CONTROL_TEXT = "\x1b[2J\x07\n[bold]x[/red]\u202e\x9b"
ESCAPED_CONTROL_TEXT = r"\x1b[2J\x07\n[bold]x[/red]\u202e\x9b"


def test_status_and_why_report_what_a_worker_did(stack, run_cli, get_report):
    worker = stack.start_worker()
    start_time = time.time()
    produce_and_wait(
        stack,
        [
            make_example("1", "x", "yes"),
            make_example("2", "y", "no"),
            make_example("3", "x", "yes"),
            make_event("e", "x"),
            make_event("open", "z"),
            make_label("early", "no"),
        ],
    )
    published = stack.read_predictions(min_count=2)[0]
    produce_and_wait(
        stack,
        [
            make_label("e", "yes") | {"labeller": "ann"},
            make_label("e", "no") | {"labeller": "bo"},
            make_retraction("3"),
            make_event("1", "y"),
        ],
    )

    report = get_report(stack, "why", "e")
    assert report["features"] == {"a": "x"}
    assert report["served"]["prediction"] == published["prediction"]
    assert report["served"]["confidence"] == published["confidence"]
    assert (report["label"]["label"], report["label"]["labeller"]) == ("no", "bo")
    assert report["learned"] is True
    label_history = [(version["label"], version["labeller"]) for version in report["other_labels"]]
    assert label_history == [("yes", "ann")]
    assert report["today"] == get_report(stack, "predict", '{"a": "x"}') | {"id": "e"}
    assert "The current model" in run_cli(stack, "why", "e")[1]
    report = get_report(stack, "why", "1")
    assert report["features"] == {"a": "y"}
    assert report["earlier"][0]["features"] == {"a": "x"}
    for event_id, expected in (("open", "no-evidence"), ("early", "Pending"), ("3", "retracted")):
        assert expected in run_cli(stack, "why", event_id)[1]
    assert run_cli(stack, "why", "unknown")[0] == 1

    status = get_report(stack, "status")
    assert (status["classes"], status["tokens"]) == ({"no": 2, "yes": 1}, 2)
    assert status["fields"]["a"]["weights"]["value"]["all"] > 0
    assert (status["workers"], status["lag"]) == (1, 0)
    assert min(status["redis_bytes"].values()) > 0
    assert [retention["ids"] for retention in status["remembered"].values()] == [2, 5]
    assert start_time < status["remembered"]["lessons"]["since"] < time.time()
    worker.stop()
    stack.produce([make_event("late", "x")] * 3)
    partitions = get_report(stack, "status")["partitions"]
    assert partitions == {f"{stack.input}:0": {"offset": 10, "end": 13, "lag": 3}}


def test_status_reports_the_redis_values_when_kafka_is_unavailable(
    stack, run_cli, get_report, monkeypatch
):
    ReplicaHarness(create_model(stack)).learn([make_example("1", "x", "yes")]).commit()
    monkeypatch.setattr(clients, "REQUEST_TIMEOUT", 0.2)
    unavailable_kafka = ["--kafka", f"127.0.0.1:{allocate_port()}"]
    status = get_report(stack, "status", *unavailable_kafka)
    assert (status["classes"], status["lag"]) == ({"yes": 1}, None)
    assert "Kafka does not answer" in run_cli(stack, "status", *unavailable_kafka)[1]


def test_control_characters_and_markup_print_as_plain_text(stack, run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    name = f"a{CONTROL_TEXT}z"
    create_repairs_topic(stack).start_worker("--classes", f"{name},other")
    example = {"id": name, "features": {name: name}, "label": name, "labeller": name}
    rejected = [example | {"label": f"{name}!"}, b"\xff" + name.encode()]
    produce_and_wait(stack, [example, make_example("2", "y", "other"), *rejected])
    for command in (
        ["status"],
        ["why", name],
        ["why", f"{name}?"],
        ["undo", "--labeller", name],
        ["forget", name, f"{name}?"],
        ["dead-letters"],
    ):
        output = "".join(run_cli(stack, *command)[1:])
        assert ESCAPED_CONTROL_TEXT in output, command
        assert output.replace("\n", "").isprintable(), command
        assert "".join(run_cli(stack, *command, "--json")[1:]).strip().isprintable(), command
