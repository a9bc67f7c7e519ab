"""The limits on tokens and fields, through a real worker into Redis."""

import json
import uuid
from random import Random

MAX_TOKENS = 2000
MAX_FIELDS = 20
EXAMPLES_PER_ROUND = 10_000


def generate_examples(random, count):
    """Yield examples in which the color determines the class, and the request id is unique."""
    for _ in range(count):
        color = random.randrange(50)
        features = {"color": f"c{color}", "request": uuid.UUID(int=random.getrandbits(128)).hex}
        yield {"features": features, "label": f"class{color % 3}"}


def count_stored_entries(stack):
    table_names = stack.redis.smembers(stack.get_key("tables"))
    return sum(stack.redis.hlen(stack.get_key(name)) for name in table_names)


def test_unique_values_and_fields_stay_bounded_and_evict_no_informative_token(stack):
    random = Random(0)
    sent_count = 0
    worker = stack.start_worker("--max-tokens", str(MAX_TOKENS), "--max-fields", str(MAX_FIELDS))

    def train_model(examples):
        nonlocal sent_count
        stack.produce(examples)
        sent_count += len(examples)
        worker.wait_until_committed(sent_count)

    train_model([{"features": {"color": "rare"}, "label": "class0"}])
    entry_counts = []
    for _ in range(4):
        train_model(list(generate_examples(random, EXAMPLES_PER_ROUND)))
        entry_counts.append(count_stored_entries(stack))
    assert entry_counts[-1] < 1.2 * entry_counts[0] < 3 * MAX_TOKENS
    assert worker.get_metric("accuracy_ratio") > 0.99
    assert worker.get_metric("forgotten_total", kind="token") > 4 * EXAMPLES_PER_ROUND - MAX_TOKENS

    # At the token limit, a new word is still learned, and survives further unique values.
    train_model([{"features": {"note": "brand new"}, "label": "class1"}] * 5)
    train_model(
        [
            {"features": {f"field{index}": "x"}, "label": "class2"}
            for index in range(10 * MAX_FIELDS)
        ]
    )
    train_model(list(generate_examples(random, EXAMPLES_PER_ROUND)))

    tables = json.loads(stack.run_command("table", "--json").stdout)
    assert tables["words"]["note"]["new"] == {"class1": 5}
    assert len(tables["fields"]) <= MAX_FIELDS
    assert tables["fields"]["color"]["rare"] == {"class0": 1}
    assert sum(tables["totals"]["fields"]["color"].values()) == 5 * EXAMPLES_PER_ROUND + 1
    assert sum(tables["classes"].values()) == sent_count
