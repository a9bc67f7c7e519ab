"""`drop-field`: rewrites every record without the dropped fields, and recounts its example.

Which field pairs and triples an example has depends on all of its fields. So each retained example
is unlearned with its old features, and counted again with those that its record now has.
"""

from bisect import bisect_right
from itertools import chain, compress
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.structs import replace

from stream_nb.learner.batch import DEFAULT_LAYOUT_HEADER, NO_FEATURES
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.native.arrays import UInt64Array
from stream_nb.native.columns import StringColumn
from stream_nb.records.edits import rename_classes
from stream_nb.records.index import INDEX_ENTRY, get_version_key, hash_ids
from stream_nb.records.lookup_state import LookupState
from stream_nb.records.schema import OriginalMessage, Record, parse_records
from stream_nb.records.segments import (
    LABEL_LOG,
    ByteRange,
    RecordLogDelta,
    RecordLogWrite,
    Segment,
)
from stream_nb.replication.editing.file_digests import update_file_digests
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.store.staging import StagingArea

#: The new key of a record that is deleted.
_NO_KEY = 0
_UNLIMITED_BYTES = 2**40
_VERSION = np.dtype(
    [("version_key", "u8"), ("is_labeled", "?"), ("timestamp", "i8"), ("key", "u8"), ("id", "u8")]
)
_encode_json = msgspec.json.Encoder().encode


class _SegmentContents(NamedTuple):
    """The current records of a segment."""

    keys: UInt64Array
    records: list[Record]
    #: Without the dropped fields.
    features: list[bytes]


class RecordRedactor:
    """Stages new record logs, and changes the replica's counts to match them."""

    def __init__(self, replica: Replica, settings: Settings, staging: StagingArea) -> None:
        """`settings.fields` must ignore the dropped fields."""
        self._replica = replica
        self._staging = staging
        self._decoder = Decoder(
            Settings(
                fields=settings.fields,
                tokenizer_version=settings.tokenizer_version,
                max_message_size=_UNLIMITED_BYTES,
            )
        )
        self._segments = [list(segments.values()) for segments in replica.records.segments]
        #: The keys that change, sorted, and their replacements.
        self._old_keys: UInt64Array = np.zeros(0, np.uint64)
        self._new_keys: UInt64Array = np.zeros(0, np.uint64)
        self.evicted_token_count = 0

    def rewrite_logs(self, lookup_state: LookupState | None) -> RecordLogWrite:
        """Return the write that replaces each segment by a staged one, at an unused position."""
        if self._replica.settings.id_scope == "event":
            self._merge_versions()
        watermarks = self._replica.records.watermarks
        end_positions = list(watermarks.end_positions)
        new_segments: list[Segment] = []
        for segment in chain(*self._segments):
            new_segments.append(self._rewrite_segment(segment, end_positions[segment.log]))
            end_positions[segment.log] = new_segments[-1].end
        if lookup_state is not None:
            lookup_state = _relocate_lookup_state(
                lookup_state,
                [
                    *(s.start for s in self._segments[LABEL_LOG]),
                    watermarks.end_positions[LABEL_LOG],
                ],
                [*(s.start for s in new_segments if s.log == LABEL_LOG), end_positions[LABEL_LOG]],
            )
        return RecordLogWrite(
            RecordLogDelta(
                replace(watermarks, end_positions=end_positions),
                new_segments,
                evicted_segments=list(chain(*self._segments)),
                lookup_state=lookup_state,
            )
        )

    def _read_segment(self, segment: Segment) -> _SegmentContents:
        store = self._replica.store
        [lines] = store.read_ranges([ByteRange(segment.name, 0, segment.size)])
        index = np.frombuffer(store.read_segment_index(segment), INDEX_ENTRY)
        is_current = [line.startswith(b"[") for line in lines.split(b"\n")[:-1]]
        records = rename_classes(parse_records(lines), dict(self._replica.settings.class_aliases))
        values = [
            b'{"features":%b}' % (record.features if record.has_features else NO_FEATURES)
            for record in records
        ]
        decoded = self._decoder.decode(MessageBatch.from_values(values), generate_ids=False)
        keys = index["key"][np.flatnonzero(is_current)]
        return _SegmentContents(keys, records, list(decoded.features))

    def _merge_versions(self) -> None:
        """Assign the keys of `--id-scope event`, which depend on the features.

        Events of one id that differed only in dropped fields are now one, with the latest label.
        """
        versions = np.concatenate(
            [np.zeros(0, _VERSION), *map(self._list_versions, chain(*self._segments))]
        )
        # The sort is stable, so a tie goes to the record that was written last.
        versions = versions[
            np.lexsort((versions["timestamp"], versions["is_labeled"], versions["version_key"]))
        ]
        is_kept = np.ones(len(versions), np.bool_)
        is_kept[:-1] = versions["version_key"][:-1] != versions["version_key"][1:]
        newest_versions = versions["version_key"][versions["key"] == versions["id"]]
        is_newest = np.isin(versions["version_key"], newest_versions)
        new_keys = np.where(is_newest, versions["id"], versions["version_key"])
        new_keys[~is_kept] = _NO_KEY
        changed_rows = np.flatnonzero(new_keys != versions["key"])
        changed_rows = changed_rows[np.argsort(versions["key"][changed_rows])]
        self._old_keys = versions["key"][changed_rows]
        self._new_keys = new_keys[changed_rows]

    def _list_versions(self, segment: Segment) -> np.ndarray:
        keys, records, features = self._read_segment(segment)
        ids = StringColumn.from_items(record.id for record in records)
        id_keys = hash_ids(ids, self._replica.records.seed)
        digests = self._replica.learner.tokenize_features(features).digests
        versions = np.zeros(len(records), _VERSION)
        versions["version_key"] = get_version_key(id_keys, digests)
        versions["is_labeled"] = segment.log == LABEL_LOG
        versions["timestamp"] = [record.timestamp for record in records]
        versions["key"] = keys
        versions["id"] = id_keys
        return versions[np.flatnonzero([record.has_features for record in records])]

    def _replace_keys(self, keys: UInt64Array) -> UInt64Array:
        if not self._old_keys.size:
            return keys
        indexes = np.minimum(np.searchsorted(self._old_keys, keys), len(self._old_keys) - 1)
        return np.where(self._old_keys[indexes] == keys, self._new_keys[indexes], keys)

    def _rewrite_segment(self, segment: Segment, start: int) -> Segment:
        keys, records, features = self._read_segment(segment)
        keys = self._replace_keys(keys)
        is_kept = keys != _NO_KEY
        update_file_digests(self._replica, records, features)
        old_examples = []
        new_examples = []
        for record, new_features, keeps_record in zip(records, features, is_kept, strict=True):
            is_changed = record.has_features and bytes(record.features) != new_features
            if record.is_learned and (is_changed or not keeps_record):
                old_examples.append(replace(record))
                new_examples += [record] if keeps_record else []
            if is_changed:
                record.features = Raw(new_features)
            if record.waiting_message is not None:
                record.waiting_message = _rebuild_message(record, record.waiting_message)
        if old_examples:
            learner = self._replica.learner
            self.evicted_token_count += learner.recount_examples(old_examples, new_examples)

        records = list(compress(records, is_kept))
        # An empty segment would share its position with the next, so it keeps one erased line.
        lines = [_encode_json(record) + b"\n" for record in records] or [b" \n"]
        index = np.zeros(len(lines), INDEX_ENTRY)
        index["key"][: len(records)] = keys[is_kept]
        index["size"] = list(map(len, lines))
        segment = replace(
            segment,
            start=start,
            size=sum(map(len, lines)),
            record_count=len(lines),
            erased_count=len(lines) - len(records),
            waiting_count=sum(record.waiting_message is not None for record in records),
        )
        compressed_size = self._staging.stage_segment(segment, b"".join(lines), index.tobytes())
        return replace(segment, compressed_size=compressed_size)


def _rebuild_message(record: Record, message: OriginalMessage) -> OriginalMessage:
    """Return a waiting label's `message` in the default layout: the original may have any field."""
    value: dict[str, object] = {"id": record.id, "label": record.label}
    if record.labeller is not None:
        value["labeller"] = record.labeller
    if record.has_features:
        value["features"] = record.features
    headers = [header for header in message.headers or () if header != DEFAULT_LAYOUT_HEADER]
    return OriginalMessage(message.key, _encode_json(value), [*headers, DEFAULT_LAYOUT_HEADER])


def _relocate_lookup_state(
    state: LookupState, old_boundaries: list[int], new_boundaries: list[int]
) -> LookupState:
    """Move each position in the label log to the new start of its segment, or to the new end."""

    def relocate(position: int) -> int:
        index = bisect_right(old_boundaries, position)
        return new_boundaries[index - 1] if index else position

    samples = tuple(
        replace(sample, label_log_position=relocate(sample.label_log_position))
        for sample in state.samples
    )
    position = relocate(state.watermark.label_log_position)
    return replace(
        state, samples=samples, watermark=replace(state.watermark, label_log_position=position)
    )
