"""The effect of an edit on stored weights."""

import numpy as np
from msgspec.structs import replace

from stream_nb.model.weights import Weights
from stream_nb.records.edits import EditState
from stream_nb.replication.editing.tables import DroppedFields


def edit_weights(
    serialized: bytes, state: EditState, class_counts: dict[str, int], dropped: DroppedFields
) -> bytes:
    """Return the weights with the current class names, and without the dropped fields.

    A merged class gets the parameters of its member with the largest of `class_counts`.
    """
    weights = Weights.parse(serialized)
    old_names = weights.class_names
    ascending = sorted(range(len(old_names)), key=lambda i: class_counts.get(old_names[i], 0))
    indexes = {state.resolve_class(old_names[index]): index for index in ascending}
    positions = {name: position for position, name in enumerate(indexes, 1)}
    new_positions = np.array([0, *(positions[state.resolve_class(name)] for name in old_names)])
    class_weights = weights.class_weights[list(indexes.values())]
    class_weights["source_position"] = new_positions[class_weights["source_position"]]
    is_own_source = class_weights["source_position"] == np.arange(1, len(indexes) + 1)
    for parameter in ("source_position", "mixing_weight", "votes"):
        class_weights[parameter][is_own_source] = 0

    groups = [i for i, (field, _) in enumerate(weights.groups) if not dropped.is_dropped(field)]
    return replace(
        weights,
        groups=[weights.groups[index] for index in groups],
        class_names=list(indexes),
        group_bytes=weights.group_weights[groups].tobytes(),
        class_bytes=class_weights.tobytes(),
        unseen_rate_bytes=weights.unseen_rates[groups].tobytes(),
    ).serialize()
