"""Finds the records that format 1 or `--id-scope event` stored for other features of an id."""

import numpy as np

from stream_nb.learner.rule_state import OtherVersions
from stream_nb.native.arrays import Int64Array, UInt64Array
from stream_nb.records.index import PREVIOUS_DIGEST, get_key_family, get_version_key


class VersionIndex:
    """The keys that the label log had when it was loaded, by key family.

    Entity scope writes only an id's own key and its previous key, so no key is added later.
    """

    def __init__(self, keys: UInt64Array) -> None:
        self._sorted_keys = np.sort(_swap_halves(keys))
        self._is_deleted = np.zeros(len(keys), np.bool_)

    def __len__(self) -> int:
        return len(self._sorted_keys)

    def find_keys(self, id_keys: UInt64Array) -> UInt64Array:
        """Return the keys in the families of `id_keys`. Some may belong to other ids."""
        first_keys = np.unique(_swap_halves(get_key_family(id_keys)))
        starts = np.searchsorted(self._sorted_keys, first_keys)
        last_keys = first_keys | np.uint64(2**32 - 1)
        sizes = np.searchsorted(self._sorted_keys, last_keys, side="right") - starts
        indexes = np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
        return _swap_halves(self._sorted_keys[indexes[~self._is_deleted[indexes]]])

    def remove_keys(self, keys: UInt64Array) -> None:
        """Stop returning `keys`, which `find_keys` has returned and which have no record."""
        indexes: Int64Array = np.searchsorted(self._sorted_keys, _swap_halves(keys))
        self._is_deleted[indexes] = True


def group_versions(
    record_keys: UInt64Array, id_keys: UInt64Array, row_keys: UInt64Array
) -> OtherVersions:
    """Return the other versions of each of `row_keys`. `id_keys` are those of the records' ids."""
    previous_keys = get_version_key(id_keys, np.array([PREVIOUS_DIGEST]))
    indexes = np.flatnonzero((record_keys != id_keys) & (record_keys != previous_keys))
    indexes = indexes[np.argsort(id_keys[indexes], kind="stable")]
    return OtherVersions(
        record_keys[indexes],
        np.searchsorted(id_keys[indexes], row_keys),
        np.searchsorted(id_keys[indexes], row_keys, side="right"),
    )


def _swap_halves(keys: UInt64Array) -> UInt64Array:
    """Move the key family to the high bits, or back, so that sorting groups each family."""
    return (keys << np.uint64(32)) | (keys >> np.uint64(32))
