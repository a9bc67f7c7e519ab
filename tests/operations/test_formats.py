"""Models that earlier releases stored still open. write_fixtures.py wrote the files in formats/.

A change that fails these tests would also break stored models: increment FORMAT_VERSION, and keep
reading the old format.
"""

import json
import math
import shutil
from collections import Counter
from contextlib import closing

import pytest

from scripts.servers import RedisServer
from stream_nb.store.changelog import ChangelogGapError
from stream_nb.store.client import ModelStore
from stream_nb.store.keys import FORMAT_VERSION
from tests.operations.tickets import (
    create_repairs_topic,
    dump_model_keys,
    produce_and_wait,
    read_counts,
)
from tests.operations.write_fixtures import FORMATS_DIRECTORY
from tests.replication.harness import create_model


def apply_novelty(stored, current):
    """Return the `stored` probabilities with all scores divided by the one factor of `current`."""
    first, *_, last = stored
    exponent = math.log(current[first] / current[last]) / math.log(stored[first] / stored[last])
    assert 0 < exponent < 1.001
    total = sum(probability**exponent for probability in stored.values())
    return {name: probability**exponent / total for name, probability in stored.items()}


@pytest.fixture(
    params=sorted(path.name for path in FORMATS_DIRECTORY.iterdir()), ids="version {}".format
)
def fixture_directory(request):
    return FORMATS_DIRECTORY / request.param


@pytest.fixture
def expected(fixture_directory):
    return json.loads((fixture_directory / "expected.json").read_text())


@pytest.fixture(params=["dump.rdb", "export.zip"])
def restored_stack(request, fixture_directory, expected, make_stack, cleanup, tmp_path, get_report):
    """A stack that has the fixture's model under the stack's own model name."""
    if request.param == "export.zip":
        stack = make_stack()
        get_report(stack, "import", fixture_directory / "export.zip")
        return stack
    shutil.copy(fixture_directory / "dump.rdb", tmp_path)
    stack = make_stack(redis_url=cleanup.enter_context(RedisServer(tmp_path)).url)
    for key in list(stack.redis.scan_iter()):
        stack.redis.rename(key, key.replace(expected["model"], stack.model))
    return stack


def test_stored_model_keeps_its_counts_offsets_and_predictions(
    restored_stack, expected, get_report
):
    initial_keys = dump_model_keys(restored_stack)
    table = get_report(restored_stack, "table")
    assert {key: table[key] for key in expected["table"]} == expected["table"]
    partitions = get_report(restored_stack, "status")["partitions"]
    assert {name: status["offset"] for name, status in partitions.items()} == expected["offsets"]
    features_json = json.dumps(expected["event"])
    for scorer, probabilities in expected["probabilities"].items():
        prediction = get_report(restored_stack, "predict", features_json, "--scorer", scorer)
        if scorer == "adaptive" and prediction["novelty"]:
            probabilities = apply_novelty(probabilities, prediction["probabilities"])
        assert prediction["probabilities"] == pytest.approx(probabilities, abs=2e-4)
    # A migration by one of these commands would stop the workers of the previous release.
    assert dump_model_keys(restored_stack) == initial_keys


def test_migration_is_one_write_that_invalidates_every_replica(stack, get_report):
    get_report(stack, "import", FORMATS_DIRECTORY / "1" / "export.zip")
    initial_keys = dump_model_keys(stack)
    with closing(ModelStore(stack.build_settings())) as store:
        initial_snapshot = store.require_snapshot()
        store.migrate_model()
        snapshot = store.require_snapshot()
        with pytest.raises(ChangelogGapError):
            store.read_changelog(initial_snapshot.position)
        store.migrate_model()
        assert store.require_snapshot() == snapshot
    assert (initial_snapshot.format_version, snapshot.format_version) == (1, FORMAT_VERSION)
    assert snapshot.seed == initial_snapshot.seed
    migrated_keys = dump_model_keys(stack)
    assert [name for name in migrated_keys if migrated_keys[name] != initial_keys[name]] == ["meta"]
    assert b"seed" not in migrated_keys["meta"]


def test_stored_model_supports_duplicates_late_labels_and_undo(
    restored_stack, expected, get_report
):
    stack = create_repairs_topic(restored_stack)
    messages = expected["messages"]
    stack.start_worker(*expected["options"], "--remember", "5200w")
    assert get_report(stack, "status")["format"] == FORMAT_VERSION
    initial_counts = read_counts(stack)
    class_counts = Counter(stack.read_class_counts())
    duplicate_ids = ("good-5", "good-6", "good-7")
    produce_and_wait(stack, [message for message in messages if message["id"] in duplicate_ids])
    assert read_counts(stack) == initial_counts

    produce_and_wait(
        stack, [{"id": "open", "label": "late"}, {"id": "early", "features": {"text": "vpn"}}]
    )
    class_counts.update(["late", "network"])
    assert stack.read_class_counts() == class_counts
    assert read_counts(stack)["counts:value:port", "443\tlate"] == 1

    get_report(stack, "undo", "--labeller", "script", "--yes")
    class_counts.subtract(
        message["label"] for message in messages if message.get("labeller") == "script"
    )
    class_counts[messages[0]["label"]] += 1  # the labeller "script" had replaced this label
    assert stack.read_class_counts() == +class_counts

    # All counts return to zero only if the current tokenizer yields the tokens that were counted.
    get_report(stack, "undo", "--since", "2000-01-01", "--yes")
    assert stack.read_class_counts() == {}
    assert stack.redis.smembers(stack.get_key("tables")) == set()


def test_status_tells_the_owner_of_an_older_tokenizer_version_how_to_move(stack, get_report):
    create_model(stack, tokenizer_version=1)

    assert get_report(stack, "status")["tokenizer_version"] == 1
    assert "new --model" in " ".join(stack.run_command("status").stdout.split())
