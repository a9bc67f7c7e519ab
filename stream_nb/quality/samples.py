"""A sample of the counters, whose size does not depend on the number of classes."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from stream_nb.learner.batch import Outcome
from stream_nb.quality.counters import BASELINES, CALIBRATION_BIN_COUNT, Counters

_OUTCOMES = [outcome.name.lower() for outcome in Outcome]
_BINS = [str(index) for index in range(CALIBRATION_BIN_COUNT)]


class CounterSample(Struct, array_like=True, frozen=True):
    """Cumulative totals at one time. The field order is part of the stored format."""

    timestamp: float
    #: The nonzero message counts by outcome, and the dead letter counts by reason.
    outcomes: dict[str, int]
    dead_letters: dict[str, int]
    scored_count: int
    correct_count: int
    #: In the order of `BASELINES`.
    baseline_correct_counts: tuple[int, ...]
    drift_count: int

    @classmethod
    def from_counters(cls, timestamp: float, counters: Counters) -> Self:
        def select_counts(kind: str) -> dict[str, int]:
            return {key[1]: count for key, count in counters.items() if key[0] == kind and count}

        return cls(
            timestamp,
            select_counts("outcome"),
            select_counts("dead_letter"),
            scored_count=sum(counters["bin", name, "scored"] for name in _BINS),
            correct_count=sum(counters["bin", name, "correct"] for name in _BINS),
            baseline_correct_counts=tuple(counters["baseline", name] for name in BASELINES),
            drift_count=counters["drift",],
        )

    @property
    def message_count(self) -> int:
        return sum(self.outcomes.values())


def list_sample_keys(dead_letter_reasons: Iterable[str]) -> list[tuple[str, ...]]:
    """Return the keys of the counters that `CounterSample.from_counters` reads."""
    return [
        *(("outcome", name) for name in _OUTCOMES),
        *(("dead_letter", reason) for reason in dead_letter_reasons),
        *(("bin", name, kind) for name in _BINS for kind in ("scored", "correct")),
        *(("baseline", name) for name in BASELINES),
        ("drift",),
    ]
