"""Label Kafka events as they happen, and learn from every label exactly once."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stream_nb.estimator import NaiveBayes
    from stream_nb.serving.live_model import LiveModel

__all__ = ["LiveModel", "NaiveBayes"]


def __getattr__(name: str) -> object:
    """Import the classes lazily: River and numba take seconds, and most commands need neither."""
    if name == "NaiveBayes":
        from stream_nb.estimator import NaiveBayes

        return NaiveBayes
    if name == "LiveModel":
        from stream_nb.serving.live_model import LiveModel

        return LiveModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
