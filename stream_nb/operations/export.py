"""`export` and `import`: copy a whole model from Redis to one file, and back."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import msgspec

from stream_nb.errors import FatalError, UsageError
from stream_nb.kafka.batch import parse_partition
from stream_nb.operations.archive import ArchiveReader, Manifest, is_export_file, write_archive
from stream_nb.records.lookup_state import LookupState, parse_lookup_state
from stream_nb.settings import Settings
from stream_nb.store.backup import ModelBackup, StagedRestore
from stream_nb.store.changelog import ChangelogGapError
from stream_nb.store.client import ModelStore
from stream_nb.store.commit_script import encode_json

_MAX_BACKUP_ATTEMPTS = 3


@dataclass
class TransferReport:
    """The contents of the file that was exported or imported."""

    file: str
    bytes: int
    format: int
    model: str
    exported_at: float
    examples: int
    classes: int
    ids: int
    offsets: dict[str, int]


def export_model(settings: Settings, path: Path) -> TransferReport:
    """Write the model to `path` atomically. Only an export or an empty file is overwritten."""
    try:
        if path.exists() and not _is_replaceable(path):
            raise UsageError(f"{path} exists and is not an export. Choose another path.")
        with (
            closing(ModelStore(settings)) as store,
            _open_atomically(path) as file,
            tempfile.TemporaryFile(dir=path.parent) as spool_file,
        ):
            backup = _create_backup(store, spool_file)
            version = backup.snapshot.format_version
            manifest = Manifest(version, settings.model, time.time(), backup.hashes)
            write_archive(file, manifest, backup.iter_tables(), backup.iter_segments())
    except OSError as error:
        is_usage_error = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
        raise (UsageError if is_usage_error else FatalError)(
            f"{path} cannot be written ({error.strerror}). Choose another path."
        ) from error
    return _build_report(path, settings, manifest)


def import_model(settings: Settings, path: Path) -> TransferReport:
    """Load the export at `path` into `settings.model` atomically."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    with file, closing(ModelStore(settings)) as store:
        reader = ArchiveReader(file, str(path))
        manifest = reader.manifest
        store.validate_eviction_policy()
        if manifest.model != settings.model:
            # The repairs topic is named after the model, so the exported offset does not apply.
            exported_repairs_topic = replace(settings, model=manifest.model).repairs_topic
            exported_partitions = manifest.hashes["offsets"].keys()
            manifest.hashes["offsets"] = {
                partition: offset
                for partition, offset in manifest.hashes["offsets"].items()
                if parse_partition(partition)[0] != exported_repairs_topic
            }
            if manifest.hashes["offsets"].keys() != exported_partitions:
                _exclude_history_from_lookups(manifest)
        with closing(StagedRestore(store, settings.model)) as restore:
            for hash_name, fields in manifest.hashes.items():
                restore.stage_hash(hash_name, fields)
            for table in reader.iter_tables():
                restore.stage_table(table)
            for segment, lines, index_bytes in reader.iter_segments():
                restore.stage_segment(segment, lines, index_bytes)
            restore.commit()
    return _build_report(path, settings, manifest)


def _exclude_history_from_lookups(manifest: Manifest) -> None:
    """Without the exported model's repairs, a lookup could bring back an id that they erased."""
    meta = manifest.hashes["meta"]
    offsets = {name: offset.next_offset for name, offset in manifest.parse_offsets().items()}
    state = parse_lookup_state(meta.get("lookup")) or LookupState.create_unknown(offsets)
    meta["lookup"] = encode_json(msgspec.structs.replace(state, min_offsets=offsets))


def _create_backup(store: ModelStore, spool_file: IO[bytes]) -> ModelBackup:
    """Copy the model, and start again if the copy falls behind the retained changelog."""
    for _ in range(_MAX_BACKUP_ATTEMPTS - 1):
        try:
            return ModelBackup(store, spool_file)
        except ChangelogGapError:
            spool_file.seek(0)
    return ModelBackup(store, spool_file)


def _is_replaceable(path: Path) -> bool:
    return path.is_file() and (path.stat().st_size == 0 or is_export_file(path))


@contextmanager
def _open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success.

    The file has mode 0600, because an export contains the features of events.
    """
    path = path.resolve()
    descriptor, temporary_name = tempfile.mkstemp(".part", f".{path.name}.", path.parent)
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _build_report(path: Path, settings: Settings, manifest: Manifest) -> TransferReport:
    class_counts = manifest.parse_class_counts()
    offsets = sorted(manifest.parse_offsets().items())
    segments = manifest.parse_segments()
    return TransferReport(
        file=str(path),
        bytes=path.stat().st_size,
        format=manifest.format,
        model=settings.model,
        exported_at=manifest.exported_at,
        examples=sum(class_counts.values()),
        classes=len(class_counts),
        ids=sum(segment.record_count - segment.erased_count for segment in segments),
        offsets={partition: offset.next_offset for partition, offset in offsets},
    )
