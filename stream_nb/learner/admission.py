"""Which labels may become classes, under `--classes` and `--max-classes`."""

from stream_nb.errors import InvalidMessageError
from stream_nb.settings import Settings


def is_allowed_class(settings: Settings, label: str) -> bool:
    return not settings.classes or label in settings.classes


def make_rejection_error(settings: Settings, label: str) -> InvalidMessageError:
    """Return the error for a `label` that is not allowed, or that exceeds the class limit."""
    if not is_allowed_class(settings, label):
        return InvalidMessageError("unknown-class", f"the label {label!r} is not among --classes")
    detail = f"the label {label!r} would be class {settings.max_classes + 1}; see --max-classes"
    return InvalidMessageError("too-many-classes", detail)
