"""Cold segments on a real Redis."""

import random
import time
from compression import zstd
from dataclasses import replace

import pytest
import redis

from stream_nb.operations.export import export_model, import_model
from stream_nb.records.segments import EVENT_LOG, LABEL_LOG, LogCleanup
from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import find_records
from tests.learner.streams import make_event, make_label
from tests.replication.harness import ReplicaHarness, create_model

REMEMBER_SIZE = 2**19
EVENT_COUNT = 1500
EVENT_IDS = [f"e{index}" for index in range(EVENT_COUNT)]


def commit_with_cleanup(harness, messages):
    records = harness.replica.records
    expired_segments = records.find_expired_segments(time.time())
    cleanup = LogCleanup(expired_segments, cold_segments=records.find_cold_segments())
    harness.learn(messages).commit(cleanup=cleanup)


def make_long_event(event_id):
    return make_event(event_id, f"secret-{event_id}-{'padding ' * 22}")


def read_stored_events(stack):
    """Return the bytes of the event log, read without the product's code."""
    client = redis.Redis.from_url(stack.redis_url)
    chunks = [client.get(key) for key in client.keys(stack.get_key("ids:events:*"))]
    for key in client.keys(stack.get_key("blocks:events:*")):
        frames = sorted(client.hgetall(key).items(), key=lambda item: int(item[0]))
        chunks += [zstd.decompress(frame) for _, frame in frames]
    return b"".join(chunks)


@pytest.fixture
def harness(stack):
    """A model whose events exceed the event log's limit unless they are compressed."""
    harness = ReplicaHarness(create_model(stack, remember_size=REMEMBER_SIZE))
    for start in range(0, EVENT_COUNT, 100):
        commit_with_cleanup(harness, list(map(make_long_event, EVENT_IDS[start : start + 100])))
    assert harness.replica.records.watermarks.end_positions[EVENT_LOG] > REMEMBER_SIZE / 2
    return harness


def test_compressed_events_are_labeled_and_their_bytes_are_erased(stack, harness):
    labeled_ids = random.Random(1).sample(EVENT_IDS, 500)

    harness.learn([make_label(event_id, "yes") for event_id in labeled_ids]).commit()

    assert stack.read_class_counts() == {"yes": 500}
    stored_events = read_stored_events(stack)
    stored_ids = {id for id in EVENT_IDS if f"secret-{id}-".encode() in stored_events}
    assert stored_ids == set(EVENT_IDS) - set(labeled_ids)
    assert find_records(harness.replica.store, EVENT_IDS).keys() == set(EVENT_IDS)


def test_export_and_import_keep_compressed_segments(stack, harness, tmp_path):
    settings = harness.replica.settings
    copy_settings = replace(settings, model=f"{stack.model}-copy")

    export_model(settings, tmp_path / "model.zip")
    import_model(copy_settings, tmp_path / "model.zip")

    records = find_records(ModelStore(copy_settings), EVENT_IDS)
    assert len(records) == EVENT_COUNT
    assert records == find_records(harness.replica.store, EVENT_IDS)
    assert stack.redis.keys(f"stream-nb:{{{copy_settings.model}}}:blocks:*")


def test_eviction_deletes_the_blocks(stack, harness):
    segments = list(harness.replica.records.segments[EVENT_LOG].values())
    assert stack.redis.keys(stack.get_key("blocks:*"))

    harness.learn([make_label("other", "yes")]).commit(cleanup=LogCleanup(segments))

    assert read_stored_events(stack) == b""


def test_segments_count_the_labels_that_still_wait(stack):
    harness = ReplicaHarness(create_model(stack))
    harness.learn([make_label(f"e{index}", "yes") for index in range(5)]).commit()
    harness.learn([make_event("e0", "x"), make_label("e1", "no")]).commit()

    [segment] = harness.replica.records.segments[LABEL_LOG].values()
    assert segment.waiting_count == 4
