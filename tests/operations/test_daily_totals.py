"""Daily totals: what is counted, how long it is kept, and its export."""

import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from stream_nb.quality.counters import Counters
from stream_nb.replication import checkpoint
from tests.replication.harness import NO_OUTPUTS, ReplicaHarness, create_model

COUNTERS = Counters(
    {
        ("predicted", "a"): 5,
        ("abstained", "untrained"): 1,
        ("scored", "a", "a"): 2,
        ("scored", "b", "a"): 1,
        ("scored", "b", ""): 1,
        ("baseline", "majority"): 1,
        ("outcome", "learned"): 4,
    }
)


def commit_counters(harness, monkeypatch, unix_time):
    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(time=lambda: unix_time))
    harness.learn([{"features": {"a": "x"}, "label": "a"}])
    commit = checkpoint.build_checkpoint(
        harness.replica,
        harness.update,
        NO_OUTPUTS,
        offsets={},
        cleanup=checkpoint.LogCleanup(),
        counters=COUNTERS,
    )
    assert harness.replica.store.commit(commit.parent_position, commit.script)
    harness.rebaser.mark_committed(commit)


def test_totals_are_summed_by_day_kept_for_90_days_and_exported(
    stack, run_cli, get_report, monkeypatch, tmp_path
):
    settings = create_model(stack)
    now = time.time()
    for age_days in (400, 90, 89, 0, 1, 0):  # the clocks of two workers may disagree on the day
        commit_counters(ReplicaHarness(settings), monkeypatch, now - age_days * 86400)

    today = datetime.fromtimestamp(now, UTC).date()
    dates = [str(today - timedelta(days=age_days)) for age_days in (89, 1, 0)]
    stored_keys = sorted(stack.redis.scan_iter(stack.get_key("daily:*"), count=10_000))
    assert stored_keys == [stack.get_key(f"daily:{date}") for date in dates]
    days = get_report(stack, "status")["daily"]
    assert [day["date"] for day in days] == dates
    assert days[-1] == {
        "date": dates[-1],
        "served": 12,
        "abstained": 2,
        "scored": 8,
        "correct": 4,
        "accuracy": 0.5,
        "baselines": {"majority": 2, "last-label": 0},
        "classes": {
            "a": {"predicted": 10, "scored": 4, "scored_as": 6, "correct": 4},
            "b": {"predicted": 0, "scored": 4, "scored_as": 0, "correct": 0},
        },
    }
    rows = [line.split() for line in run_cli(stack, "status")[1].splitlines()]
    assert [dates[-1], "12", "16.7%", "8", "50.0%", "25.0%"] in rows
    assert ["a", "1", "100.0%", "100.0%", "66.7%"] in rows

    copy_option = ("--model", f"{stack.model}-copy")
    get_report(stack, "export", tmp_path / "model.zip")
    get_report(stack, "import", tmp_path / "model.zip", *copy_option)
    assert get_report(stack, "status", *copy_option)["daily"] == days
