"""Detects ids that name many events, such as host names, under `--id-scope entity`."""

from collections import defaultdict

from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.native.arrays import UInt64Array

#: An entity is often sent when it is opened, edited and solved. More versions suggest reuse.
_MAX_ENTITY_VERSIONS = 3
_MIN_REUSED_FRACTION = 0.5


class IdReuseDetector:
    def __init__(self) -> None:
        self._digests_by_id: dict[str, set[int]] = defaultdict(set)

    def add_rows(self, decoded: DecodedBatch, digests: UInt64Array) -> None:
        rows = zip(decoded.kinds.tolist(), decoded.ids, digests.tolist(), strict=True)
        for kind, event_id, digest in rows:
            if kind <= RowKind.EXAMPLE and event_id:
                self._digests_by_id[event_id].add(digest)

    def diagnose_reuse(self) -> str | None:
        """Return a warning if most distinct events belong to an id that has many."""
        counts = {event_id: len(digests) for event_id, digests in self._digests_by_id.items()}
        reused_count = sum(count for count in counts.values() if count > _MAX_ENTITY_VERSIONS)
        if reused_count <= _MIN_REUSED_FRACTION * sum(counts.values()):
            return None
        event_id = max(counts, key=counts.__getitem__)
        return (
            f"Ids look reused: {event_id!r} has {counts[event_id]} different sets of features in "
            "the sample, and an id keeps only one label. If an id names many events, as a host "
            "name does, pass --id-scope event."
        )
