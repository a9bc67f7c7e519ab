"""Reads records directly from Redis, without a replica of the model.

An updated record moves to the end of a record log, so both searches also cover what is appended
while they run.
"""

from collections.abc import Iterator, Sequence

from stream_nb.native.columns import StringColumn
from stream_nb.records.edits import rename_classes
from stream_nb.records.schema import Record, parse_records
from stream_nb.records.segments import LABEL_LOG, ByteRange, Segment
from stream_nb.store.client import ModelStore

#: How many times the list of segments is read. Each pass covers the appends during the last one.
_SCAN_PASSES = 4


def scan_labeled_records(store: ModelStore) -> Iterator[Record]:
    """Yield every record that has a label version. One updated meanwhile is yielded again."""
    aliases = store.require_snapshot().edits.class_aliases
    for segment, scanned_prefix in _scan_segments(store):
        if segment.log == LABEL_LOG:
            start = scanned_prefix.size if scanned_prefix else 0
            [lines] = store.read_ranges([ByteRange(segment.name, start, segment.size - start)])
            yield from rename_classes(parse_records(lines), aliases)


def find_records(store: ModelStore, ids: Sequence[str]) -> dict[str, list[Record]]:
    """Return the records of each of `ids` that is in the record store.

    An id's current record comes first. Those of its earlier features follow, latest label first.
    """
    # Imported here because they load numba, which `scan_labeled_records` does not need.
    import numpy as np

    from stream_nb.records.index import INDEX_ENTRY, get_key_family, hash_ids

    snapshot = store.require_snapshot()
    id_keys = hash_ids(StringColumn.from_items(ids), snapshot.seed)
    records_by_key: dict[int, Record] = {}
    for segment, scanned_prefix in _scan_segments(store):
        index_bytes = store.read_segment_index(segment)
        index = np.frombuffer(index_bytes, INDEX_ENTRY)[: segment.record_count]
        rows = np.flatnonzero(np.isin(get_key_family(index["key"]), get_key_family(id_keys)))
        rows = rows[rows >= (scanned_prefix.record_count if scanned_prefix else 0)]
        if not rows.size:
            continue
        sizes = index["size"].astype(np.int64)
        starts = np.cumsum(sizes) - sizes
        ranges = [ByteRange(segment.name, int(starts[row]), int(sizes[row])) for row in rows]
        for key, line in zip(index["key"][rows].tolist(), store.read_ranges(ranges), strict=True):
            for record in parse_records(line):  # An erased record parses as none.
                records_by_key[key] = record

    rename_classes(list(records_by_key.values()), snapshot.edits.class_aliases)
    current_keys = dict(zip(ids, id_keys.tolist(), strict=True))
    records_by_id: dict[str, list[Record]] = {}
    for key, record in sorted(records_by_key.items(), key=lambda item: -item[1].labeled_at):
        if record.id in current_keys:
            versions = records_by_id.setdefault(record.id, [])
            versions.insert(0 if key == current_keys[record.id] else len(versions), record)
    return records_by_id


def _scan_segments(store: ModelStore) -> Iterator[tuple[Segment, Segment | None]]:
    """Yield `(segment, None)` for each segment, and `(segment, previous state)` if it grows."""
    scanned_segments: dict[str, Segment] = {}
    for _ in range(_SCAN_PASSES):
        for segment in store.require_snapshot().segments:
            scanned_prefix = scanned_segments.get(segment.name)
            if scanned_prefix is None or scanned_prefix.size < segment.size:
                scanned_segments[segment.name] = segment
                yield segment, scanned_prefix
