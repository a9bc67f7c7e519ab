"""`relabel`, `retire` and `drop-field`: validate an edit, preview it, and submit it."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from difflib import get_close_matches

from stream_nb.errors import FatalError, UsageError
from stream_nb.operations.repairs import RepairState, fetch_validated_progress, submit_edit
from stream_nb.records.edits import EditState, ModelEdit
from stream_nb.records.segments import LABEL_LOG
from stream_nb.settings import Settings, get_field_kind
from stream_nb.store.client import ModelStore
from stream_nb.tokenizer.config import parse_tokenizer_config

#: Bytes of Redis per second. It only sets how long to wait for a worker to rewrite them.
_MIN_REWRITE_RATE = 500_000


@dataclass
class EditReport:
    workers: int | None
    state: RepairState


@dataclass
class RelabelReport(EditReport):
    #: The examples of each class that is renamed or merged.
    classes: dict[str, int]
    to: str
    #: Of the resulting class.
    examples: int
    retired: bool


@dataclass
class RetireReport(EditReport):
    #: The examples of each class that is retired, or restored.
    classes: dict[str, int]
    restore: bool
    #: Every class that is retired afterwards.
    retired: list[str]


@dataclass
class DropFieldReport(EditReport):
    #: The tokens of each field that is removed.
    fields: dict[str, int]
    #: The names that match no field with counts. They are removed from the records all the same.
    unknown: list[str]
    #: The number of records to rewrite.
    ids: int
    #: The time up to which examples were evicted. Their field combinations cannot be recounted.
    forgotten_until: float | None


class EditPlan:
    """A preview of one edit. Nothing changes until `apply` is called."""

    report: EditReport

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        with closing(ModelStore(settings)) as store:
            self._snapshot = store.require_snapshot()
            self._progress = fetch_validated_progress(settings, store)
            self._token_counts = store.read_token_counts()
            self._memory_usage = store.read_memory_usage(self._snapshot) or {}
            self._server_info = store.get_server_info()
        self._edit = ModelEdit()
        self._rewritten_bytes = 0

    def apply(self) -> None:
        """Submit the edit, wait for it, and store the result in `report.state`."""
        extra_timeout = self._rewritten_bytes / _MIN_REWRITE_RATE
        # A replay must not merge classes early, or a correction between them would be a duplicate
        # that a later undo cannot revert. The other edits are best applied as early as possible.
        barrier = self._progress.reached_offsets if self._edit.source_classes else {}
        self.report.state = submit_edit(self._settings, self._edit, barrier, extra_timeout)

    def _set_edit(self, edit: ModelEdit, rewritten_categories: Iterable[str] = ()) -> RepairState:
        """Return the initial state. Raise FatalError if Redis lacks the memory for `edit`."""
        self._edit = edit
        if self._snapshot.edits.apply_edit(edit) == self._snapshot.edits:
            return "nothing-to-do"
        size = sum(self._memory_usage.get(category, 0) for category in rewritten_categories)
        max_memory = self._server_info.get("maxmemory")
        if max_memory and size > (free := max(0, max_memory - self._server_info["used_memory"])):
            raise FatalError(
                f"The edit needs {size:,} bytes of Redis for a temporary copy, and {free:,} are "
                "free. Raise maxmemory."
            )
        self._rewritten_bytes = size
        return "previewed"

    def _get_example_counts(self, names: Iterable[str]) -> dict[str, int]:
        """Return the examples of each of `names`. Raise UsageError if one is not a class."""
        edits = self._snapshot.edits
        known_names = [*edits.class_aliases.values(), *edits.retired_classes]
        class_counts = dict.fromkeys(known_names, 0) | self._snapshot.class_counts
        example_counts = {}
        for name in names:
            if name in edits.class_aliases:
                raise UsageError(
                    f"The class '{name}' is now '{edits.class_aliases[name]}'. Use that name."
                )
            if name not in class_counts:
                matches = get_close_matches(name, class_counts, 1)
                hint = f"Did you mean '{matches[0]}'?" if matches else "See `stream-nb status`."
                raise UsageError(f"The model has no class '{name}'. {hint}")
            example_counts[name] = class_counts[name]
        return example_counts


class RelabelPlan(EditPlan):
    report: RelabelReport

    def __init__(self, settings: Settings, names: Sequence[str], target: str) -> None:
        super().__init__(settings)
        edits = self._snapshot.edits
        if len(target.encode()) > settings.max_name_size:
            raise UsageError(f"--to is longer than {settings.max_name_size} bytes. Shorten it.")
        # A repeated command finds its classes already renamed.
        sources = self._get_example_counts(
            name for name in names if edits.resolve_class(name) != target
        )
        if (current_name := edits.resolve_class(target)) not in (target, *sources):
            raise UsageError(
                f"'{target}' is an old name of '{current_name}', and its labels count as that. "
                f"Pass --to '{current_name}', or another name."
            )
        target_count = self._snapshot.class_counts.get(target, 0)
        inherits_retirement = (
            bool(sources) and not target_count and set(sources) <= set(edits.retired_classes)
        )
        edit = ModelEdit(tuple(sources), target, (target,) if inherits_retirement else ())
        self.report = RelabelReport(
            workers=self._progress.worker_count,
            state=self._set_edit(edit, ["counts"]),
            classes=sources,
            to=target,
            examples=target_count + sum(sources.values()),
            retired=target in edits.apply_edit(edit).retired_classes,
        )


class RetirePlan(EditPlan):
    report: RetireReport

    def __init__(self, settings: Settings, names: Sequence[str], *, is_restore: bool) -> None:
        super().__init__(settings)
        edits = self._snapshot.edits
        classes = {
            name: count
            for name, count in self._get_example_counts(names).items()
            if (name in edits.retired_classes) == is_restore
        }
        edit = ModelEdit(retired_classes=tuple(classes))
        if is_restore:
            edit = ModelEdit(restored_classes=tuple(classes))
        retired = edits.apply_edit(edit).retired_classes
        if edit.retired_classes and len(self._snapshot.class_counts.keys() - retired) < 2:
            raise UsageError(
                "Fewer than two classes would remain, so every prediction would abstain. "
                "Retire fewer classes."
            )
        self.report = RetireReport(
            self._progress.worker_count, self._set_edit(edit), classes, is_restore, list(retired)
        )


class DropFieldPlan(EditPlan):
    report: DropFieldReport

    def __init__(self, settings: Settings, names: Sequence[str]) -> None:
        super().__init__(settings)
        snapshot = self._snapshot
        names = [name for name in dict.fromkeys(names) if name not in snapshot.edits.dropped_fields]
        self.report = DropFieldReport(
            workers=self._progress.worker_count,
            state=self._set_edit(ModelEdit(dropped_fields=tuple(names)), ["counts", "ids"]),
            fields=self._find_fields(names),
            unknown=[name for name in names if not self._find_fields([name])],
            ids=sum(segment.record_count - segment.erased_count for segment in snapshot.segments),
            forgotten_until=snapshot.watermarks.evicted_until[LABEL_LOG] or None,
        )

    def _find_fields(self, names: Sequence[str]) -> dict[str, int]:
        rules = EditState(dropped_fields=tuple(names)).field_rules
        version = parse_tokenizer_config(self._snapshot.tokenizer_config).version
        return {
            field: token_count
            for field, token_count in self._token_counts.items()
            if field and get_field_kind(field, rules, version)
        }
