"""The model's input: an array of steps that the kernel executes in order. Loads no numba."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

#: The null value of a class index, a step index or any other index.
NONE = -1

#: Training examples in the recent window. `Model.restore_window` needs this many to fill it.
RECENT_WINDOW_SIZE = 32


class Action(IntEnum):
    """The operation of one step. The actions up to LEARN_LATE score their row."""

    PREDICT = 0
    #: Score the row, train the weights, then count its tokens.
    LEARN = 1
    #: As LEARN, but the weights are trained without the recent window.
    LEARN_LATE = 2
    #: Subtract exactly the counts that a training example added. The weights do not change.
    UNLEARN = 3
    #: The inverse of UNLEARN: count the example again, without scoring or training.
    RESTORE = 4


STEP_DTYPE = np.dtype(
    [
        ("action", "i1"),
        # The features, as a row of the `TokenizedRows` that are run with these steps.
        ("row", "i4"),
        # The true class, or NONE.
        ("class_index", "i4"),
        # The class that the example counted against, or NONE. LEARN and LEARN_LATE write it in
        # place; UNLEARN and RESTORE must be passed the same value.
        ("negative_class", "i4"),
        # An earlier step of the same array, or NONE. UNLEARN and RESTORE copy its
        # `negative_class`. For LEARN_LATE it is the PREDICT step that served the example's event.
        ("source_step", "i4"),
        # For LEARN_LATE, a prediction that an earlier run served: its class or NONE, its
        # confidence and its temperature level. The model calibrates on the served prediction.
        ("served_class", "i4"),
        ("served_confidence", "f4"),
        ("served_level", "i4"),
        # Identifies the example, so that UNLEARN finds it in the recent window.
        ("example_id", "u8"),
    ],
    align=True,
)

type Steps = NDArray[np.void]


def make_steps(
    actions: ArrayLike,
    rows: ArrayLike,
    class_indexes: ArrayLike = NONE,
    example_ids: ArrayLike = 0,
) -> Steps:
    """Return one step for each of `rows`. Any other argument may be a scalar.

    >>> make_steps(Action.PREDICT, [0, 1])["class_index"].tolist()
    [-1, -1]
    """
    steps = np.zeros(np.size(rows), STEP_DTYPE)
    steps["action"] = actions
    steps["row"] = rows
    steps["class_index"] = class_indexes
    steps["negative_class"] = NONE
    steps["source_step"] = NONE
    steps["served_class"] = NONE
    steps["example_id"] = example_ids
    return steps
