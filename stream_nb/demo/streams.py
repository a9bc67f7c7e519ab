"""The messages that the demo produces."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

type DemoMessage = dict[str, Any]
type LabeledRow = tuple[dict[Any, Any], str]

#: The number of events between an event and its label.
LABEL_DELAY = 20

# From J. R. Quinlan, "Induction of Decision Trees", Machine Learning 1 (1986).
_TENNIS_FIELDS = ("outlook", "temperature", "humidity", "wind")
_TENNIS_DAYS = [
    ("Sunny", "Hot", "High", False, "no"),
    ("Sunny", "Hot", "High", True, "no"),
    ("Overcast", "Hot", "High", False, "yes"),
    ("Rain", "Mild", "High", False, "yes"),
    ("Rain", "Cool", "Normal", False, "yes"),
    ("Rain", "Cool", "Normal", True, "no"),
    ("Overcast", "Cool", "Normal", True, "yes"),
    ("Sunny", "Mild", "High", False, "no"),
    ("Sunny", "Cool", "Normal", False, "yes"),
    ("Rain", "Mild", "Normal", False, "yes"),
    ("Sunny", "Mild", "Normal", True, "yes"),
    ("Overcast", "Mild", "High", True, "yes"),
    ("Overcast", "Hot", "Normal", False, "yes"),
    ("Rain", "Mild", "High", True, "no"),
]

TENNIS_EXAMPLES: list[DemoMessage] = [
    {
        "id": f"day-{day_number}",
        "features": dict(zip(_TENNIS_FIELDS, values, strict=True)),
        "label": label,
    }
    for day_number, (*values, label) in enumerate(_TENNIS_DAYS, 1)
]
TENNIS_EVENT: DemoMessage = {
    "id": "today",
    "features": {"outlook": "Sunny", "temperature": "Cool", "humidity": "High", "wind": True},
}


def load_image_segments() -> list[LabeledRow]:
    """Return UCI's Statlog image segments, from the University of Massachusetts Vision Group."""
    # Preloaded, because the worker's lazy import of it would stall the stream.
    import river.drift  # noqa: F401
    from river.datasets import ImageSegments

    return list(ImageSegments())


def generate_messages(rows: Sequence[LabeledRow]) -> Iterator[tuple[int, DemoMessage]]:
    """Yield (row index, message) forever: each row's event, and its label `LABEL_DELAY` later.

    A row's label from the previous epoch is retracted before the row repeats. Otherwise the model
    would be scored on its training data, and the accuracy would be inflated.
    """
    row_order = random.Random(0).sample(range(len(rows)), len(rows))
    delayed_labels: deque[tuple[int, DemoMessage]] = deque()
    for epoch in count(1):
        for row_index in row_order:
            features, label = rows[row_index]
            event_id = f"{epoch}-{row_index}"
            if epoch > 1:
                yield row_index, {"id": f"{epoch - 1}-{row_index}", "retract": True}
            yield row_index, {"id": event_id, "features": features}
            delayed_labels.append((row_index, {"id": event_id, "label": label}))
            if len(delayed_labels) > LABEL_DELAY:
                yield delayed_labels.popleft()
