"""Eviction bounds the count table's memory, and unlearning never brings an evicted token back."""

import tracemalloc
from random import Random

import numpy as np
import pytest

from stream_nb.model.dense_rows import MAX_CACHE_BYTES
from stream_nb.model.eviction import MAX_BYTES_PER_TOKEN
from stream_nb.model.model import Model
from stream_nb.model.steps import NONE, Action
from stream_nb.settings import Settings
from tests.model.harness import ModelHarness, parse_tables
from tests.model.test_deltas import select_counts

MAX_TOKENS = 10_000


def generate_zipf_examples(random, count):
    words = random.zipf(1.1, (count, 60)) % 100_000
    return [
        ({"text": " ".join(f"w{word}" for word in row)}, f"c{random.integers(1000)}")
        for row in words.tolist()
    ]


def generate_long_value_examples(random, count):
    return [
        ({"path": ["ж" * 50 + f"/{value}" for value in row]}, "a")
        for row in random.integers(10**9, size=(count, 15)).tolist()
    ]


@pytest.mark.parametrize("generate", [generate_zipf_examples, generate_long_value_examples])
def test_the_count_table_stays_within_its_size_for_any_classes_and_names(generate):
    random = np.random.default_rng(0)
    ModelHarness(generate(random, 30), max_tokens=10).model.mark_committed()  # loads the kernels
    harness = ModelHarness(max_tokens=MAX_TOKENS)
    tracemalloc.start()
    try:
        for _ in range(150):
            harness.learn(generate(random, 30))
            harness.model.mark_committed()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    max_bytes = MAX_BYTES_PER_TOKEN * MAX_TOKENS
    entries = parse_tables(harness.model.dump_tables())
    assert 0 < sum(harness.model.get_field_sizes().values()) < MAX_TOKENS
    assert len(entries) < 6 * MAX_TOKENS
    # Two tables during a copy. At this size the arrays still double, instead of growing by half.
    assert peak_bytes < 2 * max_bytes * 4 / 3 + 2**21 + MAX_CACHE_BYTES


def learn_noisy_text(harness, random, count):
    """Return the tokens and the steps. The labels are random, so most examples are mistakes."""
    examples = [
        ({"text": " ".join(f"w{random.randrange(30)}" for _ in range(6))}, random.choice("abc"))
        for _ in range(count)
    ]
    harness.learn(examples)
    return harness.tokenize([features for features, _ in examples]), harness.steps


def run_action(model, action, tokens, steps):
    steps = steps.copy()
    steps["action"] = action
    model.run(tokens, steps)


def test_after_evictions_unlearning_only_reduces_entries_and_leaves_none_behind():
    random = Random(0)
    harness = ModelHarness(max_tokens=100)
    runs = []
    for _ in range(20):
        runs.append(learn_noisy_text(harness, random, 10))
        harness.model.mark_committed()
    random.shuffle(runs)

    entries = parse_tables(harness.model.dump_tables())
    assert any(name.startswith("mistakes") for name, _, _ in entries)
    for tokens, steps in runs:
        run_action(harness.model, Action.UNLEARN, tokens, steps)
        previous_entries = entries
        entries = parse_tables(harness.model.dump_tables())
        assert entries.keys() <= previous_entries.keys()
        assert all(0 < value / previous_entries[key] <= 1 for key, value in entries.items())
    assert entries == {}


def test_a_rolled_back_unlearning_restores_no_evicted_token():
    random = Random(0)
    harness = ModelHarness(max_tokens=30)
    tokens, steps = learn_noisy_text(harness, random, 50)
    harness.model.mark_committed()
    expected = parse_tables(harness.model.dump_tables())

    run_action(harness.model, Action.UNLEARN, tokens, steps[-1:])
    run_action(harness.model, Action.RESTORE, tokens, steps[-1:])

    assert parse_tables(harness.model.dump_tables()) == expected


def test_a_token_that_two_workers_evict_at_once_stays_deleted():
    harness = ModelHarness()
    learn_noisy_text(harness, Random(0), 100)
    stored_delta = harness.model.build_delta()
    first = Model(Settings(max_tokens=50))
    second = Model(Settings(max_tokens=50))
    first.apply_delta(stored_delta)
    second.apply_delta(stored_delta)
    second.build_delta()  # Redis rejects this commit

    second.apply_delta(first.build_delta())

    assert parse_tables(second.dump_tables()) == parse_tables(first.dump_tables())


def test_an_example_unlearned_without_its_negative_class_can_be_erased_completely():
    harness = ModelHarness([({"text": "server down"}, "a"), ({"text": "my refund"}, "b")] * 3)
    expected = parse_tables(harness.model.dump_tables())
    features = {"text": "server down zebedee"}
    harness.learn([(features, "b")])
    harness.steps["negative_class"] = NONE
    run_action(harness.model, Action.UNLEARN, harness.tokenize([features]), harness.steps)
    assert "zebedee" in repr(harness.model.dump_tables())

    harness.model.evict_residue(harness.tokenize([features]), [0])

    entries = parse_tables(harness.model.dump_tables())
    assert "zebedee" not in repr(entries)
    assert select_counts(entries) == select_counts(expected)
