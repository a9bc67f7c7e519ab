"""`export` and `import`."""

import json
import random
import zipfile
from collections import Counter
from itertools import count

import pytest

from stream_nb.store.client import ModelStore
from tests.learner.streams import make_example, make_label
from tests.operations.tickets import (
    compute_expected_counts,
    dump_model_keys,
    generate_tickets,
    produce_and_wait,
    read_counts,
    start_two_workers,
)
from tests.operations.write_fixtures import FORMATS_DIRECTORY
from tests.replication.harness import ReplicaHarness, create_model

FEATURES_JSON = '{"text": "refund my vpn please", "channel": "mail"}'


def dump_durable_keys(stack, model=None):
    """Return everything that an import must restore: not the changelog, commit id or activity."""
    keys = dump_model_keys(stack, model)
    del keys["meta"][b"stamp"]
    transient_names = ("log", "turn", "workers", "history", "times", "registration")
    return {
        name: value for name, value in keys.items() if name.partition(":")[0] not in transient_names
    }


@pytest.fixture
def export_path(stack, get_report, tmp_path):
    """An export of a small model, which also remains in the stack's Redis."""
    examples = [
        make_example(str(index), f"v{index % 7} é\t{index}", "ab\n"[index % 3] + "!")
        for index in range(50)
    ]
    ReplicaHarness(create_model(stack)).learn(examples).commit()
    get_report(stack, "export", tmp_path / "model.zip")
    return tmp_path / "model.zip"


def test_imported_model_predicts_the_same_and_learns_nothing_twice(
    make_stack, get_report, tmp_path
):
    stack = make_stack(partitions=2)
    path = tmp_path / "model.zip"
    copy_name = f"{stack.model}-copy"
    workers = start_two_workers(stack)
    examples = produce_and_wait(stack, generate_tickets("a", 600))
    prediction = get_report(stack, "predict", FEATURES_JSON)
    assert get_report(stack, "export", path)["examples"] == 600
    get_report(stack, "import", path, "--model", copy_name)
    copy_prediction = get_report(stack, "predict", FEATURES_JSON, "--model", copy_name)
    assert copy_prediction == prediction | {"model": copy_name}
    assert dump_durable_keys(stack, copy_name) == dump_durable_keys(stack)

    # These have no ids, so only the offsets prevent them from being learned twice.
    examples += produce_and_wait(
        stack, [ticket | {"id": None} for ticket in generate_tickets("b", 200)]
    )
    produce_and_wait(stack, [{"id": "e", "features": json.loads(FEATURES_JSON)}])
    assert [worker.stop() for worker in workers] == [0, 0]
    stack.delete_keys()
    get_report(stack, "import", path)
    stack.start_worker().wait_until(lambda: get_report(stack, "status")["lag"] == 0)
    produce_and_wait(stack, examples[:600])
    assert read_counts(stack) == compute_expected_counts(examples)
    assert len(stack.read_predictions()) == 1


def test_export_is_consistent_under_concurrent_commits_and_releases_the_lock(
    stack, get_report, tmp_path, monkeypatch
):
    replica = ReplicaHarness(create_model(stack))
    rng = random.Random(1)
    id_sequence = count()
    lock_key = stack.get_key("turn")
    states_by_position = {}
    read_segment_index = ModelStore.read_segment_index
    read_changelog = ModelStore.read_changelog

    def commit_batch():
        examples = [
            make_example(f"e{next(id_sequence)}", f"v{rng.random()}", "a") for _ in range(5)
        ]
        correction = make_label(f"e{rng.randrange(5)}", rng.choice("bcd"))
        replica.learn([*examples, correction]).commit()
        state = dump_durable_keys(stack)
        states_by_position[state["meta"][b"position"]] = state

    def commit_and_read_segment_index(store, segment):
        if not stack.redis.exists(lock_key):
            commit_batch()
        return read_segment_index(store, segment)

    def read_changelog_with_long_lock(store, position, lock_seconds=0, *args, **kwargs):
        # The lock must not expire on a slow machine. A shorter expiry is a release, and is kept.
        if lock_seconds >= 1:
            lock_seconds = 3600
        return read_changelog(store, position, lock_seconds, *args, **kwargs)

    commit_batch()
    monkeypatch.setattr(ModelStore, "read_segment_index", commit_and_read_segment_index)
    monkeypatch.setattr(ModelStore, "read_changelog", read_changelog_with_long_lock)
    get_report(stack, "export", tmp_path / "model.zip")

    # A released lock is gone (-2), or expires within a millisecond.
    assert stack.redis.pttl(lock_key) in (-2, 0, 1)
    get_report(stack, "import", tmp_path / "model.zip", "--model", f"{stack.model}-copy")
    imported_state = dump_durable_keys(stack, f"{stack.model}-copy")
    assert len(states_by_position) > 2
    assert imported_state == states_by_position[imported_state["meta"][b"position"]]


def test_corrupt_file_is_rejected_and_changes_nothing(stack, run_cli, get_report, tmp_path):
    # A new export contains timestamps, so each run would flip bits in different parts of it.
    valid_path = FORMATS_DIRECTORY / "1" / "export.zip"
    get_report(stack, "import", valid_path)
    expected_keys = dump_durable_keys(stack)
    stack.delete_keys()
    content = valid_path.read_bytes()
    rng = random.Random(2)
    corrupt_contents = [b"", b"not a zip", content[: len(content) // 2], content[:-1]]
    for offset in rng.sample(range(len(content)), 60):
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << rng.randrange(8)
        corrupt_contents.append(corrupt_content)

    corrupt_path = tmp_path / "model.zip"
    exit_statuses = Counter()
    for corrupt_content in corrupt_contents:
        corrupt_path.write_bytes(corrupt_content)
        exit_status, _, stderr = run_cli(stack, "import", corrupt_path)
        exit_statuses[exit_status] += 1
        if exit_status == 0:  # the flipped bit is unused, such as one in a member's date
            assert dump_durable_keys(stack) == expected_keys
            stack.delete_keys()
        else:
            assert exit_status == 2
            assert "is corrupt" in stderr
            assert dump_model_keys(stack) == {}
    assert exit_statuses[2] > 40


def test_segment_with_a_truncated_index_is_rejected(stack, run_cli, tmp_path):
    with (
        zipfile.ZipFile(FORMATS_DIRECTORY / "1" / "export.zip") as source,
        zipfile.ZipFile(tmp_path / "model.zip", "w") as target,
    ):
        for member in source.namelist():
            content = source.read(member)
            target.writestr(member, content[:-12] if member.endswith(".index") else content)
    exit_status, _, stderr = run_cli(stack, "import", tmp_path / "model.zip")
    assert exit_status == 2
    assert ".index has" in stderr
    assert dump_model_keys(stack) == {}


def test_file_of_a_newer_format_is_rejected(stack, run_cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as archive:
        archive.writestr("stream-nb.json", '{"format": 999, "model": ["a different schema"]}')
    exit_status, _, stderr = run_cli(stack, "import", tmp_path / "newer.zip")
    assert exit_status == 2
    assert "version 999" in stderr
    assert dump_model_keys(stack) == {}


def test_import_replaces_only_a_model_without_commits(stack, run_cli, export_path):
    initial_keys = dump_model_keys(stack)
    exit_status, _, stderr = run_cli(stack, "import", export_path)
    assert exit_status == 2
    assert "already holds" in stderr
    assert dump_model_keys(stack) == initial_keys

    copy_name = f"{stack.model}-copy"
    create_model(stack, model=copy_name)
    assert run_cli(stack, "import", export_path, "--model", copy_name)[0] == 0
    assert dump_durable_keys(stack, copy_name) == dump_durable_keys(stack)
    assert stack.redis.ttl(f"stream-nb:{{{copy_name}}}:classes") == -1


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [(OSError(28, "No space"), "No space"), (KeyboardInterrupt(), "Interrupted")],
)
def test_failed_export_is_reported_and_keeps_the_previous_file(
    stack, run_cli, export_path, monkeypatch, error, expected_message
):
    def raise_error(_):
        raise error

    previous_content = export_path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_error)
    exit_status, _, stderr = run_cli(stack, "export", export_path)
    assert exit_status == 1
    assert expected_message in stderr
    assert list(export_path.parent.iterdir()) == [export_path]
    assert export_path.read_bytes() == previous_content
    assert export_path.stat().st_mode & 0o777 == 0o600


def test_export_overwrites_only_an_export(stack, run_cli, export_path, tmp_path):
    csv_path = tmp_path / "tickets.csv"
    csv_path.write_text("a,b\n")
    for path in (csv_path, tmp_path, tmp_path / "missing" / "model.zip", "-"):
        assert run_cli(stack, "export", path)[0] == 2
    assert csv_path.read_text() == "a,b\n"
    assert run_cli(stack, "export", export_path)[0] == 0
