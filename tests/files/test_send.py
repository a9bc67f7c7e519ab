"""`stream-nb send` on real Kafka, with a real worker where a test checks what is learned."""

import json
import os
import pty
import subprocess
import sys

import pytest

from stream_nb.cli.app import execute_command
from stream_nb.files.chunks import MAX_CHUNK_ROWS
from tests.support.worker import build_environment

TENNIS_CSV = "Outlook;Load;Play\nSunny;0,5;no\nSunny;0,5;no\nRain;1,5;yes\n"


@pytest.fixture
def send_file(stack, tmp_path, capsys):
    """Return a function that sends `content`, and returns the exit status and captured output."""

    def run_send(content, *options):
        path = tmp_path / "file"
        path.write_text(content)
        connection_options = ["--kafka", stack.kafka, "--input", stack.input]
        status = execute_command(["send", str(path), *connection_options, *options])
        return status, capsys.readouterr()

    return run_send


def test_a_file_is_learned_once_and_in_order_regardless_of_the_worker_layout(make_stack, tmp_path):
    stack = make_stack(partitions=3)
    worker = stack.start_worker(
        "--features-at", "after", "--label-at", "after.play", "--where", "op=c"
    )
    (tmp_path / "a.csv").write_text(TENNIS_CSV)
    other_csv = TENNIS_CSV + "Rain;1,5;\n"
    for path, stdin in [(tmp_path / "a.csv", ""), ("-", TENNIS_CSV), ("-", other_csv)]:
        result = stack.run_command("send", path, "--label-at", "play", stdin=stdin)
        assert result.returncode == 0, result.stderr
    assert result.stdout == f"Sent 3 examples, 1 event to {stack.input}.\n"
    worker.wait_until_committed(10)
    assert stack.read_class_counts() == {"no": 4, "yes": 2}
    [prediction] = stack.read_predictions(1)
    assert (prediction["prediction"], prediction["learned"]) == ("yes", 6)


def test_each_kind_of_message_is_sent_unchanged(stack, send_file):
    messages = [
        {"id": "e1", "features": {"a": [1, {"b": None}]}},
        {"id": "e1", "label": "yes", "labeller": "ana"},
        {"id": "e1", "retract": True},
        {"id": "e2", "features": {}, "label": "no"},
    ]
    content = json.dumps([*messages, {"id": "filtered"}])
    status, output = send_file(content, "--json", "--where", "id=e1,e2")
    counts = dict.fromkeys(["examples", "events", "labels", "retractions", "skipped"], 1)
    assert (status, json.loads(output.out)) == (0, {"topic": stack.input, "sent": 4} | counts)
    sent_messages = stack.read_topic(stack.input)
    assert [json.loads(message.value()) for message in sent_messages] == messages
    assert [message.key() for message in sent_messages] == [b"e1", b"e1", b"e1", b"e2"]


def test_invalid_rows_are_listed_and_a_fixed_file_keeps_its_ids(stack, send_file):
    status, output = send_file("a,label\nx,yes\nx,yes,oops\n")
    assert (status, stack.read_topic(stack.input)) == (2, [])
    assert "line 3: the row has 3 cells, but the header has 2" in output.err

    first_chunk = "a,label\n" + "x,yes\n" * MAX_CHUNK_ROWS
    status, output = send_file(
        first_chunk + "y,no\nshort\n" + "y,no\n" * MAX_CHUNK_ROWS + "1,2,3\n"
    )
    assert status == 2
    assert f"line {MAX_CHUNK_ROWS + 3}:" in output.err
    assert f"line {2 * MAX_CHUNK_ROWS + 4}:" in output.err
    assert f"first {MAX_CHUNK_ROWS:,} rows were sent" in output.err
    assert send_file(first_chunk + "y,no\n")[0] == 0
    keys = [message.key() for message in stack.read_topic(stack.input)]
    assert (len(keys), len(set(keys))) == (2 * MAX_CHUNK_ROWS + 1, MAX_CHUNK_ROWS + 1)


def test_the_rate_option_throttles_rows(stack, send_file):
    assert send_file("a,label\n" + "x,yes\n" * 21, "--rate", "40")[0] == 0
    timestamps = [message.timestamp()[1] for message in stack.read_topic(stack.input)]
    assert len(timestamps) == 21
    assert timestamps[-1] - timestamps[0] >= 400  # load can only increase the duration


def test_a_file_without_a_label_column_gets_a_hint(send_file):
    assert "--label-at" in send_file(TENNIS_CSV)[1].err


def test_event_columns_match_by_normalized_name_and_unknown_fields_are_reported(stack, send_file):
    assert send_file(TENNIS_CSV, "--label-at", "play")[1].err == ""
    worker = stack.start_worker()
    worker.wait_until_committed(3)
    prediction = json.loads(stack.run_command("predict", '{"OUT_LOOK": "Rain"}', "--json").stdout)
    assert [item["field"] for item in prediction["evidence"]] == ["Outlook"]
    assert "Outlook" in json.loads(stack.run_command("table", "outlook", "--json").stdout)["fields"]

    def send_event_and_check_log():
        stack.produce([{"features": {"sky": "Rain"}}])
        return "knows none of the messages' fields ('sky')" in worker.read_log()

    worker.wait_until(send_event_and_check_log, "the field name warning")


def test_send_fails_if_kafka_rejects_a_row(stack, tmp_path, capsys):
    topic = stack.create_topic("small", config={"max.message.bytes": "1000"})
    path = tmp_path / "large"
    path.write_text("a,label\n" + "x" * 5000 + ",yes\n")
    assert execute_command(["send", str(path), "--kafka", stack.kafka, "--input", topic]) == 1
    assert "too large" in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar(stack, tmp_path):
    (tmp_path / "file").write_text(TENNIS_CSV)
    controller_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "stream_nb", "send", tmp_path / "file", "--label-at", "play"]
    environment = build_environment(stack.get_environment() | {"TERM": "xterm"})
    subprocess.run(
        command, env=environment, stderr=terminal_fd, stdout=subprocess.DEVNULL, check=True
    )
    os.close(terminal_fd)
    output = b""
    while b"3 rows" not in output:  # reading past the end of a terminal raises OSError
        output += os.read(controller_fd, 4096)
    os.close(controller_fd)
    assert b"100%" in output
