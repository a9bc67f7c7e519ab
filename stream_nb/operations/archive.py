"""The export file format: a ZIP archive with a manifest, count tables and record segments."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from stream_nb.errors import UsageError
from stream_nb.model.deltas import TableDelta
from stream_nb.records.index import INDEX_ENTRY
from stream_nb.records.lookup_state import parse_lookup_state
from stream_nb.records.segments import EVENT_LOG, LABEL_LOG, LogWatermarks, Segment
from stream_nb.store.backup import HASH_NAMES
from stream_nb.store.changelog import PartitionOffset, parse_cursors
from stream_nb.store.daily_totals import list_daily_hashes
from stream_nb.store.keys import FORMAT_VERSION
from stream_nb.store.migrations import READABLE_VERSIONS, get_id_seed

#: A member with this name identifies an archive as an export, in every format version.
_MANIFEST_MEMBER = "stream-nb.json"
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,  # a flipped bit can mark a member as encrypted, or change its compression method
    ValueError,
)


class _ManifestHeader(Struct):
    """The part of the manifest that is the same in every format version."""

    format: int


class Manifest(_ManifestHeader):
    """The contents of `stream-nb.json`. The field names are part of the file format."""

    model: str
    #: Unix time, in seconds.
    exported_at: float
    #: The model's small Redis hashes, verbatim, by key name.
    hashes: dict[str, dict[str, str]]
    #: The name of the count table in each `tables/N.txt` member.
    tables: list[str] = []

    def parse_class_counts(self) -> dict[str, int]:
        return {name: int(count) for name, count in self.hashes["classes"].items()}

    def parse_offsets(self) -> dict[str, PartitionOffset]:
        return {
            partition: PartitionOffset.parse(serialized)
            for partition, serialized in self.hashes["offsets"].items()
        }

    def parse_segments(self) -> list[Segment]:
        return [
            msgspec.json.decode(serialized, type=Segment)
            for serialized in self.hashes["segments"].values()
        ]


def write_archive(
    file: IO[bytes],
    manifest: Manifest,
    tables: Iterable[TableDelta],
    segments: Iterable[tuple[Segment, bytes, bytes]],
) -> None:
    """Write an export to `file`. Each of `segments` comes with its record lines and its index."""
    table_names: list[str] = []
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for table_index, table in enumerate(tables):
            archive.writestr(_get_table_member(table_index), table.entries)
            table_names.append(table.name)
        for segment, lines, index_bytes in segments:
            lines_member, index_member = _get_segment_members(segment)
            archive.writestr(lines_member, lines)
            archive.writestr(index_member, index_bytes)
        manifest_json = msgspec.json.encode(msgspec.structs.replace(manifest, tables=table_names))
        archive.writestr(_MANIFEST_MEMBER, msgspec.json.format(manifest_json))


def is_export_file(path: Path) -> bool:
    """Return whether `path` is an export, of any format version."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _MANIFEST_MEMBER in archive.namelist()
    except _CORRUPTION_ERRORS:
        return False


class ArchiveReader:
    """Reads an export, and validates each member as it is read. Corruption raises UsageError."""

    def __init__(self, file: IO[bytes], file_name: str) -> None:
        self._file_name = file_name
        with self._translate_corruption_errors():
            self._archive = zipfile.ZipFile(file)
            manifest_json = self._archive.read(_MANIFEST_MEMBER)
            version = msgspec.json.decode(manifest_json, type=_ManifestHeader).format
            if version not in READABLE_VERSIONS:
                raise UsageError(
                    f"{file_name} is in format version {version}, and this release reads versions "
                    f"1 to {FORMAT_VERSION}. Upgrade stream-nb."
                )
            self.manifest = msgspec.json.decode(manifest_json, type=Manifest)
            _validate_manifest(self.manifest)

    def iter_tables(self) -> Iterator[TableDelta]:
        for table_index, table_name in enumerate(self.manifest.tables):
            member = _get_table_member(table_index)
            with self._translate_corruption_errors():
                entries = self._archive.read(member)
                lines = entries.decode().split("\n")
                if len(lines) % 2 or not all(map(int, lines[1::2])):
                    raise ValueError(f"{member} has a missing or zero count")
            yield TableDelta(table_name, entries)

    def iter_segments(self) -> Iterator[tuple[Segment, bytes, bytes]]:
        """Yield each segment with its record lines and its index."""
        for segment in self.manifest.parse_segments():
            with self._translate_corruption_errors():
                lines_member, index_member = _get_segment_members(segment)
                lines = self._archive.read(lines_member)
                index_bytes = self._archive.read(index_member)
                record_count = lines.count(b"\n")
                if len(lines) != segment.size or record_count != segment.record_count:
                    raise ValueError(
                        f"{lines_member} has {record_count} records in {len(lines)} bytes, "
                        f"expected {segment.record_count} in {segment.size}"
                    )
                if len(index_bytes) != segment.record_count * INDEX_ENTRY.itemsize:
                    raise ValueError(
                        f"{index_member} has {len(index_bytes)} bytes, expected "
                        f"{INDEX_ENTRY.itemsize} for each of {segment.record_count} records"
                    )
            yield segment, lines, index_bytes

    def read_segment_lines(self, segment: Segment) -> bytes:
        with self._translate_corruption_errors():
            return self._archive.read(_get_segment_members(segment)[0])

    @contextmanager
    def _translate_corruption_errors(self) -> Iterator[None]:
        try:
            yield
        except _CORRUPTION_ERRORS as error:
            raise UsageError(
                f"{self._file_name} is corrupt, or is not an export ({error}). "
                "Nothing was imported. Use another copy."
            ) from error


def _validate_manifest(manifest: Manifest) -> None:
    """Raise one of `_CORRUPTION_ERRORS` unless `manifest` describes a model that can be loaded."""
    daily_names = list_daily_hashes(parse_cursors(manifest.hashes["meta"]))
    if manifest.hashes.keys() - daily_names != set(HASH_NAMES):
        raise ValueError(f"hashes has {sorted(manifest.hashes)}, expected {sorted(HASH_NAMES)}")
    meta = manifest.hashes["meta"]
    if meta["format"] != str(manifest.format):
        raise ValueError(f"meta.format is {meta['format']}, expected {manifest.format}")
    for field in ("instance", "recipe"):
        if not meta[field]:
            raise ValueError(f"meta.{field} is empty")
    for field, value in (("seed", get_id_seed(meta)), ("position", int(meta["position"]))):
        if value < 0:
            raise ValueError(f"meta.{field} is negative: {value}")
    msgspec.json.decode(meta["marks"], type=LogWatermarks)
    parse_lookup_state(meta.get("lookup"))
    for class_name, example_count in manifest.parse_class_counts().items():
        if example_count <= 0:
            raise ValueError(f"class '{class_name}' has {example_count} examples")
    for partition, offset in manifest.parse_offsets().items():
        if offset.next_offset < 0:
            raise ValueError(f"the offset of {partition} is negative: {offset.next_offset}")
    for segment in manifest.parse_segments():
        if segment.log not in (EVENT_LOG, LABEL_LOG):
            raise ValueError(f"a segment belongs to the unknown record log {segment.log}")


def _get_table_member(table_index: int) -> str:
    # A table name contains a field name, which is user input and may not be a safe path.
    return f"tables/{table_index}.txt"


def _get_segment_members(segment: Segment) -> tuple[str, str]:
    """Return the names of the members that hold the record lines and the index of `segment`."""
    stem = "ids/" + segment.name.replace(":", "-")
    return f"{stem}.jsonl", f"{stem}.index"
