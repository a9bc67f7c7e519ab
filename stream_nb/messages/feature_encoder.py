"""Encodes the features that a Python program passes as JSON, which the tokenizer reads."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np


def is_missing(value: object) -> bool:
    """Return whether `value` is None, or is not equal to itself: NaN, or pandas' NA or NaT."""
    return value is None or str(value == value) != "True"


def _convert_to_builtin(value: object) -> object:
    """Return a JSON-compatible equivalent of a `value` that msgspec cannot encode."""
    if isinstance(value, np.generic | np.ndarray):
        return float(value) if isinstance(value, np.floating) else value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if is_missing(value):
        return None
    if hasattr(value, "isoformat"):  # pandas has its own timestamp types
        return value.isoformat()
    raise TypeError(f"Unsupported feature type {type(value).__name__}. Pass a string or a number.")


# Keys are sorted, because the rounding of a floating-point sum depends on its order.
FEATURE_ENCODER = msgspec.json.Encoder(
    enc_hook=_convert_to_builtin, decimal_format="number", order="deterministic"
)


def encode_features(x: Mapping[Any, Any]) -> bytes:
    if not isinstance(x, Mapping):
        raise TypeError(
            f"x must be a dict of features, such as {{'text': ...}}, got {type(x).__name__}."
        )
    try:
        return FEATURE_ENCODER.encode(x)
    except TypeError:  # River's transformers name some features with tuples or numbers
        return FEATURE_ENCODER.encode({str(name): value for name, value in x.items()})
