"""Builds the keys and arguments with which commit.lua applies one commit.

Counts are written as absolute values, many per command. That is safe because the script rejects a
commit whose parent is not the latest commit, and it is several times cheaper than incrementing.
"""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

from stream_nb.model.deltas import ModelDelta
from stream_nb.quality.counters import Counters
from stream_nb.records.segments import LARGE_APPEND_BYTES, RecordLogWrite
from stream_nb.store.changelog import PartitionOffset
from stream_nb.store.commands import SCRIPT_COMMANDS, split_arguments
from stream_nb.store.keys import KeyNames

#: The index in commit.lua's ARGV of the first large value.
_FIRST_LARGE_VALUE_INDEX = 5
_TEMPORARY_KEY_SUFFIX = ":spare"


class StagedKey(NamedTuple):
    """A value that was written under a temporary key, with an expiry."""

    temporary_key: str
    target_key: str
    key_type: str


def encode_json(value: object) -> str:
    """Return `value` as compact JSON text."""
    return msgspec.json.encode(value).decode()


def flatten_fields(fields: dict[str, str]) -> list[str]:
    """Return `[field, value, field, value, ...]`, as HSET takes them."""
    return [item for pair in fields.items() for item in pair]


class CommitScriptBuilder:
    """Collects the Redis commands of one commit, in the order in which they will run.

    Call `set_meta` first: at maxmemory, the script is atomic only if Redis rejects its first write.
    """

    def __init__(self, key_names: KeyNames) -> None:
        self._key_names = key_names
        #: The expected type of each key, in the order of the script's KEYS.
        self._key_types = {
            key_names.meta: "hash",
            key_names.commit_lock: "string",
            key_names.tables: "set",
        }
        self._commands: list[list[str | int]] = []
        self._changed_tables: list[tuple[str, str]] = []
        self._erased_ranges: list[tuple[str, list[str], tuple[int, ...]]] = []
        self._required_keys: list[str] = []
        self._blank_lines = b""
        self._large_values: list[bytes] = []
        #: Temporary keys to set just before the script, which renames them. Passed as script
        #: arguments, their values would be copied twice.
        self.staged_values: dict[str, bytes] = {}

    @property
    def keys(self) -> list[str]:
        """The script's KEYS."""
        return list(self._key_types)

    @property
    def arguments(self) -> list[bytes]:
        """The script's ARGV, without the parent commit id and the lock owner id."""
        plan = {
            "types": list(self._key_types.values()),
            "tables": self._changed_tables,
            "required": self._required_keys,
            "writes": self._commands,
            "erased": self._erased_ranges,
        }
        return [msgspec.json.encode(plan), self._blank_lines, *self._large_values]

    def set_meta(self, fields: dict[str, str]) -> None:
        """Set `fields` in the `meta` hash."""
        self._add_chunked_commands("HSET", self._key_names.meta, flatten_fields(fields))

    def add_model_delta(self, delta: ModelDelta) -> None:
        """Write the count entries, class counts and weights of `delta`."""
        key_names = self._key_names
        for table in delta.tables:
            key = key_names.get_table_key(table.name)
            for command, lines in (("HDEL", table.deleted), ("HSET", table.entries)):
                arguments = lines.decode().split("\n") if lines else []
                self._add_chunked_commands(command, key, arguments)
            self._key_types[key] = "hash"
            self._changed_tables.append((key, table.name))
        nonzero_counts = {name: str(count) for name, count in delta.class_counts.items() if count}
        deleted_classes = list(delta.class_counts.keys() - nonzero_counts.keys())
        self._add_chunked_commands("HSET", key_names.classes, flatten_fields(nonzero_counts))
        self._add_chunked_commands("HDEL", key_names.classes, deleted_classes)
        if delta.weights is not None:
            self._add_command("HSET", key_names.meta, "weights", large_value=delta.weights)

    def replace_tables(self, old_names: Iterable[str], new_names: Iterable[str]) -> None:
        """Delete the tables `old_names`, without blocking. `new_names` must be staged keys."""
        for name in {*old_names, *new_names}:
            key = self._key_names.get_table_key(name)
            self._key_types[key] = "hash"
            self._commands.append(["UNLINK", key])
            self._changed_tables.append((key, name))

    def rename_staged_keys(self, staged_keys: Iterable[StagedKey]) -> None:
        """Move each value to its target key. The commit is rejected if one has expired."""
        for temporary_key, target_key, key_type in staged_keys:
            self._key_types |= {temporary_key: key_type, target_key: key_type}
            self._required_keys.append(temporary_key)
            self._commands += [["RENAME", temporary_key, target_key], ["PERSIST", target_key]]

    def set_offsets(self, offsets: dict[str, PartitionOffset]) -> None:
        """Store `offsets`, which are keyed by `topic:partition`."""
        fields = {partition: str(offset) for partition, offset in offsets.items()}
        self._add_chunked_commands("HSET", self._key_names.offsets, flatten_fields(fields))

    def add_record_log_write(self, write: RecordLogWrite) -> None:
        """Evict segments, append records and erase replaced records, as `write` specifies."""
        key_names = self._key_names
        evicted_names = [segment.name for segment in write.delta.evicted_segments]
        for segment in write.delta.evicted_segments:
            if segment.compressed_size:
                self._delete_key(key_names.get_blocks_key(segment.name), "hash")
            else:
                self._add_command("DEL", key_names.get_segment_key(segment.name))
            self._add_command("DEL", key_names.get_index_key(segment.name))
            if segment.written_at != segment.opened_at:
                self._add_command("DEL", key_names.get_times_key(segment.name))
        self._add_chunked_commands("HDEL", key_names.segments, evicted_names)
        metadata = {segment.name: encode_json(segment) for segment in write.delta.segments}
        self._add_chunked_commands("HSET", key_names.segments, flatten_fields(metadata))

        segment_sizes = {segment.name: segment.size for segment in write.delta.segments}
        for name, lines, index_entries in write.appends:
            is_new_large_segment = len(lines) == segment_sizes[name] >= LARGE_APPEND_BYTES
            write_value = self._stage_value if is_new_large_segment else self._append_value
            write_value(key_names.get_segment_key(name), lines)
            write_value(key_names.get_index_key(name), index_entries)

        self._blank_lines = write.blank_lines
        for name, ranges in groupby(write.erased_ranges, attrgetter("segment_name")):
            _, offsets, sizes = zip(*ranges, strict=True)
            key = key_names.get_segment_key(name)
            self._key_types[key] = "string"
            self._erased_ranges.append((key, list(map(str, offsets)), sizes))

        for name, frames in write.frames.items():
            self._add_command("DEL", key_names.get_segment_key(name))
            for index, frame in frames.items():
                key = key_names.get_blocks_key(name)
                self._add_command("HSET", key, str(index), large_value=frame)

        for name in write.closed_segment_names:
            self._shrink_to_fit(key_names.get_segment_key(name))
            self._shrink_to_fit(key_names.get_index_key(name))

    def append_time_marks(self, marks: dict[str, bytes]) -> None:
        """Append each of `marks`, which are keyed by segment name."""
        for name, mark in marks.items():
            self._append_value(self._key_names.get_times_key(name), mark)

    def increment_counters(self, counters: Counters, hash_name: str | None = None) -> None:
        """Add `counters` to the model's hash `hash_name`, by default the lifetime totals."""
        key = self._key_names.prefix + hash_name if hash_name else self._key_names.counters
        for name, count in counters.items():
            if count:
                self._add_command("HINCRBY", key, encode_json(name), str(count))

    def delete_hash(self, hash_name: str) -> None:
        self._delete_key(self._key_names.prefix + hash_name, "hash")

    def append_changelog(
        self, encoded_entry: bytes, byte_offset: int, retention_bytes: int
    ) -> None:
        """Append an entry that ends at `byte_offset`, and trim to the last `retention_bytes`."""
        min_id = str(max(0, byte_offset - retention_bytes))
        arguments = ("MINID", min_id, f"{byte_offset}-0", "entry")
        self._add_command("XADD", self._key_names.changelog, *arguments, large_value=encoded_entry)

    def clear_changelog(self) -> None:
        """Delete the changelog, which forces every other replica to reload the model."""
        self._delete_key(self._key_names.changelog, "stream")

    def _delete_key(self, key: str, key_type: str) -> None:
        self._key_types[key] = key_type
        self._commands.append(["DEL", key])

    def _append_value(self, key: str, value: bytes) -> None:
        self._add_command("APPEND", key, large_value=value)

    def _stage_value(self, key: str, value: bytes) -> None:
        temporary_key = key + _TEMPORARY_KEY_SUFFIX
        self.staged_values[temporary_key] = value
        self._key_types[key] = "string"
        self._add_command("RENAME", temporary_key, key)

    def _shrink_to_fit(self, key: str) -> None:
        """Free the capacity that APPEND reserves for a string to double. A COPY reserves none."""
        temporary_key = key + _TEMPORARY_KEY_SUFFIX
        self._add_command("COPY", key, temporary_key, "REPLACE")
        self._add_command("COPY", temporary_key, key, "REPLACE")
        self._add_command("DEL", temporary_key)

    def _add_chunked_commands(self, command: str, key: str, arguments: list[str]) -> None:
        """Add as many commands as `arguments` need, and none if it is empty."""
        for chunk in split_arguments(arguments):
            self._add_command(command, key, *chunk)

    def _add_command(
        self, command: str, key: str, *arguments: str, large_value: bytes | None = None
    ) -> None:
        """Add one command. `large_value` is its last argument, and is passed outside the JSON."""
        self._key_types[key] = SCRIPT_COMMANDS[command].key_type
        self._commands.append([command, key, *arguments])
        if large_value is not None:
            self._commands[-1].append(_FIRST_LARGE_VALUE_INDEX + len(self._large_values))
            self._large_values.append(large_value)
