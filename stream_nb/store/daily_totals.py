"""Stores the daily totals, in one hash for each UTC day.

The first commit of a day deletes the expired hashes. They have no TTL, because Redis may evict keys
that have one. A day is counted from 1970, and a cursor holds the last one that was written.
"""

import time
from collections.abc import Mapping
from datetime import date, timedelta

import msgspec

from stream_nb.quality.counters import Counters
from stream_nb.quality.daily import DailyTotals
from stream_nb.store.client import ModelStore
from stream_nb.store.commit_script import CommitScriptBuilder
from stream_nb.store.connection import translate_errors

RETENTION_DAYS = 90
_LAST_DAY_CURSOR = "last-day"
_HASH_NAME_PREFIX = "daily:"
_SECONDS_PER_DAY = 86400


def get_day_cursor(daily_counters: Counters, now: float) -> dict[str, int]:
    """Return the cursors to commit with `daily_counters` at the Unix time `now`."""
    return {_LAST_DAY_CURSOR: _get_day(now)} if daily_counters else {}


def list_daily_hashes(cursors: Mapping[str, int]) -> list[str]:
    """Return the names of the hashes that a model with `cursors` may have, oldest first."""
    if _LAST_DAY_CURSOR not in cursors:
        return []
    return [_format_hash_name(day) for day in _get_retained_days(cursors[_LAST_DAY_CURSOR])]


def add_daily_counters(
    script: CommitScriptBuilder, daily_counters: Counters, cursors: Mapping[str, int], now: float
) -> None:
    """Add `daily_counters` to the day of `now`. `cursors` are those of the parent commit."""
    if not daily_counters:
        return
    today = _get_day(now)
    if (last_day := cursors.get(_LAST_DAY_CURSOR, today)) != today:
        retained_days = _get_retained_days(today)
        for day in _get_retained_days(last_day):
            if day not in retained_days:
                script.delete_hash(_format_hash_name(day))
    script.increment_counters(daily_counters, _format_hash_name(today))


def read_daily_totals(store: ModelStore) -> list[DailyTotals]:
    """Return the totals of those of the last `RETENTION_DAYS` days that have any, oldest first."""
    days = _get_retained_days(_get_day(time.time()))
    with translate_errors(), store.redis.pipeline(transaction=False) as pipeline:
        for day in days:
            pipeline.hgetall(store.keys.prefix + _format_hash_name(day))
        hashes = pipeline.execute()
    decode_key = msgspec.json.Decoder(tuple[str, ...]).decode
    return [
        DailyTotals.from_counters(
            _format_day(day), Counters({decode_key(key): int(count) for key, count in items})
        )
        for day, fields in zip(days, hashes, strict=True)
        if (items := fields.items())
    ]


def _get_day(unix_time: float) -> int:
    return int(unix_time // _SECONDS_PER_DAY)


def _get_retained_days(today: int) -> range:
    """The range includes tomorrow, which a worker whose clock is ahead may have written."""
    return range(today - RETENTION_DAYS + 1, today + 2)


def _format_day(day: int) -> str:
    return (date(1970, 1, 1) + timedelta(days=day)).isoformat()


def _format_hash_name(day: int) -> str:
    return _HASH_NAME_PREFIX + _format_day(day)
