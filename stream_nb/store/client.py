"""`ModelStore`: reads and writes the Redis keys of one model."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, Literal

import msgspec
from redis import Redis, exceptions
from redis.commands.core import Script

from stream_nb.errors import FatalError, UsageError
from stream_nb.model.deltas import parse_entries
from stream_nb.quality.counters import Counters
from stream_nb.records.compression import extract_ranges, get_block_indexes
from stream_nb.records.segments import ByteRange, LogWatermarks, Segment
from stream_nb.settings import Settings
from stream_nb.store.changelog import (
    ChangelogPage,
    ChangelogPosition,
    PartitionOffset,
    decode_entries,
    format_cursors,
    generate_id,
)
from stream_nb.store.commands import probe_commands, split_arguments
from stream_nb.store.commit_script import CommitScriptBuilder, encode_json, flatten_fields
from stream_nb.store.connection import build_partial_commit_error, connect, translate_errors
from stream_nb.store.keys import FORMAT_VERSION, KeyNames
from stream_nb.store.migrations import READABLE_VERSIONS
from stream_nb.store.scripts import build_script_call
from stream_nb.store.snapshot import ModelSnapshot, parse_counters

__all__ = ["ModelSnapshot", "ModelStore", "PersistenceMode"]

logger = logging.getLogger(__name__)

type PersistenceMode = Literal["append-only", "snapshots", "none", "unknown"]

#: The number of fields that MEMORY USAGE samples to estimate the size of a large hash.
_MEMORY_USAGE_SAMPLES = 100


class ModelStore:
    """A client for one model's keys. It connects on first use. Replace it after any error."""

    def __init__(self, settings: Settings) -> None:
        self.keys = KeyNames(settings.model)
        self._settings = settings
        self._redis: Redis | None = None
        self._lock_owner_id = generate_id()

    @property
    def redis(self) -> Any:
        """The redis-py client. Use it inside `translate_errors()`."""
        if self._redis is None:
            with translate_errors():
                self._redis = connect(self._settings.redis, self.keys.meta)
        return self._redis

    def close(self) -> None:
        if self._redis is not None:
            self._redis.close()

    def run_script(self, name: str, keys: list[str], arguments: Sequence[Any] = ()) -> Any:
        """Run this package's script `<name>.lua` and return its reply."""
        call = build_script_call(name, keys, arguments)
        with translate_errors():
            return Script(self.redis, call.source)(call.keys, call.arguments)

    # The server

    def get_server_info(self) -> dict[str, Any]:
        """Return the server's INFO, or an empty dict if it denies that command."""
        client = self.redis
        with translate_errors():
            try:
                return dict(client.info())
            except exceptions.ResponseError:
                return {}

    def get_persistence_mode(self) -> PersistenceMode:
        """Return how the server keeps data across a restart."""
        if self.get_server_info().get("aof_enabled"):
            return "append-only"
        with translate_errors():
            try:
                save_schedule = self.redis.config_get("save").get("save")
            except exceptions.ResponseError:  # Managed services deny CONFIG.
                save_schedule = None
        if save_schedule is None:
            return "unknown"
        return "snapshots" if save_schedule else "none"

    def validate_eviction_policy(self) -> None:
        """Raise `UsageError` if Redis may evict keys that have no expiry.

        The loss of a count entry could not be detected afterwards.
        """
        server_info = self.get_server_info()
        policy = str(server_info.get("maxmemory_policy", ""))
        if policy.startswith("allkeys") and server_info.get("maxmemory") != 0:
            raise UsageError(
                f"Redis has a memory limit and maxmemory-policy {policy}, so it could silently "
                "evict counts. Set maxmemory-policy to noeviction."
            )

    def check_writable(self) -> None:
        """Raise now if a commit would fail because Redis is full, read-only or lacks a command."""
        with translate_errors():
            self.redis.set(self.keys.commit_lock, self._lock_owner_id, nx=True, px=1)
        probe_commands(self.redis, self.keys)

    # Metadata

    def read_snapshot(self) -> ModelSnapshot | None:
        """Return the model's snapshot, or None if the model does not exist.

        Raises `FatalError` if its format is not among `READABLE_VERSIONS`.
        """
        keys = self.keys
        with translate_errors():
            version = self.redis.hget(keys.meta, "format")
            if version is None and not self.redis.exists(keys.meta, keys.classes, keys.offsets):
                return None
            # Another worker may have created the model between those two commands.
            version = version or self.redis.hget(keys.meta, "format")
        if version not in [b"%d" % readable for readable in READABLE_VERSIONS]:
            stored_version = version.decode(errors="replace") if version else "unknown"
            raise FatalError(
                f"The model '{self._settings.model}' is stored in format version {stored_version}, "
                f"and this release reads versions 1 to {FORMAT_VERSION}. "
                "Upgrade stream-nb, or use a different --model."
            )
        reply = self.run_script(
            "snapshot", [keys.meta, keys.classes, keys.offsets, keys.segments, keys.tables]
        )
        meta, class_counts, offsets = map(_decode_hash, reply[:3])
        if "partial_commit" in meta:
            raise build_partial_commit_error(meta["partial_commit"])
        table_names = [name.decode() for name in reply[4]]
        return ModelSnapshot.parse(meta, class_counts, offsets, reply[3], table_names)

    def require_snapshot(self) -> ModelSnapshot:
        """Return the model's snapshot, or raise `FatalError` if the model does not exist."""
        if (snapshot := self.read_snapshot()) is None:
            raise FatalError(
                f"Redis holds no model named '{self._settings.model}'. "
                "Check --model and --redis, or create the model with `stream-nb run`."
            )
        return snapshot

    def read_meta_field(self, field: str) -> bytes | None:
        with translate_errors():
            value: bytes | None = self.redis.hget(self.keys.meta, field)
        return value

    def create_model(
        self,
        tokenizer_config: str,
        initial_offsets: dict[str, PartitionOffset],
        instance_id: str | None,
        cursors: dict[str, int] | None = None,
    ) -> None:
        """Create an empty model unless one exists. If `instance_id` is None, generate one."""
        meta = {
            "format": str(FORMAT_VERSION),
            "instance": instance_id or generate_id(),
            "id_seed": str(secrets.randbits(63)),
            "recipe": tokenizer_config,
            "stamp": generate_id(),
            "position": "0",
            "marks": encode_json(LogWatermarks()),
            **format_cursors(cursors or {}),
        }
        offsets = {partition: str(offset) for partition, offset in initial_offsets.items()}
        arguments = [encode_json(flatten_fields(meta)), encode_json(flatten_fields(offsets))]
        if self.run_script("create", [self.keys.meta, self.keys.offsets], arguments):
            logger.info("Created the model '%s'.", self._settings.model)

    def migrate_model(self) -> None:
        """Migrate the model to `FORMAT_VERSION`, which stops the workers of older releases."""
        if self.run_script("migrate", [self.keys.meta], [generate_id()]):
            logger.info(
                "Migrated the model '%s' to format %d.", self._settings.model, FORMAT_VERSION
            )

    # Replication

    def read_changelog(
        self,
        position: ChangelogPosition,
        lock_seconds: float = 0,
        table_name: str | None = None,
        cursor: int = 0,
    ) -> ChangelogPage:
        """Return the changelog entries after `position`, or raise `ChangelogGapError`.

        In the same atomic step, try to acquire the commit lock for `lock_seconds` unless that is
        0, and read the page at `cursor` of `table_name` unless that is None.
        """
        keys = [self.keys.meta, self.keys.changelog, self.keys.commit_lock]
        if table_name is not None:
            keys.append(self.keys.get_table_key(table_name))
        arguments = [*position, self._lock_owner_id, round(lock_seconds * 1000), cursor]
        latest_commit_id, encoded_entries, has_lock, next_cursor, count_entries = self.run_script(
            "read_changelog", keys, arguments
        )
        entries, end_position = decode_entries(position, encoded_entries, latest_commit_id.decode())
        return ChangelogPage(entries, end_position, bool(has_lock), int(next_cursor), count_entries)

    def commit(self, parent_position: ChangelogPosition, script: CommitScriptBuilder) -> bool:
        """Apply `script` atomically, release the commit lock and return True.

        Return False, with nothing written, if `parent_position` is not the latest commit or
        another client holds the lock.
        """
        arguments = [parent_position.commit_id, self._lock_owner_id, *script.arguments]
        if not script.staged_values:
            return bool(self.run_script("commit", script.keys, arguments))
        call = build_script_call("commit", script.keys, arguments)
        with translate_errors(), self.redis.pipeline() as transaction:
            transaction.mset(script.staged_values)
            transaction.eval(call.source, len(call.keys), *call.keys, *call.arguments)
            transaction.delete(*script.staged_values)  # They remain if the commit is rejected.
            _, is_applied, _ = transaction.execute()
        return bool(is_applied)

    # Records

    def read_ranges(self, ranges: list[ByteRange]) -> list[bytes]:
        """Return the bytes of each range. A range of an evicted segment is empty."""
        segment_names = {byte_range.segment_name for byte_range in ranges}
        key_indexes = {name: index for index, name in enumerate(segment_names, 1)}
        request = msgspec.json.encode(
            [(key_indexes[name], offset, size) for name, offset, size in ranges]
        )
        keys = list(map(self.keys.get_segment_key, key_indexes))
        values: list[bytes] = self.run_script("read_ranges", keys, [request])
        if not all(values):
            self._read_compressed_ranges(ranges, values)
        return values

    def _read_compressed_ranges(self, ranges: list[ByteRange], values: list[bytes]) -> None:
        """Fill in the empty `values`. Compression is never reversed, so no range is missed."""
        spans_by_segment: dict[str, dict[int, tuple[int, int]]] = {}
        for row, (name, offset, size) in enumerate(ranges):
            if size and not values[row]:
                spans_by_segment.setdefault(name, {})[row] = (offset, size)
        for name, spans in spans_by_segment.items():
            indexes = list(set().union(*starmap(get_block_indexes, spans.values())))
            frames = self._read_fields(self.keys.get_blocks_key(name), indexes)
            chunks = extract_ranges(dict(zip(indexes, frames, strict=True)), spans.values())
            for row, chunk in zip(spans, chunks, strict=True):
                values[row] = chunk

    def read_segment_index(self, segment: Segment) -> bytes:
        """Return the segment's `INDEX_ENTRY` rows, including any newer than `segment`."""
        with translate_errors():
            return self.redis.get(self.keys.get_index_key(segment.name)) or b""

    # Count entries

    def scan_table(self, table_name: str) -> Iterator[tuple[str, str, int]]:
        """Yield the token, class name and count of each entry of a table.

        The scan is not atomic: while workers commit, its pages may reflect different commits, and
        an entry may be yielded twice.
        """
        key = self.keys.get_table_key(table_name)
        cursor = 0
        while True:
            with translate_errors():
                cursor, page = self.redis.hscan(key, cursor, count=10_000)
            yield from parse_entries(b"\n".join(map(b"\n".join, page.items())))
            if not cursor:
                return

    def read_count_entries(self, table_name: str, entry_names: list[bytes]) -> bytes:
        """Return those of `entry_names` that exist, in the format of `TableDelta.entries`.

        A few arbitrary entries are included, so that the caller can tell that the table has some.
        """
        key = self.keys.get_table_key(table_name)
        with translate_errors():
            _, counts = self.redis.hscan(key, count=10)
        counts.update(zip(entry_names, self._read_fields(key, entry_names), strict=True))
        return b"\n".join(
            b"%b\n%b" % (name, count) for name, count in counts.items() if count is not None
        )

    def _read_fields(self, key: str, fields: Sequence[bytes | int]) -> list[Any]:
        with translate_errors():
            replies = [self.redis.hmget(key, chunk) for chunk in split_arguments(fields)]
        return [value for reply in replies for value in reply]

    # Statistics

    def read_counters(self) -> Counters:
        """Return the totals of all workers since the model was created."""
        with translate_errors():
            return parse_counters(self.redis.hgetall(self.keys.counters).items())

    def read_token_counts(self) -> dict[str, int]:
        """Return the number of distinct tokens in each field, as of the latest commit."""
        return msgspec.json.decode(self.read_meta_field("tokens") or b"{}", type=dict[str, int])

    def read_table_sizes(self, table_names: Sequence[str]) -> dict[str, int]:
        """Return the number of count entries in each of `table_names`."""
        with translate_errors(), self.redis.pipeline(transaction=False) as pipeline:
            for table_name in table_names:
                pipeline.hlen(self.keys.get_table_key(table_name))
            return dict(zip(table_names, pipeline.execute(), strict=True))

    def read_memory_usage(self, snapshot: ModelSnapshot) -> dict[str, int] | None:
        """Return Redis's estimate of the bytes used by "counts", "ids" and "log".

        Return None if the server denies MEMORY USAGE.
        """
        keys = self.keys
        table_keys = [keys.get_table_key(name) for name in snapshot.table_names]
        segment_keys = [
            (keys.get_blocks_key if segment.compressed_size else keys.get_segment_key)(segment.name)
            for segment in snapshot.segments
        ]
        index_keys = [keys.get_index_key(segment.name) for segment in snapshot.segments]
        keys_by_category = {
            "counts": [keys.meta, keys.classes, keys.tables, *table_keys],
            "ids": [keys.segments, *segment_keys, *index_keys],
            "log": [keys.changelog, keys.offsets, keys.counters],
        }
        bytes_by_category = {}
        for category, category_keys in keys_by_category.items():
            with translate_errors(), self.redis.pipeline(transaction=False) as pipeline:
                for key in category_keys:
                    pipeline.memory_usage(key, _MEMORY_USAGE_SAMPLES)
                sizes = pipeline.execute(raise_on_error=False)
            if any(isinstance(size, Exception) for size in sizes):
                return None
            bytes_by_category[category] = sum(filter(None, sizes))
        return bytes_by_category


def _decode_hash(reply: list[bytes]) -> dict[str, str]:
    """Convert a script's HGETALL reply, `[field, value, ...]`, to a dict."""
    items = [item.decode() for item in reply]
    return dict(zip(items[::2], items[1::2], strict=True))
