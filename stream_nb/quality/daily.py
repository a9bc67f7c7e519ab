"""Daily quality totals: the part of a commit's counters that is also summed by UTC day.

The keys are part of the stored format. They are those of `Counters`, except that the confusion
matrix is reduced to `("scored", class)`, `("scored_as", class)` and `("correct", class)`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from stream_nb.quality.counters import BASELINES, Counters

_UNCHANGED_KINDS = ("predicted", "abstained", "baseline")
_CLASS_KINDS = ("predicted", "scored", "scored_as", "correct")


@dataclass
class ClassTotals:
    #: Published predictions of the class.
    predicted: int
    #: Scored labels whose true class it is, whose predicted class it is, and both.
    scored: int
    scored_as: int
    correct: int


@dataclass
class DailyTotals:
    #: The UTC day of the commits, in ISO 8601.
    date: str
    #: Published predictions, abstentions included.
    served: int
    abstained: int
    scored: int
    correct: int
    #: None without a scored label.
    accuracy: float | None
    #: The number of scored labels that each baseline predicted correctly.
    baselines: dict[str, int]
    classes: dict[str, ClassTotals]

    @classmethod
    def from_counters(cls, date: str, daily_counters: Counters) -> Self:
        totals = Counters()
        for key, count in daily_counters.items():
            totals[key[:1]] += count
        class_names = sorted({key[1] for key in daily_counters if key[0] in _CLASS_KINDS})
        return cls(
            date,
            served=totals["predicted",] + totals["abstained",],
            abstained=totals["abstained",],
            scored=totals["scored",],
            correct=totals["correct",],
            accuracy=totals["correct",] / totals["scored",] if totals["scored",] else None,
            baselines={name: daily_counters["baseline", name] for name in BASELINES},
            classes={
                name: ClassTotals(*(daily_counters[kind, name] for kind in _CLASS_KINDS))
                for name in class_names
            },
        )


def select_daily_counters(counters: Counters) -> Counters:
    """Return the nonzero daily counters of a commit's `counters`."""
    daily_counters = Counters()
    for key, count in counters.items():
        if key[0] in _UNCHANGED_KINDS:
            daily_counters[key] += count
        elif key[0] == "scored":
            _, true_class, predicted_class = key
            daily_counters["scored", true_class] += count
            if predicted_class:
                daily_counters["scored_as", predicted_class] += count
            if predicted_class == true_class:
                daily_counters["correct", true_class] += count
    return +daily_counters


def sum_class_totals(days: Iterable[DailyTotals]) -> dict[str, ClassTotals]:
    """Return each class's totals over `days`."""
    sums: dict[str, ClassTotals] = {}
    for day in days:
        for name, totals in day.classes.items():
            class_sums = sums.setdefault(name, ClassTotals(0, 0, 0, 0))
            class_sums.predicted += totals.predicted
            class_sums.scored += totals.scored
            class_sums.scored_as += totals.scored_as
            class_sums.correct += totals.correct
    return sums
