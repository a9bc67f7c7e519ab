"""`--classes` and `dead-letters`."""

import pytest

from tests.learner.streams import make_event, make_example, make_label
from tests.operations.tickets import produce_and_wait


def test_rejected_class_is_learned_once_after_it_is_allowed_and_replayed(
    stack, run_cli, get_report
):
    worker = stack.start_worker("--classes", "yes,no")
    produce_and_wait(
        stack,
        [make_example("1", "x", "yes"), make_event("2", "y"), make_label("2", "maybe"), b"{oops"],
    )
    headers = [("trace", b"t1")]
    stack.produce([make_example(None, "z", "maybe")], key=b"k", headers=headers)
    stack.produce([b"another model's"], stack.dead_letter, headers=[("stream-nb.model", b"m")])
    worker.wait_until_committed(5)
    assert stack.read_class_counts() == {"yes": 1}
    report = get_report(stack, "dead-letters", "--samples", 1)
    assert report["reasons"] == {"unknown-class": 2, "not-json": 1}
    sample_locations = [sample["message"] for sample in report["samples"]]
    assert sample_locations == [f"{stack.input}:0:4", f"{stack.input}:0:3"]
    assert report["samples"][1]["value"] == "{oops"

    replay_arguments = ["dead-letters", "--replay", "--reason", "unknown-class"]
    exit_status, _, stderr = run_cli(stack, *replay_arguments, "--input", "elsewhere")
    assert exit_status == 1
    assert "--input" in stderr
    # The class is still not allowed, so both are rejected again. The replay must not loop.
    assert get_report(stack, *replay_arguments)["replayed"] == {"unknown-class": 2}
    worker.wait_until_committed(7)
    worker.stop()
    worker = stack.start_worker("--classes", "yes,no,maybe")
    assert get_report(stack, *replay_arguments)["replayed"] == {"unknown-class": 2}
    assert get_report(stack, *replay_arguments)["replayed"] == {}
    worker.wait_until_committed(2)
    assert stack.read_class_counts() == {"yes": 1, "maybe": 2}
    messages = stack.read_topic(stack.input)
    origin = f"{stack.input}:0:4@{messages[4].timestamp()[1]}".encode()
    assert len(messages) == 9
    assert messages[-1].key() == b"k"
    assert messages[-1].headers() == [*headers, ("stream-nb.replay-of", origin)]
    report = get_report(stack, "dead-letters")
    assert report["reasons"] == {"not-json": 1}
    assert report["replayed"] == 4


@pytest.mark.parametrize("partition", [0, 1])
def test_replayed_label_does_not_replace_a_newer_label(make_stack, get_report, partition):
    stack = make_stack(partitions=2)
    worker = stack.start_worker("--classes", "yes,no")
    accepted = [make_event("corrected", "x"), make_example("uncorrected", "y", "no")]
    rejected = [
        make_label("corrected", "maybe"),
        make_label("uncorrected", "perhaps"),
        make_label("uncorrected", "maybe"),
    ]
    stack.produce([*accepted, *rejected], partition=0)
    stack.produce([make_label("corrected", "yes")], partition=partition)
    worker.wait_until_committed(6)
    worker.stop()

    assert get_report(stack, "dead-letters", "--replay")["replayed"] == {"unknown-class": 3}

    stack.start_worker().wait_until_committed(3)
    assert stack.read_class_counts() == {"yes": 1, "maybe": 1}


def test_split_items_without_ids_are_learned_once_when_replayed(stack, get_report):
    worker = stack.start_worker("--split", ".", "--classes", "yes")
    stack.produce([[make_example(None, "x", "yes"), make_example(None, "y", "maybe")]])
    worker.wait_until_committed(2)
    worker.stop()

    assert get_report(stack, "dead-letters", "--replay")["replayed"] == {"unknown-class": 1}

    stack.start_worker("--split", ".").wait_until_committed(2)
    assert stack.read_class_counts() == {"yes": 1, "maybe": 1}


def test_replay_header_of_another_topic_is_ignored(stack):
    headers = [("stream-nb.replay-of", b"elsewhere:0:7@1000")]
    stack.produce([make_event(None, "x")], headers=headers)
    stack.start_worker()

    assert stack.read_predictions(1)[0]["id"] == f"{stack.input}:0:0"


def test_replayed_file_row_keeps_the_default_layout_for_a_worker_with_a_mapping(
    stack, get_report, tmp_path
):
    mapping_options = ("--features-at", "ticket", "--label-at", "team")
    worker = stack.start_worker(*mapping_options, "--classes", "yes")
    (tmp_path / "rows.csv").write_text("text,label\nhello,maybe\n")
    get_report(stack, "send", tmp_path / "rows.csv")
    worker.wait_until_committed(1)
    worker.stop()

    assert get_report(stack, "dead-letters", "--replay")["replayed"] == {"unknown-class": 1}

    stack.start_worker(*mapping_options).wait_until_committed(1)
    assert stack.read_class_counts() == {"maybe": 1}


def test_truncated_dead_letter_is_replayed_in_full_and_once_without_transactions(stack, get_report):
    stack.input = stack.create_topic("large", config={"max.message.bytes": 2**22})
    worker = stack.start_worker()
    produce_and_wait(stack, [make_example("1", "x", "yes") | {"padding": "p" * 2**21}])
    assert get_report(stack, "dead-letters")["reasons"] == {"too-large": 1}
    worker.stop()
    replay_arguments = ["dead-letters", "--replay", "--delivery", "at-least-once"]
    assert get_report(stack, *replay_arguments)["replayed"] == {"too-large": 1}
    assert get_report(stack, *replay_arguments)["replayed"] == {}
    original, replayed = stack.read_topic(stack.input)
    assert replayed.value() == original.value()
