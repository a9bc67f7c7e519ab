"""The arrays that the kernels work on, and the mapping of field and class names to indexes."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from stream_nb.model.adaptive import (
    FREQUENCY_BIN_COUNT,
    GAIN_GROUP_INDEX,
    INITIAL_GAINS,
    INITIAL_GROUP_WEIGHTS,
    INITIAL_PRIOR_WEIGHTS,
    PRIOR_GROUP_INDEX,
    AdaptiveScorer,
    build_rarity_factors,
)
from stream_nb.model.counts import (
    ALL_EXAMPLES,
    CountTable,
    clear_dirty_entries,
    get_entry_indexes,
    revert_dirty_entries,
)
from stream_nb.model.dense_rows import allocate_cache
from stream_nb.model.dense_scoring import allocate_planes
from stream_nb.model.steps import NONE
from stream_nb.model.vector_state import VectorState
from stream_nb.model.weights import CLASS_WEIGHTS_DTYPE, COMPONENT_NAMES, UNSEEN_RATE_DTYPE, Weights
from stream_nb.model.window import RecentWindow
from stream_nb.native.arrays import Array, ByteArray, Float64Array, Int64Array
from stream_nb.native.intrinsics import PADDING
from stream_nb.settings import Settings
from stream_nb.tokenizer.fields import get_field_key
from stream_nb.tokenizer.token_types import (
    FIELD_PAIRS_NAME,
    TOKEN_TYPE_COUNT,
    TokenType,
    escape_name,
)

#: Increment it whenever `ModelState.dump_layout` changes: an array, a dtype or their meaning.
LAYOUT_VERSION = 4

#: A bin's weights, and their accumulated squared gradients.
_INITIAL_BIN_WEIGHTS = ((1,), (0,))
_TOKEN_TYPE_NAMES = [token_type.external_name for token_type in TokenType]
_TOKEN_TYPE_VALUES = {token_type.external_name: token_type.value for token_type in TokenType}


class ClassTable(NamedTuple):
    """The classes' example counts, and scratch arrays with one element for each class."""

    #: [class, ALL_EXAMPLES or RECENT_EXAMPLES]. A class is active if it has examples.
    example_counts: Int64Array
    #: All class indexes, sorted by class name.
    sorted_indexes: Array
    #: Scratch: starts with the active ones of `sorted_indexes`.
    active_indexes: Array
    #: Scratch, by class index: the results of the current step.
    scores: Float64Array
    probabilities: Float64Array
    #: Scratch, in the order of `active_indexes`.
    exponentials: Float64Array
    sort_keys: Int64Array


class GroupStatistics(NamedTuple):
    """Aggregates of one feature group's counts."""

    #: For each token, the sum and the maximum of its counts over the classes.
    token_totals: Array
    token_max_counts: Array
    #: The sum of the group's counts, by class index.
    class_totals: Array


class ModelState:
    """Owns the model's arrays. Kernels write to their elements; only this class replaces them."""

    def __init__(self, settings: Settings) -> None:
        self._tokenizer_version = settings.tokenizer_version
        self._has_group_totals = settings.scorer == "textbook"
        self.counts = CountTable.create_empty()
        self.window = RecentWindow.create_empty()

        self.class_names: list[str] = []
        self.class_indexes: dict[str, int] = {}
        self._encoded_class_names: tuple[ByteArray, Int64Array] | None = None
        #: By field index. A feature group's index is field index * TOKEN_TYPE_COUNT + token type.
        self.field_names: list[str] = []
        #: By field key. `field_names` has the spelling under which each field is stored.
        self.field_indexes: dict[str, int] = {}
        self._free_field_indexes: list[int] = []
        self.vectors = VectorState(settings.vector_fields, self.class_names)

        self._classes = ClassTable(
            example_counts=np.zeros((0, 2), np.int64),
            sorted_indexes=np.zeros(0, np.uint32),
            active_indexes=np.zeros(0, np.uint32),
            scores=np.zeros(0),
            probabilities=np.zeros(0),
            exponentials=np.zeros(0),
            sort_keys=np.zeros(0, np.int64),
        )
        #: Each class's example count as of the last commit. Its length is the class capacity.
        self._stored_class_counts = np.zeros(0, np.int64)
        no_vectors = np.zeros((0, len(COMPONENT_NAMES)), np.float32)
        self.scorer = AdaptiveScorer(
            group_weights=np.zeros((0, 2, len(COMPONENT_NAMES)), np.float32),
            bin_weights=np.zeros((FREQUENCY_BIN_COUNT, 2, len(COMPONENT_NAMES)), np.float32),
            class_weights=np.zeros(0, CLASS_WEIGHTS_DTYPE),
            log_priors=no_vectors,
            count_scales=no_vectors,
            sums=no_vectors,
            errors=no_vectors,
            gradients=no_vectors,
            bin_gradients=_pad_array(no_vectors, FREQUENCY_BIN_COUNT),
            rarity_factors=no_vectors,
            dense_planes=allocate_planes(0),
            unseen_rates=np.zeros(0, UNSEEN_RATE_DTYPE),
            temperature=np.zeros(2, np.float32),
        )
        self.register_field(FIELD_PAIRS_NAME)
        self._grow_arrays(len(self.scorer.group_weights), 2)
        self.reset_weights()

    @property
    def classes(self) -> ClassTable:
        """The class table, with `sorted_indexes` brought up to date."""
        if len(self._classes.sorted_indexes) < len(self.class_names):
            indexes = [self.class_indexes[name] for name in sorted(self.class_names)]
            self._classes = self._classes._replace(sorted_indexes=np.array(indexes, np.uint32))
        return self._classes

    def register_class(self, name: str) -> int:
        """Return the index of the class `name`, which is assigned on first use."""
        if name not in self.class_indexes:
            self.class_indexes[name] = len(self.class_names)
            self.class_names.append(name)
            self._encoded_class_names = None
            if len(self.class_names) > len(self._stored_class_counts):
                self._grow_arrays(len(self.scorer.group_weights), 2 * len(self.class_names))
        return self.class_indexes[name]

    def encode_class_names(self) -> tuple[ByteArray, Int64Array]:
        """Return the escaped class names, concatenated, and the offsets that delimit them."""
        if self._encoded_class_names is None:
            names = [escape_name(name).encode() for name in self.class_names]
            text = np.frombuffer(bytearray().join([*names, PADDING]), np.uint8)
            self._encoded_class_names = (text, np.cumsum([0, *map(len, names)]))
        return self._encoded_class_names

    def get_class_counts(self) -> dict[str, int]:
        """Return the example count of each class that has examples."""
        counts = self._classes.example_counts[:, ALL_EXAMPLES].tolist()
        return {name: count for name, count in zip(self.class_names, counts, strict=False) if count}

    def get_changed_class_counts(self) -> dict[str, int]:
        """Return the example counts that differ from the stored ones."""
        counts = self._classes.example_counts[:, ALL_EXAMPLES]
        changed_indexes = np.flatnonzero(counts != self._stored_class_counts).tolist()
        return {self.class_names[index]: int(counts[index]) for index in changed_indexes}

    def apply_class_counts(self, class_counts: dict[str, int]) -> None:
        """Replace the stored example counts. Uncommitted differences are added to the new ones."""
        indexes = list(map(self.register_class, class_counts))
        new_counts = np.array(list(class_counts.values()), np.int64)
        differences = new_counts - self._stored_class_counts[indexes]
        self._classes.example_counts[indexes, ALL_EXAMPLES] += differences
        self._stored_class_counts[indexes] = new_counts

    def mark_committed(self) -> None:
        """Treat the current count entries and example counts as the stored ones."""
        clear_dirty_entries(self.counts)
        self.vectors.mark_committed()
        self._stored_class_counts[:] = self._classes.example_counts[:, ALL_EXAMPLES]

    def revert_counts(self) -> None:
        """Set the count entries and the example counts back to the stored ones."""
        revert_dirty_entries(self.counts)
        self.vectors.revert_sums()
        self._classes.example_counts[:, ALL_EXAMPLES] = self._stored_class_counts

    def get_field_key(self, name: str) -> str:
        """Return the key that all spellings of the field `name` share."""
        return get_field_key(name, self._tokenizer_version)

    def get_field_name(self, name: str) -> str:
        """Return the model's spelling of the field `name`, or `name` if it is not registered."""
        index = self.field_indexes.get(self.get_field_key(name))
        return name if index is None else self.field_names[index]

    def register_stored_field(self, name: str) -> int:
        """As `register_field`, and adopt the spelling `name`, under which tables are stored."""
        index = self.register_field(name)
        self.field_names[index] = name
        return index

    def register_field(self, name: str) -> int:
        """Return the index of the field `name`. A new field gets the initial weights."""
        key = self.get_field_key(name)
        if key not in self.field_indexes:
            free_indexes = self._free_field_indexes
            index = free_indexes.pop() if free_indexes else len(self.field_names)
            self.field_indexes[key] = index
            self.field_names[index : index + 1] = [name]
            group_end = (index + 1) * TOKEN_TYPE_COUNT
            if group_end > len(self.scorer.group_weights):
                self._grow_arrays(2 * group_end, len(self._stored_class_counts))
            weights = self.scorer.group_weights[group_end - TOKEN_TYPE_COUNT : group_end]
            weights[:, 0] = INITIAL_GROUP_WEIGHTS
            weights[:, 1] = 0
            self.scorer.unseen_rates[group_end - TOKEN_TYPE_COUNT : group_end] = 0
        return self.field_indexes[key]

    def get_field_indexes(self, names: list[str]) -> Int64Array:
        """Return the index of each of `names`, or NONE for a field that is not registered."""
        keys = map(self.get_field_key, names)
        return np.array([self.field_indexes.get(key, NONE) for key in keys], np.int64)

    def get_field_sizes(self) -> Int64Array:
        """Return the number of known tokens, by field index."""
        sizes: Int64Array = self.counts.group_sizes.reshape(-1, TOKEN_TYPE_COUNT).sum(axis=1)
        return sizes[: len(self.field_names)]

    def release_empty_fields(self) -> None:
        """Free the indexes of fields without tokens for reuse. No entry may be dirty."""
        self._free_field_indexes = (np.flatnonzero(self.get_field_sizes()[1:] == 0) + 1).tolist()
        free_indexes = set(self._free_field_indexes)
        self.field_indexes = {
            key: index for key, index in self.field_indexes.items() if index not in free_indexes
        }

    def get_group_statistics(self) -> dict[str, dict[TokenType, GroupStatistics]]:
        """Return the statistics of each feature group that has counts, by field and token type."""
        headers = self.counts.headers[self.counts.headers["total_count"] > 0]
        headers = headers[headers["group"] >= TOKEN_TYPE_COUNT]  # not the combinations of fields
        headers = headers[np.argsort(headers["group"], kind="stable")]
        groups, group_starts = np.unique(headers["group"], return_index=True)
        headers_by_group = np.split(headers, group_starts[1:])
        statistics: dict[str, dict[TokenType, GroupStatistics]] = {}
        for group, group_headers in zip(groups.tolist(), headers_by_group, strict=False):
            entry_indexes, block_starts = get_entry_indexes(group_headers)
            counts = self.counts.entries["count"][entry_indexes]
            class_indexes = self.counts.entries["class_index"][entry_indexes]
            field_index, token_type = divmod(group, TOKEN_TYPE_COUNT)
            field_statistics = statistics.setdefault(self.field_names[field_index], {})
            field_statistics[TokenType(token_type)] = GroupStatistics(
                token_totals=group_headers["total_count"],
                token_max_counts=np.maximum.reduceat(counts, block_starts),
                class_totals=np.bincount(class_indexes, counts, len(self.class_names)),
            )
        return statistics

    def reset_weights(self) -> None:
        """Set every learned parameter to its initial value."""
        self.scorer.group_weights[:, 0] = INITIAL_GROUP_WEIGHTS
        self.scorer.group_weights[:, 1] = 0
        self.scorer.group_weights[PRIOR_GROUP_INDEX, 0] = INITIAL_PRIOR_WEIGHTS
        self.scorer.group_weights[GAIN_GROUP_INDEX, 0] = INITIAL_GAINS
        self.scorer.bin_weights[:] = _INITIAL_BIN_WEIGHTS
        self.scorer.class_weights[:] = 0
        self.scorer.unseen_rates[:] = 0
        self.scorer.temperature[:] = 0
        self.vectors.reset_weights()

    def dump_weights(self) -> Weights:
        """Return the weights of the active classes, and of the trained groups that have tokens."""
        group_weights = self.scorer.group_weights
        is_in_use = self.counts.group_sizes > 0
        is_in_use[[PRIOR_GROUP_INDEX, GAIN_GROUP_INDEX]] = True
        is_in_use_by_field = is_in_use.reshape(-1, TOKEN_TYPE_COUNT)
        # A field has the weights of its combinations, whose counts are stored under field index 0.
        is_in_use_by_field[1:, TokenType.FIELD_PAIR :] = is_in_use_by_field[1:].any(1)[:, None]
        unseen_rates = self.scorer.unseen_rates
        is_trained = group_weights[:, 1].any(axis=1) | (unseen_rates["token_count"] > 0)
        groups = np.flatnonzero(is_in_use & is_trained)
        group_names = [
            (
                self.field_names[group // TOKEN_TYPE_COUNT],
                _TOKEN_TYPE_NAMES[group % TOKEN_TYPE_COUNT],
            )
            for group in groups.tolist()
        ]
        class_indexes = np.flatnonzero(self._classes.example_counts[:, ALL_EXAMPLES])
        class_names = [self.class_names[index] for index in class_indexes.tolist()]
        # Class indexes are local to this process, so source classes are renumbered.
        stored_positions = np.zeros(len(self.class_names) + 1, np.int32)
        stored_positions[class_indexes + 1] = np.arange(len(class_indexes)) + 1
        class_weights = self.scorer.class_weights[class_indexes]
        class_weights["source_position"] = stored_positions[class_weights["source_position"]]
        class_weights["mixing_weight"][class_weights["source_position"] == 0] = 0
        bin_count = np.flatnonzero(self.scorer.bin_weights[:, 1].any(axis=1)).max(initial=-1) + 1
        return Weights(
            group_names,
            class_names,
            group_weights[groups].tobytes(),
            class_weights.tobytes(),
            unseen_rates[groups].tobytes(),
            self.scorer.bin_weights[:bin_count].tobytes(),
            tuple(self.scorer.temperature.tolist()),
            self.vectors.dump_weights(),
        )

    def load_weights(self, weights: Weights) -> None:
        """Overwrite the weights of the feature groups and classes that `weights` names."""
        groups = [
            self.register_field(field) * TOKEN_TYPE_COUNT + _TOKEN_TYPE_VALUES[token_type]
            for field, token_type in weights.groups
        ]
        class_indexes = [self.register_class(name) for name in weights.class_names]
        local_positions = np.array([NONE, *class_indexes]) + 1
        class_weights = weights.class_weights.copy()
        class_weights["source_position"] = local_positions[class_weights["source_position"]]
        self.scorer.group_weights[groups] = weights.group_weights
        self.scorer.class_weights[class_indexes] = class_weights
        self.scorer.bin_weights[:] = _INITIAL_BIN_WEIGHTS
        self.scorer.bin_weights[: len(weights.bin_weights)] = weights.bin_weights
        self.scorer.unseen_rates[groups] = weights.unseen_rates
        self.scorer.temperature[:] = weights.temperature
        self.vectors.load_weights(weights.vector_weights)

    def dump_layout(self) -> dict[str, Any]:
        """Return the arrays and the field indexes as built-in and NumPy objects, not copied."""
        return {
            "counts": _reset_dense_rows(self.counts, 0)._asdict(),
            "window": self.window._asdict(),
            "scorer": self.scorer._asdict(),
            "classes": self._classes._asdict(),
            "stored_class_counts": self._stored_class_counts,
            "field_names": self.field_names,
            "field_indexes": self.field_indexes,
            "free_field_indexes": self._free_field_indexes,
            "vectors": self.vectors.dump_layout(),
        }

    def load_layout(self, layout: dict[str, Any]) -> None:
        """Load a copy of `dump_layout`'s result. The same classes must already be registered."""
        layout = deepcopy(layout)
        class_capacity = len(layout["stored_class_counts"])
        self.counts = _reset_dense_rows(CountTable(**layout["counts"]), class_capacity)
        self.window = RecentWindow(**layout["window"])
        self.scorer = AdaptiveScorer(**layout["scorer"])
        self._classes = ClassTable(**layout["classes"])
        self._stored_class_counts = layout["stored_class_counts"]
        self.field_names = layout["field_names"]
        self.field_indexes = layout["field_indexes"]
        self._free_field_indexes = layout["free_field_indexes"]
        self.vectors.load_layout(layout["vectors"])

    def mark_evicted(self) -> None:
        """Record that tokens were evicted, here or by another worker, at any time."""
        self.counts.has_evicted[0] = True

    def grow_counts(self) -> None:
        """Compact the count table, with the capacity that a kernel requested. Names move."""
        self.counts = self.counts.grow()

    def grow_dirty_entries(self) -> None:
        self.counts = self.counts.grow_dirty_entries()

    def _grow_arrays(self, group_capacity: int, class_capacity: int) -> None:
        """Grow every array that is indexed by feature group or by class."""
        total_columns = class_capacity if self._has_group_totals else 0
        self.counts = self.counts._replace(
            group_sizes=_pad_array(self.counts.group_sizes, group_capacity),
            group_totals=_pad_array(self.counts.group_totals, group_capacity, total_columns),
        )
        if class_capacity != len(self._stored_class_counts):
            self.counts = _reset_dense_rows(self.counts, class_capacity)
        self.scorer = self.scorer._replace(
            group_weights=_pad_array(self.scorer.group_weights, group_capacity),
            class_weights=_pad_array(self.scorer.class_weights, class_capacity),
            log_priors=_pad_array(self.scorer.log_priors, class_capacity),
            count_scales=_pad_array(self.scorer.count_scales, class_capacity),
            sums=_pad_array(self.scorer.sums, class_capacity),
            errors=_pad_array(self.scorer.errors, class_capacity),
            gradients=_pad_array(self.scorer.gradients, group_capacity),
            rarity_factors=build_rarity_factors(class_capacity),
            dense_planes=allocate_planes(class_capacity),
            unseen_rates=_pad_array(self.scorer.unseen_rates, group_capacity),
        )
        classes = ClassTable(*(_pad_array(array, class_capacity) for array in self._classes))
        self._classes = classes._replace(sorted_indexes=self._classes.sorted_indexes)
        self._stored_class_counts = _pad_array(self._stored_class_counts, class_capacity)


def _reset_dense_rows(counts: CountTable, class_capacity: int) -> CountTable:
    """Return `counts` with an empty cache for `class_capacity`. The other arrays are shared."""
    dense_keys, dense_values = allocate_cache(class_capacity)
    return counts._replace(dense_keys=dense_keys, dense_values=dense_values)


def _pad_array(array: Array, *sizes: int) -> Array:
    """Return a copy of `array` whose leading dimensions are padded with zeros to `sizes`."""
    padded = np.zeros((*sizes, *array.shape[len(sizes) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
