"""`relabel`, `retire` and `drop-field`: the request, and the state that a model keeps.

Records and Kafka keep old class names, which are mapped whenever they are read. That is exact
because classes only ever merge: an old name never comes to stand for another class.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import msgspec
from msgspec import Struct, structs

from stream_nb.records.schema import LabelVersion, Record, Repair
from stream_nb.settings import FieldKind, Settings

#: The field of the `meta` hash that stores an `EditState`.
EDITS_FIELD = "edits"

#: The current name of a class, by each of its old names.
type ClassAliases = Mapping[str, str]


class ModelEdit(Struct, frozen=True, omit_defaults=True):
    """A change to a whole model. Applying it a second time has no effect."""

    source_classes: tuple[str, ...] = ()
    target_class: str = ""
    retired_classes: tuple[str, ...] = ()
    restored_classes: tuple[str, ...] = ()
    #: Globs, as in `--field`.
    dropped_fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.source_classes and not self.target_class:
            raise ValueError("source_classes needs a target_class")


class RepairMessage(Repair, omit_defaults=True):
    """Any message of the repairs topic. One with an `edit` has no targets."""

    edit: ModelEdit | None = None


class EditState(Struct, frozen=True, omit_defaults=True):
    """The combined effect of all the edits that a model has applied."""

    #: No value is also a key.
    class_aliases: dict[str, str] = {}
    retired_classes: tuple[str, ...] = ()
    dropped_fields: tuple[str, ...] = ()

    @classmethod
    def from_meta(cls, meta: Mapping[str, str]) -> Self:
        return msgspec.json.decode(meta.get(EDITS_FIELD, "{}"), type=cls)

    @property
    def field_rules(self) -> tuple[tuple[str, FieldKind], ...]:
        """The rules that ignore each dropped field, and the fields nested in it."""
        return tuple(
            (glob, "ignore") for name in self.dropped_fields for glob in (name, f"{name}.*")
        )

    def resolve_class(self, name: str) -> str:
        return self.class_aliases.get(name, name)

    def apply_edit(self, edit: ModelEdit) -> Self:
        """Return the state after `edit`.

        >>> state = EditState().apply_edit(ModelEdit(("a", "b"), "c"))
        >>> state.apply_edit(ModelEdit(("c",), "a")).class_aliases
        {'b': 'a', 'c': 'a'}
        """
        sources = [name for name in edit.source_classes if name not in self.class_aliases]
        target = self.resolve_class(edit.target_class)
        if target in sources:  # a class may take one of its old names back
            target = edit.target_class
        renames = dict.fromkeys(sources, target)
        aliases = {
            old_name: renames.get(name, name)
            for old_name, name in (self.class_aliases | renames).items()
            if old_name != target
        }
        retired = {name for name in self.retired_classes if name not in aliases}
        retired |= {aliases.get(name, name) for name in edit.retired_classes}
        retired -= {aliases.get(name, name) for name in edit.restored_classes}
        dropped_fields = tuple(dict.fromkeys(self.dropped_fields + edit.dropped_fields))
        return type(self)(aliases, tuple(sorted(retired)), dropped_fields)

    def apply_to_settings(self, settings: Settings) -> Settings:
        """Return `settings` with this state, and with current class names in its options."""
        classes = [self.resolve_class(name) for name in settings.classes]
        classes += [old_name for old_name, name in self.class_aliases.items() if name in classes]
        return replace(
            settings,
            fields=settings.fields + self.field_rules,
            class_aliases=tuple(self.class_aliases.items()),
            retired_classes=self.retired_classes,
            classes=tuple(dict.fromkeys(classes)),
            costs=self._rename_options(settings.costs),
            class_min_confidences=self._rename_options(settings.class_min_confidences),
        )

    def _rename_options(
        self, options: tuple[tuple[str, float], ...]
    ) -> tuple[tuple[str, float], ...]:
        """A value for the current name takes precedence, and then the largest one."""
        ascending = sorted(dict(options).items(), key=lambda option: option[1])
        inherited = {self.resolve_class(name): value for name, value in ascending}
        explicit = {name: value for name, value in options if name not in self.class_aliases}
        return tuple((inherited | explicit).items())


def rename_versions(
    versions: tuple[LabelVersion, ...], aliases: ClassAliases
) -> tuple[LabelVersion, ...]:
    return tuple(
        structs.replace(version, label=_rename_class(version.label, aliases))
        for version in versions
    )


def rename_classes(records: list[Record], aliases: ClassAliases) -> list[Record]:
    """Give newly parsed `records` the current class names, in place, and return them."""
    for record in records if aliases else ():
        record.label = _rename_class(record.label, aliases)
        record.predicted_class = _rename_class(record.predicted_class, aliases)
        negative_class = _rename_class(record.negative_class, aliases)
        # The mistake balances of an example cancel once its two classes are merged.
        record.negative_class = None if negative_class == record.label else negative_class
        if record.label_history:
            record.label_history = rename_versions(record.label_history, aliases)
    return records


def _rename_class(name: str | None, aliases: ClassAliases) -> str | None:
    return None if name is None else aliases.get(name, name)
