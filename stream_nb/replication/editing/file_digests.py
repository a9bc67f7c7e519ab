"""Keeps what a file last said about an id comparable once its rows lack a field."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from stream_nb.learner.batch import NO_FEATURES, RowKind
from stream_nb.learner.file_rows import UNKNOWN_FILE_DIGEST
from stream_nb.learner.rule_state import compute_file_digests, hash_names
from stream_nb.native.columns import StringColumn
from stream_nb.records.index import hash_ids
from stream_nb.records.schema import Record
from stream_nb.replication.replica import Replica

#: The kind, the label and the labeller of a row.
type _RowContent = tuple[RowKind, str | None, str | None]


def update_file_digests(replica: Replica, records: list[Record], features: list[bytes]) -> None:
    """Set the file digests of `records` to those of the same rows with the new `features`.

    A digest cannot be inverted, so each row that the record suggests is tried. If none matches,
    as after `forget`, the digest becomes UNKNOWN_FILE_DIGEST.
    """
    features = [item for record, item in zip(records, features, strict=True) if record.file_digest]
    records = [record for record in records if record.file_digest]
    if not records:
        return
    old_names: dict[str | None, list[str]] = defaultdict(list)
    for old_name, name in replica.settings.class_aliases:
        old_names[name].append(old_name)
    candidates = [
        (index, *content)
        for index, record in enumerate(records)
        for content in _iter_row_contents(record, old_names)
    ]
    record_indexes, kind_column, labels, labellers = map(list, zip(*candidates, strict=True))
    kinds = np.array(kind_column)
    ids = StringColumn.from_items(record.id for record in records)
    keys = hash_ids(ids, replica.records.seed)[record_indexes]
    # The last item stands for the features of a label or a retraction.
    feature_indexes = np.where(kinds <= RowKind.EXAMPLE, record_indexes, -1)

    def compute_digests(items: list[bytes]) -> list[int]:
        digests = replica.learner.tokenize_features([*items, NO_FEATURES]).digests[feature_indexes]
        columns = (keys, kinds, digests, hash_names(labels), hash_names(labellers))
        return list(map(int, compute_file_digests(*columns)))

    old_features = [bytes(item.features) if item.has_features else NO_FEATURES for item in records]
    new_digests = dict(zip(compute_digests(old_features), compute_digests(features), strict=True))
    for record in records:
        record.file_digest = new_digests.get(record.file_digest, UNKNOWN_FILE_DIGEST)
        record.earlier_file_digests = tuple(
            new_digests.get(digest, UNKNOWN_FILE_DIGEST) for digest in record.earlier_file_digests
        )


def _iter_row_contents(
    record: Record, old_names: dict[str | None, list[str]]
) -> Iterator[_RowContent]:
    yield RowKind.EVENT, None, None
    for version in (record.current_version, *record.label_history):
        if version.label is None:
            yield RowKind.RETRACTION, None, version.labeller
            continue
        for label in (version.label, *old_names[version.label]):
            yield RowKind.EXAMPLE, label, version.labeller
            yield RowKind.LABEL, label, version.labeller
