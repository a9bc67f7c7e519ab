"""The model's output: scores, evidence and explanations. Loads no numba."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

ABSTENTION_REASONS = (None, "untrained", "no-evidence", "low-confidence", "novel")
ANSWERED, UNTRAINED, NO_EVIDENCE, LOW_CONFIDENCE, NOVEL = range(len(ABSTENTION_REASONS))

#: An event with a higher novelty is counted as novel, and is a candidate for review.
NOVELTY_THRESHOLD = 0.3

#: The result of one step.
PREDICTION_DTYPE = np.dtype(
    [
        # The probability of `predicted_class`, or 0 if the model is untrained.
        ("confidence", "f8"),
        # From 0 to 1: see novelty.py.
        ("novelty", "f8"),
        # The probability of the step's `class_index`; 0 if that is NONE or the class is new.
        ("true_class_probability", "f8"),
        # The number of training examples in the model before the step.
        ("example_count", "i8"),
        # The class with the largest probability * cost, or NONE. An abstention has one too.
        ("predicted_class", "i4"),
        # From 0 to 96: see calibration.py.
        ("temperature_level", "i2"),
        # An index into ABSTENTION_REASONS.
        ("abstention", "i1"),
    ],
    align=True,
)


class Evidence(Struct):
    """One token's contribution to a prediction."""

    field: str
    #: The token's display form: a value, a word, two words, or a range such as `32 to 40`.
    token: str
    #: Log odds of the predicted class against the most probable other. Negative if it favors that.
    weight: float


class EvidenceColumns(NamedTuple):
    """The `settings.explain` strongest pieces of evidence of some steps, strongest first."""

    #: The `field` and `token` of each distinct token.
    descriptions: list[tuple[str, str]]
    #: [row, rank] indexes into `descriptions`, padded with -1.
    description_indexes: NDArray[np.int64]
    #: [row, rank].
    weights: NDArray[np.float64]


@dataclass(slots=True)
class Scores:
    """One row for each step. UNLEARN and RESTORE are not scored, so their rows have no class."""

    #: [step, rank] class indexes, most probable first, padded with NONE. Abstentions have them too.
    classes: NDArray[np.int32]
    #: [step, rank], padded with 0.
    probabilities: NDArray[np.float64]
    #: PREDICTION_DTYPE by step.
    predictions: NDArray[np.void]
    #: Returns the evidence of the given steps. Only PREDICT steps have any.
    collect_evidence: Callable[[NDArray[np.int64]], EvidenceColumns]

    @property
    def abstentions(self) -> NDArray[np.int8]:
        return self.predictions["abstention"]

    @property
    def example_counts(self) -> NDArray[np.int64]:
        return self.predictions["example_count"]

    @property
    def true_class_probabilities(self) -> NDArray[np.float64]:
        return self.predictions["true_class_probability"]

    def get_evidence(self, step: int) -> list[Evidence]:
        descriptions, indexes, weights = self.collect_evidence(np.array([step]))
        return [
            Evidence(descriptions[index][0], descriptions[index][1], weight)
            for index, weight in zip(indexes[0].tolist(), weights[0].tolist(), strict=True)
            if index >= 0
        ]

    def __len__(self) -> int:
        return len(self.predictions)


class Explanation(Struct):
    """A prediction decomposed by field and token. Each dict has every class, most probable first.

    A class's score is its prior plus its evidence from each field, in natural logarithms, and the
    probabilities are the softmax of the scores. With `--alpha 0`, an impossible class has -inf.
    """

    prior: dict[str, float]
    #: Only the fields that have a known token.
    fields: dict[str, dict[str, float]]
    scores: dict[str, float]
    probabilities: dict[str, float]
    #: Every known token, strongest first.
    evidence: list[Evidence]
    #: The reason for which the model would abstain, or None.
    reason: str | None
    #: The number of training examples in the model.
    learned: int
    #: The class with the largest probability * cost, even if the model would abstain.
    prediction: str | None = None
    #: From 0 to 1: how much of the event the model has never seen.
    novelty: float = 0.0
