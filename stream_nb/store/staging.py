"""Writes large values under temporary keys, in small requests, for a script to rename at once."""

from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from itertools import batched

from stream_nb.errors import RetriableError
from stream_nb.model.deltas import TableDelta
from stream_nb.records.compression import compress_segment
from stream_nb.records.segments import Segment
from stream_nb.store.changelog import generate_id
from stream_nb.store.client import ModelStore
from stream_nb.store.commands import SCRIPT_COMMANDS, split_arguments
from stream_nb.store.commit_script import StagedKey
from stream_nb.store.connection import translate_errors
from stream_nb.store.scripts import MAX_REQUEST_ITEMS

#: Staged keys expire, so a process that is killed leaves nothing behind.
_STAGED_KEY_TTL_SECONDS = 3600


class StagingArea:
    """The staged keys of one operation. Close it whether or not they were renamed."""

    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._key_suffix = f":staged-{generate_id()}"
        self.staged_keys: list[StagedKey] = []
        self.table_names: list[str] = []

    def stage_table(self, table: TableDelta) -> None:
        """Stage a table, given all of its entries."""
        lines = (line.removesuffix(b"\n") for line in BytesIO(table.entries))
        self.stage_key("HSET", self._store.keys.get_table_key(table.name), lines)
        self.table_names.append(table.name)

    def stage_segment(self, segment: Segment, lines: bytes, index_bytes: bytes) -> int:
        """Stage a segment's record lines and its index. Return its compressed size, or 0."""
        keys = self._store.keys
        self.stage_key("SET", keys.get_index_key(segment.name), [index_bytes])
        if not segment.compressed_size:
            self.stage_key("SET", keys.get_segment_key(segment.name), [lines])
            return 0
        frames = compress_segment(lines)
        arguments = [item for index, frame in frames.items() for item in (b"%d" % index, frame)]
        self.stage_key("HSET", keys.get_blocks_key(segment.name), arguments)
        return sum(map(len, frames.values()))

    def stage_key(self, command: str, key: str, arguments: Iterable[str | bytes]) -> None:
        """Stage `key` with as many calls of `command` as `arguments` need."""
        temporary_key = key + self._key_suffix
        for index, chunk in enumerate(batched(arguments, MAX_REQUEST_ITEMS, strict=False)):
            if index == 0:
                key_type = SCRIPT_COMMANDS[command].key_type
                self.staged_keys.append(StagedKey(temporary_key, key, key_type))
            with translate_errors(), self._store.redis.pipeline() as transaction:
                transaction.exists(temporary_key)
                transaction.execute_command(command, temporary_key, *chunk)
                existed, _, _ = transaction.expire(temporary_key, _STAGED_KEY_TTL_SECONDS).execute()
            if index and not existed:
                raise RetriableError(f"Redis evicted the staged copy of {key}. Free some memory.")

    def close(self) -> None:
        """Delete the keys that have not been renamed."""
        with suppress(RetriableError), translate_errors():
            for keys in split_arguments([key.temporary_key for key in self.staged_keys]):
                self._store.redis.unlink(*keys)
