"""Copies a whole model out of Redis while workers run, and restores one atomically."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import IO, NamedTuple

from stream_nb.errors import RetriableError, UsageError
from stream_nb.model.deltas import TableDelta
from stream_nb.records.segments import ByteRange, Segment
from stream_nb.store.changelog import ChangelogPage, generate_id
from stream_nb.store.client import ModelStore
from stream_nb.store.commit_script import flatten_fields
from stream_nb.store.connection import translate_errors
from stream_nb.store.daily_totals import list_daily_hashes
from stream_nb.store.staging import StagingArea

#: The keys, without the model's prefix, that are copied whole. Each is a hash of text values.
HASH_NAMES = ("meta", "classes", "offsets", "segments", "tally")

#: Commits write only to the last of the daily hashes: yesterday's, today's and tomorrow's.
_OPEN_DAY_COUNT = 3
_MAX_ATTEMPTS_WITHOUT_LOCK = 2
#: Each further attempt holds the commit lock for this much longer. The expiry bounds how long
#: workers wait if the backup process dies.
_LOCK_SECONDS = 2.0
_LOCK_POLL_INTERVAL = 0.001


class _SpooledSegment(NamedTuple):
    """The location of a segment in the spool file, where its index follows its lines."""

    offset: int
    lines_size: int
    index_size: int


class ModelBackup:
    """Everything that is stored for a model, as of one commit.

    Count entries are kept current from the changelog, as in a replica. A segment is read again when
    it changes. If commits interrupt the first attempts, later attempts take the commit lock.
    """

    def __init__(self, store: ModelStore, spool_file: IO[bytes]) -> None:
        """Read the model, buffering its segments in `spool_file`.

        Raises `ChangelogGapError` if the changelog's chain breaks meanwhile.
        """
        self._store = store
        self._spool_file = spool_file
        self.snapshot = store.require_snapshot()
        #: The fields of each of `HASH_NAMES`, and of each day's totals.
        self.hashes: dict[str, dict[str, str]] = {}
        self._position = self.snapshot.position
        self._closed_days: dict[str, dict[str, str]] = {}
        self._table_deltas: dict[str, list[TableDelta]] = defaultdict(list)
        self._spooled_segments: dict[Segment, _SpooledSegment] = {}

        for table_name in self.snapshot.table_names:
            self._read_table(table_name)
        for attempt in count(1):
            lock_seconds = _LOCK_SECONDS * max(0, attempt - _MAX_ATTEMPTS_WITHOUT_LOCK)
            if self._try_synchronize(lock_seconds):
                break
        if lock_seconds:
            # Releases the lock, by shortening its expiry to a millisecond.
            store.read_changelog(self._position, lock_seconds=0.001)

    def iter_tables(self) -> Iterator[TableDelta]:
        """Yield each nonempty table with all of its entries, ordered by name."""
        for table_name, deltas in sorted(self._table_deltas.items()):
            counts: dict[bytes, bytes] = {}
            for delta in deltas:
                for entry_name in delta.deleted.split(b"\n"):
                    counts.pop(entry_name, None)
                lines = delta.entries.split(b"\n") if delta.entries else []
                counts.update(zip(lines[::2], lines[1::2], strict=True))
            if counts:
                yield TableDelta(table_name, b"\n".join(map(b"\n".join, counts.items())))

    def iter_segments(self) -> Iterator[tuple[Segment, bytes, bytes]]:
        """Yield each segment with its record lines and its index."""
        for segment in self.snapshot.segments:
            offset, lines_size, index_size = self._spooled_segments[segment]
            self._spool_file.seek(offset)
            yield segment, self._spool_file.read(lines_size), self._spool_file.read(index_size)

    def _read_table(self, table_name: str) -> None:
        cursor = 0
        while True:
            page = self._catch_up(table_name=table_name, cursor=cursor)
            self._table_deltas[table_name].append(TableDelta(table_name, page.count_entries))
            if (cursor := page.cursor) == 0:
                return

    def _try_synchronize(self, lock_seconds: float) -> bool:
        """Read what has changed, and return whether nothing was committed meanwhile."""
        store = self._store
        while not self._catch_up(lock_seconds).has_lock and lock_seconds:
            time.sleep(_LOCK_POLL_INTERVAL)
        self.snapshot = store.require_snapshot()
        for segment in self.snapshot.segments:
            if segment not in self._spooled_segments:
                self._spool_segment(segment)
                self._catch_up()  # Otherwise the changelog could be trimmed past this position.
        self.hashes = {name: self._read_hash(name) for name in HASH_NAMES} | self._read_days()
        return self._catch_up().position == self.snapshot.position

    def _read_days(self) -> dict[str, dict[str, str]]:
        """Return the nonempty daily hashes. Those that no longer change are read only once."""
        names = list_daily_hashes(self.snapshot.cursors)
        for name in names[:-_OPEN_DAY_COUNT]:
            if name not in self._closed_days:
                self._closed_days[name] = self._read_hash(name)
        days = self._closed_days | {
            name: self._read_hash(name) for name in names[-_OPEN_DAY_COUNT:]
        }
        return {name: days[name] for name in names if days[name]}

    def _read_hash(self, name: str) -> dict[str, str]:
        with translate_errors():
            fields = self._store.redis.hgetall(self._store.keys.prefix + name)
        return {field.decode(): value.decode() for field, value in fields.items()}

    def _spool_segment(self, segment: Segment) -> None:
        [lines] = self._store.read_ranges([ByteRange(segment.name, 0, segment.size)])
        index_bytes = self._store.read_segment_index(segment)
        offset = self._spool_file.tell()
        self._spooled_segments[segment] = _SpooledSegment(offset, len(lines), len(index_bytes))
        self._spool_file.writelines([lines, index_bytes])

    def _catch_up(
        self, lock_seconds: float = 0, table_name: str | None = None, cursor: int = 0
    ) -> ChangelogPage:
        """Call `ModelStore.read_changelog`, keep the entries' table deltas and return the page."""
        page = self._store.read_changelog(self._position, lock_seconds, table_name, cursor)
        for entry in page.entries:
            for delta in entry.model_delta.tables:
                self._table_deltas[delta.name].append(delta)
        self._position = page.position
        return page


class StagedRestore(StagingArea):
    """Writes a model under temporary keys, which `commit` renames atomically."""

    def __init__(self, store: ModelStore, model_name: str) -> None:
        """Raises `UsageError` if the target model already has a commit."""
        super().__init__(store)
        self._model_name = model_name
        snapshot = store.read_snapshot()
        if snapshot is not None and snapshot.position.byte_offset:
            raise self._build_conflict_error()
        store.check_writable()

    def stage_hash(self, name: str, fields: dict[str, str]) -> None:
        """Stage `fields` as the hash `name`, which is one of `ModelBackup.hashes`."""
        if name == "meta":
            # With a new commit id, no running replica can mistake this model for its own.
            fields = fields | {"stamp": generate_id()}
        self.stage_key("HSET", self._store.keys.prefix + name, flatten_fields(fields))

    def commit(self) -> None:
        """Rename all staged keys to the model's keys, or raise and rename none."""
        keys = self._store.keys
        self.stage_key("SADD", keys.tables, self.table_names)
        script_keys = [keys.meta, keys.offsets]
        for temporary_key, target_key, _ in self.staged_keys:
            script_keys += [temporary_key, target_key]
        status = self._store.run_script("restore", script_keys)
        if status == b"exists":
            raise self._build_conflict_error()
        if status == b"missing":
            raise RetriableError(
                "Redis expired or evicted a staged key, so nothing was imported. Try again."
            )

    def _build_conflict_error(self) -> UsageError:
        return UsageError(
            f"Redis already holds a model named '{self._model_name}', and an import never "
            "overwrites one. Use a different --model or --redis."
        )
