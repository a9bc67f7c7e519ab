"""Handles labels that differ only in case, whitespace or a trailing period."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from stream_nb.errors import UsageError

# Bounds memory use if the wrong column is selected as the label.
_MAX_DISTINCT_LABELS = 100_000
_INTEGRAL_FLOAT_PATTERN = re.compile(r"-?\d+\.0")


class LabelVariantResolver:
    """Maps the variants of a label to the one in `class_names`, or else to the most frequent one.

    That applies only if `merges_variants` is set, as it is for tables, whose labels people type.
    JSON is written by programs and is read as a worker reads it, so its variants only get a note.
    """

    def __init__(
        self, class_names: Sequence[str], notes: list[str], *, merges_variants: bool
    ) -> None:
        self._class_names = class_names
        self._notes = notes
        self._merges_variants = merges_variants
        self._canonical_labels = {_fold_label(name): name for name in class_names}
        self._resolved_labels = {name: name for name in class_names}

    def resolve_labels(self, labels: list[str | None], line_numbers: list[int]) -> list[str | None]:
        """Return `labels` with variants replaced. Raise UsageError if a variant is ambiguous."""
        if len(self._resolved_labels) > _MAX_DISTINCT_LABELS:
            return labels
        label_counts = Counter(filter(None, labels))
        if self._merges_variants and not self._resolved_labels:
            self._note_integral_floats(list(label_counts))
        for label, _ in label_counts.most_common():
            if label not in self._resolved_labels:
                canonical_label = self._canonical_labels.setdefault(_fold_label(label), label)
                self._resolved_labels[label] = (
                    label
                    if label == canonical_label
                    else self._resolve_variant(
                        label, canonical_label, line_numbers[labels.index(label)]
                    )
                )
        if all(self._resolved_labels[label] == label for label in label_counts):
            return labels
        return [label and self._resolved_labels[label] for label in labels]

    def _note_integral_floats(self, labels: list[str]) -> None:
        """Data frames write integer labels as floats if any label is missing."""
        if labels and all(map(_INTEGRAL_FLOAT_PATTERN.fullmatch, labels)):
            self._notes.append(
                f"a table's labels are text: {labels[0]!r} is not the class {labels[0][:-2]!r} "
                "that a JSON number gives"
            )

    def _resolve_variant(self, label: str, canonical_label: str, line_number: int) -> str:
        subject = f"line {line_number}: the labels {label!r} and {canonical_label!r}"
        if not self._merges_variants:
            self._notes.append(f"{subject} are similar, but are read as two classes")
            return label
        # Single characters, such as a and A, are often distinct classes.
        if len(label) == 1 and canonical_label not in self._class_names:
            raise UsageError(
                f"{subject} differ only in letter case: list the intended classes with --classes"
            )
        self._notes.append(
            f"line {line_number}: the label {label!r} is read as {canonical_label!r}"
        )
        return canonical_label


def _fold_label(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().removesuffix(".").split())
