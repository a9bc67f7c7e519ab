"""The history of the counters: ring buffers in one hash, which workers write outside commits.

Each span has a ring of samples for charts, and a short ring of snapshots of all counters. Both hold
cumulative totals, so any worker may write a slot, and a missed write loses no count.
"""

import time
from compression import zstd
from typing import NamedTuple

import msgspec

from stream_nb.messages.dead_letters import REASON_CODES
from stream_nb.quality.counters import Counters
from stream_nb.quality.samples import CounterSample, list_sample_keys
from stream_nb.store.client import ModelStore
from stream_nb.store.connection import translate_errors

#: The durations that the history covers, in seconds.
SPANS = (300, 3600, 86_400)
SAMPLES_PER_SPAN = 150
_SNAPSHOTS_PER_SPAN = 5
#: The counters of many classes are large, so snapshots are limited to this share of a core.
_MAX_SNAPSHOT_CPU_SHARE = 0.001

_SAMPLE_KEYS = list_sample_keys(REASON_CODES)
_SAMPLE_FIELDS = [msgspec.json.encode(key) for key in _SAMPLE_KEYS]
_sample_decoder = msgspec.json.Decoder(CounterSample)


class _Ring(NamedTuple):
    """The field `KIND:SPAN:SLOT` holds a value, and `KIND:SPAN:SLOT:time` its Unix time."""

    kind: str
    span: int
    interval_count: int

    def get_field(self, timestamp: float) -> str:
        interval_index = int(timestamp * self.interval_count / self.span)
        return f"{self.kind}:{self.span}:{interval_index % (self.interval_count + 1)}"

    def list_fields(self) -> list[str]:
        return [f"{self.kind}:{self.span}:{slot}" for slot in range(self.interval_count + 1)]


_SAMPLE_RINGS = {span: _Ring("sample", span, SAMPLES_PER_SPAN) for span in SPANS}
_SNAPSHOT_RINGS = [_Ring("snapshot", span, _SNAPSHOTS_PER_SPAN) for span in SPANS]


class CounterSnapshot(NamedTuple):
    timestamp: float
    counters: Counters


class HistoryWriter:
    """Fills the current slot of each ring, unless a worker has done so. Not thread-safe."""

    def __init__(self) -> None:
        self._next_snapshot_at = 0.0

    def write_due_slots(self, store: ModelStore, now: float) -> None:
        rings = list(_SAMPLE_RINGS.values())
        if now >= self._next_snapshot_at:
            rings += _SNAPSHOT_RINGS
        written_times = _read_fields(store, [f"{ring.get_field(now)}:time" for ring in rings])
        due_rings = [
            ring
            for ring, written_at in zip(rings, written_times, strict=True)
            if written_at is None or abs(now - float(written_at)) > ring.span / 2
        ]
        if fields := [ring.get_field(now) for ring in due_rings if ring.kind == "sample"]:
            _write_sample(store, fields, now)
        if fields := [ring.get_field(now) for ring in due_rings if ring.kind == "snapshot"]:
            initial_seconds = time.thread_time()
            with translate_errors():
                counter_fields = store.redis.hgetall(store.keys.counters)
            _write_fields(store, fields, zstd.compress(msgspec.msgpack.encode(counter_fields)), now)
            cpu_seconds = time.thread_time() - initial_seconds
            self._next_snapshot_at = now + cpu_seconds / _MAX_SNAPSHOT_CPU_SHARE


def write_final_sample(store: ModelStore, now: float) -> None:
    """Write each ring's next slot, so that a worker's last messages do not fall into a gap."""
    fields = [ring.get_field(now + span / SAMPLES_PER_SPAN) for span, ring in _SAMPLE_RINGS.items()]
    _write_sample(store, fields, now)


def read_current_sample(store: ModelStore, now: float) -> CounterSample:
    with translate_errors():
        counts = store.redis.hmget(store.keys.counters, _SAMPLE_FIELDS)
    counters = {key: int(count) for key, count in zip(_SAMPLE_KEYS, counts, strict=True) if count}
    return CounterSample.from_counters(now, Counters(counters))


def read_samples(store: ModelStore, span: int, now: float) -> list[CounterSample]:
    """Return the stored samples of the `span` seconds before `now`, oldest first."""
    values = filter(None, _read_fields(store, _SAMPLE_RINGS[span].list_fields()))
    samples = map(_sample_decoder.decode, values)
    return sorted(
        (sample for sample in samples if now - span <= sample.timestamp < now),
        key=lambda sample: sample.timestamp,
    )


def read_first_snapshot(store: ModelStore, start_time: float) -> CounterSnapshot | None:
    """Return the oldest snapshot since `start_time`, or else the newest one before it, if any."""
    fields = [field for ring in _SNAPSHOT_RINGS for field in ring.list_fields()]
    times = _read_fields(store, [f"{field}:time" for field in fields])
    slots = [(float(text), field) for text, field in zip(times, fields, strict=True) if text]
    if not slots:
        return None
    _, field = min(slots, key=lambda slot: (slot[0] < start_time, abs(slot[0] - start_time)))
    timestamp, frame = _read_fields(store, [f"{field}:time", field])
    if timestamp is None or frame is None:
        return None
    counts = msgspec.msgpack.decode(zstd.decompress(frame))
    counters = {tuple(msgspec.json.decode(name)): int(count) for name, count in counts.items()}
    return CounterSnapshot(float(timestamp), Counters(counters))


def read_last_message_time(store: ModelStore) -> float | None:
    """Return the Unix time of the last commit that had a message. Format 1 does not store it."""
    with translate_errors():
        text = store.redis.hget(store.keys.meta, "message_at")
    return None if text is None else float(text)


def _write_sample(store: ModelStore, fields: list[str], now: float) -> None:
    _write_fields(store, fields, msgspec.json.encode(read_current_sample(store, now)), now)


def _write_fields(store: ModelStore, fields: list[str], value: bytes, now: float) -> None:
    times = {f"{field}:time": repr(now).encode() for field in fields}
    with translate_errors():
        store.redis.hset(store.keys.history, mapping=dict.fromkeys(fields, value) | times)


def _read_fields(store: ModelStore, fields: list[str]) -> list[bytes | None]:
    with translate_errors():
        return list(store.redis.hmget(store.keys.history, fields))
