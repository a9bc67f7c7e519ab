"""The values that the panels display, compared with independently computed ones."""

from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import pytest

from stream_nb.operations.table import FrequencyTable, TableReport
from stream_nb.quality.counters import Counters
from stream_nb.quality.samples import CounterSample
from stream_nb.records.segments import EVENT_LOG, LogWatermarks, RecordLogDelta, Segment
from stream_nb.settings import Settings
from stream_nb.store import history
from stream_nb.store.client import ModelStore
from stream_nb.store.record_times import RecordTimes, build_time_marks
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.web import data_access
from stream_nb.web.counts import find_top_tokens
from stream_nb.web.history import build_chart_points, compute_message_rate
from stream_nb.web.summaries import summarize_quality


def make_counters(correct_count, incorrect_count=0, drift_count=0):
    label_count = correct_count + incorrect_count
    return Counters(
        {
            ("outcome", "learned"): label_count,
            ("scored", "a", "a"): correct_count,
            ("scored", "a", "b"): incorrect_count,
            ("baseline", "majority"): label_count // 4,
            ("drift",): drift_count,
        }
    )


def make_sample(timestamp, correct_count, incorrect_count=0, drift_count=0):
    counters = make_counters(correct_count, incorrect_count, drift_count)
    counters["bin", "9", "scored"] = correct_count + incorrect_count
    counters["bin", "9", "correct"] = correct_count
    return CounterSample.from_counters(timestamp, counters)


def test_chart_point_has_the_rates_and_accuracy_since_the_previous_sample():
    samples = [make_sample(0, 5000), make_sample(2, 5400), make_sample(6, 5500, 300, drift_count=1)]

    first, second = build_chart_points({300: samples})

    assert (first["messages"], first["accuracy"], first["drift"]) == (200, 1, False)
    assert (second["messages"], second["accuracy"], second["drift"]) == (100, 0.25, True)
    assert second["majority"] == 0.25
    assert compute_message_rate(samples[:2], samples[2]) == {"value": 800 / 6, "seconds": 6}


def test_accuracy_of_few_labels_is_averaged_with_earlier_labels_and_ends_after_the_last():
    idle_samples = [make_sample(timestamp, 399, 1) for timestamp in range(4, 60, 2)]

    points = build_chart_points({300: [make_sample(0, 0), make_sample(2, 399), *idle_samples]})

    assert points[1]["accuracy"] == 399 / 400
    assert "accuracy" not in points[-1]


@pytest.mark.parametrize("later_sample", [make_sample(60, 20), make_sample(2, 9)])
def test_missing_samples_or_a_redis_rollback_leave_a_gap(later_sample):
    points = build_chart_points({300: [make_sample(0, 10), later_sample]})

    assert points == [{"time": later_sample.timestamp}]


def test_stored_history_is_bounded_and_covers_each_span(start_redis, cleanup):
    store = cleanup.enter_context(closing(ModelStore(Settings(redis=start_redis().url))))
    now = 2 * 86_400
    timestamps = [*range(0, now - 3600, 288), *range(now - 3600, now, 20)]
    for timestamp in timestamps:
        store.redis.hset(store.keys.counters, '["outcome","learned"]', 3 * timestamp)
        history.HistoryWriter().write_due_slots(store, timestamp)

    assert store.redis.hlen(store.keys.history) <= 2 * 3 * (151 + 6)
    for span in (3600, 86_400):
        points = build_chart_points({span: history.read_samples(store, span, now)})
        snapshot = history.read_first_snapshot(store, now - span)
        assert 0.9 * span < points[-1]["time"] - points[0]["time"] <= span
        assert {point["messages"] for point in points} == {3}
        assert 0.8 * span <= now - snapshot.timestamp <= span
        assert snapshot.counters["outcome", "learned"] == 3 * snapshot.timestamp


def test_record_time_is_that_of_its_commit_or_unknown_without_its_mark(start_redis, cleanup):
    store = cleanup.enter_context(closing(ModelStore(Settings(redis=start_redis().url))))
    states = [
        Segment(EVENT_LOG, 0, 100.2, written_at, 0, record_count=record_count)
        for record_count, written_at in ((1, 100.2), (2, 100.9), (4, 107.5), (5, 230.0))
    ]
    marks = [
        build_time_marks([{previous.name: previous}], RecordLogDelta(LogWatermarks(), [segment]))
        for previous, segment in pairwise(states)
    ]

    def read_times(stored_marks):
        packed_marks = b"".join(mark["events:0"] for mark in stored_marks)
        store.redis.set(store.keys.get_times_key("events:0"), packed_marks)
        return list(map(RecordTimes(store, states[-1]).get_time, range(5)))

    assert marks[0] == {}
    assert read_times(marks[1:]) == [100, 100, 107, 107, 230]
    assert read_times(marks[2:]) == [None, None, None, None, 230]
    assert read_times([]) == 5 * [None]


def test_quality_counts_a_missing_prediction_as_incorrect_and_weights_bins_by_label_count():
    counters = make_counters(6, 3) + Counters({("scored", "b", ""): 1})
    for bin_name, label_count, correct_count, confidence in (("9", 8, 6, 0.95), ("5", 2, 0, 0.5)):
        counters["bin", bin_name, "scored"] = label_count
        counters["bin", bin_name, "correct"] = correct_count
        counters["bin", bin_name, "confidence"] = round(confidence * label_count * 10_000)

    quality = summarize_quality(counters)

    assert quality["accuracy"] == 0.6
    assert quality["matrix"] == [("a", 9, [6, 3]), ("b", 1, [0, 0])]
    assert quality["calibration_error"] == pytest.approx(0.8 * 0.2 + 0.2 * 0.5)


def test_top_token_is_frequent_in_its_class_and_rare_in_the_others():
    rows = {"the": {"spam": 50, "ham": 500}, "prize": {"spam": 40, "ham": 2}, "zxq": {"spam": 1}}
    table = FrequencyTable("text", TokenType.WORD, rows, {}, 3)

    classes = find_top_tokens(TableReport({"ham": 500, "spam": 100}, [table]))

    tokens = {entry["name"]: [token["token"] for token in entry["tokens"]] for entry in classes}
    assert tokens == {"ham": ["the"], "spam": ["prize", "zxq"]}


def test_cache_reloads_an_expensive_value_rarely_but_ignores_one_slow_load(monkeypatch):
    clock = SimpleNamespace(now=0.0, cpu_seconds=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.cpu_seconds)
    monkeypatch.setattr(data_access, "time", fake_time)

    def load_timestamp():
        clock.cpu_seconds += 1 if clock.now else 60
        return clock.now

    cache = data_access.ThrottledCache(load_timestamp, min_interval=2)
    load_times = set()
    for timestamp in range(700):
        clock.now = timestamp
        load_times.add(cache.get_value())

    assert load_times == {0, 2, 302, 602}
