"""A model at `--max-tokens`, through a real worker into Redis."""

import numpy as np

from tests.model.test_eviction import generate_zipf_examples
from tests.operations.mislabeling import generate_examples
from tests.operations.tickets import (
    count_committed_messages,
    create_repairs_topic,
    dump_model_keys,
    produce_and_wait,
)


def test_forgetting_an_id_writes_back_none_of_its_evicted_tokens_and_erases_its_fields(stack):
    worker = create_repairs_topic(stack).start_worker("--max-tokens", 3000)
    produce_and_wait(stack, generate_examples("early", 500))
    # Its other words are those of c0, so it is a mistake, and its word pairs are stored.
    text = "k0x1 k0x2 k0x3 k0x4 zebedee quince k0x5 k0x6 k0x7 k0x8"
    private = {"id": "p", "features": {"text": text, "lane12": "x"}, "label": "c1"}
    produce_and_wait(stack, [private])
    assert b"zebedee\tquince" in b"".join(dump_model_keys(stack)["mistakes:word-pair:text"])
    unique_words = [
        {"features": {"text": f"a{index} b{index}"}, "label": "c2"} for index in range(4000)
    ]
    produce_and_wait(stack, unique_words)
    assert b"zebedee" not in b"".join(dump_model_keys(stack).get("mistakes:word-pair:text", {}))
    assert "lane12" in stack.redis.hget(stack.get_key("meta"), "tokens")
    assert worker.stop() == 0
    stack.start_worker("--max-tokens", 3000)

    assert stack.run_command("forget", "p", "--yes").returncode == 0

    stored = repr(dump_model_keys(stack))
    assert "zebedee" not in stored
    assert "lane12" not in stored


def test_a_thousand_classes_stay_bounded_and_sigterm_does_not_wait_for_the_backlog(stack):
    max_tokens = 20_000
    examples = generate_zipf_examples(np.random.default_rng(0), 20_000)
    stack.produce([{"features": features, "label": label} for features, label in examples])
    worker = stack.start_worker("--max-tokens", max_tokens)
    worker.wait_until(lambda: count_committed_messages(stack) >= 4000, "4,000 examples")

    assert worker.stop() == 0

    assert "without finishing" not in worker.read_log()
    assert sum(stack.read_class_counts().values()) == count_committed_messages(stack) < 20_000
    tables = stack.redis.smembers(stack.get_key("tables"))
    entry_count = sum(stack.redis.hlen(stack.get_key(name)) for name in tables if "counts:" in name)
    assert max_tokens < entry_count < 256 / 48 * max_tokens
