"""`undo` and `forget`, on real servers."""

import json
import time
from unittest import mock

import pytest

from tests.operations.tickets import (
    compute_expected_counts,
    count_committed_messages,
    create_repairs_topic,
    dump_model_keys,
    generate_tickets,
    produce_and_wait,
    read_counts,
    start_two_workers,
)
from tests.support import wait_until


def test_undo_and_forget_are_exact_and_survive_a_redis_rollback(
    make_stack, start_redis, get_report
):
    redis = start_redis()
    stack = make_stack(partitions=2, redis_url=redis.url)
    start_two_workers(stack)
    correct_examples = produce_and_wait(stack, generate_tickets("early", 1000))
    stack.redis.save()
    mislabeled = generate_tickets("bad", 250, "script", is_mislabeled=True)
    relabeled = [
        example | {"label": "spam", "labeller": "script"} for example in correct_examples[:50]
    ]
    produce_and_wait(stack, [*mislabeled, *relabeled[::-1]])
    private = {"id": "p", "features": {"text": "zebedee at 12 quince lane", "channel": "fax"}}
    produce_and_wait(
        stack, [private | {"label": "access"}, private | {"features": {"text": "zebedee"}}]
    )
    correct_examples += produce_and_wait(stack, generate_tickets("late", 1000))
    counts_before_repair = read_counts(stack)

    preview = get_report(stack, "undo", "--labeller", "script")
    assert (preview["state"], preview["ids"], preview["workers"]) == ("previewed", 300, 2)
    assert sum(change["ids"] for change in preview["changes"] if change["after"]) == 50
    assert get_report(stack, "forget", "p")["ids"]["p"]["learned"] == ["access"]
    assert read_counts(stack) == counts_before_repair
    assert "zebedee" in repr(dump_model_keys(stack)["log"])

    assert get_report(stack, "undo", "--labeller", "script", "--yes")["state"] == "applied"
    assert get_report(stack, "forget", "p", "--yes")["state"] == "applied"
    assert read_counts(stack) == compute_expected_counts(correct_examples)
    assert "zebedee" not in repr(dump_model_keys(stack))

    produce_and_wait(stack, [{"id": "p", "label": "billing"}])
    offsets = stack.redis.hgetall(stack.get_key("offsets"))
    redis.kill()
    redis.start()
    wait_until(lambda: stack.redis.hgetall(stack.get_key("offsets")) == offsets, "the replay")
    assert read_counts(stack) == compute_expected_counts(correct_examples)
    assert "zebedee" not in repr(dump_model_keys(stack))
    assert get_report(stack, "undo", "--labeller", "script")["state"] == "nothing-to-do"


def test_undo_filters_by_time_and_class_and_asks_for_confirmation(
    stack, run_cli, get_report, monkeypatch
):
    create_repairs_topic(stack).start_worker()
    examples_by_hour = [list(generate_tickets(f"hour{hour}", 30)) for hour in range(3)]
    for hour, examples in enumerate(examples_by_hour):
        stack.produce(examples, timestamp=1_700_000_000_000 + hour * 3_600_000)
    recent_examples = list(generate_tickets("recent", 30))
    stack.produce(recent_examples)
    wait_until(lambda: count_committed_messages(stack) == 120)
    second_hour = ["--since", "2023-11-14T23:13:20Z", "--until", "2023-11-15T01:13:20+01:00"]

    exit_status, stdout, _ = run_cli(stack, "undo", *second_hour)
    assert exit_status == 0
    assert "30 ids" in stdout
    assert "Nothing was changed" in stdout
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    for is_confirmed, expected_count in ((False, 120), (True, 90)):
        with mock.patch("click.confirm", return_value=is_confirmed):
            assert run_cli(stack, "undo", *second_hour)[0] == 0
        assert sum(stack.read_class_counts().values()) == expected_count

    get_report(stack, "undo", "--since", "1h", "--class", "billing", "--yes")
    remaining_examples = [
        *examples_by_hour[0],
        *examples_by_hour[2],
        *(example for example in recent_examples if example["label"] != "billing"),
    ]
    assert read_counts(stack) == compute_expected_counts(remaining_examples)


def test_repairs_report_evicted_records_and_stay_queued_until_a_worker_starts(
    stack, run_cli, get_report
):
    worker = create_repairs_topic(stack).start_worker("--remember-size", "64KiB")
    for index in range(4):
        produce_and_wait(stack, generate_tickets(f"part{index}", 100))
    assert worker.stop() == 0
    stack.produce([{"id": "unread", "features": {"text": "zebedee"}, "label": "access"}])

    exit_status, stdout, stderr = run_cli(stack, "undo", "--labeller", "desk", "--yes", "--json")
    undo_report = json.loads(stdout)
    assert (exit_status, undo_report["state"], undo_report["lag"]) == (1, "no-worker", 1)
    assert 0 < undo_report["ids"] < 400
    assert "exceeds the record retention" in stderr
    assert "No worker is running" in stderr
    assert undo_report["forgotten_until"] < time.time()
    assert get_report(stack, "undo", "--since", "0.001s")["forgotten_until"] is None
    exit_status, _, stderr = run_cli(stack, "forget", "part0-0", "unread", "--yes")
    assert exit_status == 1
    assert "have been evicted" in stderr
    status = get_report(stack, "status")
    assert (status["workers"], status["repairs_waiting"], status["examples"]) == (0, 2, 400)
    assert not status["remembered"]["lessons"]["complete"]

    stack.start_worker().wait_until(lambda: get_report(stack, "status")["repairs_waiting"] == 0)
    assert sum(stack.read_class_counts().values()) == 400 - undo_report["ids"] - len(["part0-0"])
    assert "zebedee" not in repr(dump_model_keys(stack))


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["undo"], 2, "undo needs a filter"),
        (["undo", "--since", "yesterday"], 2, "is not a time"),
        (["undo", "--since", "1h", "--until", "2h"], 2, "Swap them"),
        (["undo", "--labeller", ""], 2, "empty"),
        (["undo", "--class", "a"], 1, "no model named"),
        (["forget"], 2, "Missing argument"),
        (["forget", "\udcff"], 2, "not UTF-8"),
    ],
)
def test_invalid_request_is_a_one_line_error(
    stack, run_cli, arguments, expected_status, expected_message
):
    exit_status, stdout, stderr = run_cli(stack, *arguments)
    assert (exit_status, stdout, stderr.count("\n")) == (expected_status, "", 1)
    assert expected_message in stderr
