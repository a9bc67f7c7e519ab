"""Reverting wrong labels restores the published accuracy with no further label, on real servers."""

from itertools import chain
from uuid import uuid4

from tests.operations.mislabeling import (
    TEST_EXAMPLES,
    compute_accuracy,
    generate_examples,
    generate_mislabeled,
    make_retractions,
)
from tests.operations.tickets import create_repairs_topic, produce_and_wait, start_two_workers
from tests.support import wait_until


def measure_accuracy(stack):
    """Return the accuracy of the predictions that the workers publish for `TEST_EXAMPLES`."""
    ids = [uuid4().hex for _ in TEST_EXAMPLES]
    pairs = zip(ids, TEST_EXAMPLES, strict=True)
    produce_and_wait(stack, [{"id": id, "features": example["features"]} for id, example in pairs])
    classes = {message["id"]: message["prediction"] for message in stack.read_predictions()}
    return compute_accuracy([classes[id] for id in ids])


def undo_labeller(stack, get_report, labeller):
    report = get_report(stack, "undo", "--labeller", labeller, "--yes")
    assert (report["state"], report["ids"]) == ("applied", 300)


def test_undo_retractions_and_corrections_restore_the_accuracy(stack, get_report, tmp_path):
    worker = create_repairs_topic(stack).start_worker()
    produce_and_wait(stack, generate_examples("good", 50_000))
    min_accuracy = measure_accuracy(stack) - 0.01
    assert min_accuracy > 0.96

    produce_and_wait(stack, generate_mislabeled("undone"))
    assert measure_accuracy(stack) < 0.5
    undo_labeller(stack, get_report, "undone")
    assert measure_accuracy(stack) >= min_accuracy

    retracted = produce_and_wait(stack, generate_mislabeled("retracted"))
    assert measure_accuracy(stack) < 0.5
    produce_and_wait(stack, make_retractions(retracted))
    assert measure_accuracy(stack) >= min_accuracy

    produce_and_wait(stack, generate_mislabeled("corrected"))
    corrections = generate_examples("corrected", 300)
    produce_and_wait(stack, [{"id": row["id"], "label": row["label"]} for row in corrections])
    assert measure_accuracy(stack) >= min_accuracy

    pairs = zip(generate_examples("between", 300), generate_mislabeled("mixed"), strict=True)
    produce_and_wait(stack, [*chain.from_iterable(pairs), *generate_examples("after", 10)])
    assert measure_accuracy(stack) < min_accuracy
    undo_labeller(stack, get_report, "mixed")
    assert measure_accuracy(stack) >= min_accuracy

    # The worker that undoes these labels starts later, on a model that was imported.
    produce_and_wait(stack, generate_mislabeled("exported"))
    assert worker.stop() == 0
    get_report(stack, "export", tmp_path / "model.zip")
    stack.delete_keys()
    get_report(stack, "import", tmp_path / "model.zip")
    stack.start_worker()
    assert measure_accuracy(stack) < 0.5
    undo_labeller(stack, get_report, "exported")
    assert measure_accuracy(stack) >= min_accuracy


def test_two_workers_restore_the_accuracy_and_do_so_again_after_a_redis_rollback(
    make_stack, start_redis, get_report
):
    redis = start_redis()
    stack = create_repairs_topic(make_stack(partitions=2, redis_url=redis.url))
    start_two_workers(stack)
    produce_and_wait(stack, generate_examples("good", 5000))
    min_accuracy = measure_accuracy(stack) - 0.01

    retracted = produce_and_wait(stack, generate_mislabeled("retracted"))
    assert measure_accuracy(stack) < 0.5
    produce_and_wait(stack, make_retractions(retracted))
    assert measure_accuracy(stack) >= min_accuracy

    stack.redis.save()
    produce_and_wait(stack, generate_mislabeled("undone"))
    undo_labeller(stack, get_report, "undone")
    assert measure_accuracy(stack) >= min_accuracy

    offsets = stack.redis.hgetall(stack.get_key("offsets"))
    redis.kill()
    redis.start()
    wait_until(lambda: stack.redis.hgetall(stack.get_key("offsets")) == offsets, "the replay")
    assert measure_accuracy(stack) >= min_accuracy
