"""Loads a replica from an export, without Redis."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import override

from stream_nb.operations.archive import ArchiveReader
from stream_nb.quality.counters import Counters
from stream_nb.records.segments import ByteRange
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.store.changelog import ChangelogPage, ChangelogPosition
from stream_nb.store.client import ModelStore
from stream_nb.store.snapshot import ModelSnapshot, parse_counters


def load_exported_replica(settings: Settings, path: Path) -> Replica:
    """Return the model at `path`, under its exported name. Raise UsageError if it is corrupt."""
    with path.open("rb") as file:
        reader = ArchiveReader(file, str(path))
        settings = replace(settings, model=reader.manifest.model)
        store = _ExportStore(settings, reader)
        return Replica(settings, store, store.require_snapshot(), index_records=False)


class _ExportStore(ModelStore):
    """Answers the reads with which a replica loads. Each table can be read once."""

    def __init__(self, settings: Settings, reader: ArchiveReader) -> None:
        super().__init__(settings)
        self._hashes = reader.manifest.hashes
        self._tables = {table.name: table.entries for table in reader.iter_tables()}
        self._segments = {segment.name: segment for segment in reader.manifest.parse_segments()}
        self._read_segment_lines = lru_cache(1)(reader.read_segment_lines)

    @override
    def read_snapshot(self) -> ModelSnapshot:
        hashes = self._hashes
        segments = hashes["segments"].values()
        return ModelSnapshot.parse(
            hashes["meta"], hashes["classes"], hashes["offsets"], segments, self._tables
        )

    @override
    def read_meta_field(self, field: str) -> bytes | None:
        value = self._hashes["meta"].get(field)
        return None if value is None else value.encode()

    @override
    def read_counters(self) -> Counters:
        return parse_counters(self._hashes["tally"].items())

    @override
    def read_changelog(
        self,
        position: ChangelogPosition,
        lock_seconds: float = 0,
        table_name: str | None = None,
        cursor: int = 0,
    ) -> ChangelogPage:
        count_entries = b"" if table_name is None else self._tables.pop(table_name)
        return ChangelogPage([], position, has_lock=False, cursor=0, count_entries=count_entries)

    @override
    def read_ranges(self, ranges: list[ByteRange]) -> list[bytes]:
        return [
            self._read_segment_lines(self._segments[name])[offset : offset + size]
            for name, offset, size in ranges
        ]
