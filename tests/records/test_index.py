import numpy as np

from stream_nb.native.columns import StringColumn
from stream_nb.records.index import INDEX_ENTRY, RecordIndex, hash_ids


def compute_keys(ids, seed):
    return hash_ids(StringColumn.from_items(ids), seed).tolist()


def test_key_depends_on_the_id_and_the_seed_but_not_on_the_row():
    ids = ["a", "", "é", "ab", "a\n", "退款", "\0", "\0\0", "😀"]

    keys = compute_keys(ids, seed=7)

    assert keys == [compute_keys([id], seed=7)[0] for id in ids]
    assert len({*keys, *compute_keys(ids, seed=8)}) == 2 * len(ids)


def test_index_finds_the_newest_position_across_growth_and_eviction():
    index = RecordIndex()
    generator = np.random.default_rng(0)
    keys = generator.integers(0, 2**64, 20_000, np.uint64)
    newest_positions = {}
    for start in range(0, 300_000, 10_000):
        entries = np.zeros(1000, INDEX_ENTRY)
        entries["key"] = generator.choice(keys, 1000)
        entries["size"] = 10
        index.add_entries(entries, start)
        entry_positions = range(start, start + 10_000, 10)
        newest_positions.update(zip(entries["key"].tolist(), entry_positions, strict=True))
        min_position = max(0, start - 100_000)
        index.evict_before(min_position)

    positions, sizes = index.find_records(keys)

    actual = dict(zip(keys[sizes > 0].tolist(), positions[sizes > 0].tolist(), strict=True))
    assert actual == {
        key: position for key, position in newest_positions.items() if position >= min_position
    }
