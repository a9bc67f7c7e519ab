"""The Python API, with a real worker and a Redis that the test can stop."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stream_nb import LiveModel, NaiveBayes
from stream_nb.errors import FatalError, UsageError
from stream_nb.operations.export import export_model
from tests.support import wait_until

CLASS_NAMES = ("billing", "bug", "outage")


def generate_examples(count, seed):
    rng = random.Random(seed)
    for label in rng.choices(CLASS_NAMES, k=count):
        words = [label, *rng.choices([*CLASS_NAMES, "please", "help", "today", "again"], k=30)]
        yield {"text": " ".join(words), "size": rng.randrange(100)}, label


def allow_rounding(published):
    """Return what a replica must predict. The last published digit may differ."""
    keys = ("confidence", "probabilities", "novelty")
    return published | {"id": None} | {key: pytest.approx(published[key], abs=2e-4) for key in keys}


def predict_in_four_threads(predict, rows):
    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(predict, rows))


def test_redis_and_an_export_predict_as_the_worker_does_from_any_thread(
    make_stack, start_redis, cleanup, tmp_path
):
    redis = start_redis()
    stack = make_stack(redis_url=redis.url)
    examples = [{"features": x, "label": y} for x, y in generate_examples(300, seed=1)]
    rows = [features for features, _ in generate_examples(300, seed=2)]
    worker = stack.start_worker("--field", "size:category")
    stack.produce(examples[:100])
    worker.wait_until_committed(100)
    live = cleanup.enter_context(LiveModel.from_redis(redis.url, stack.model))
    assert live.predict_one(rows[0])["learned"] == 100

    stack.produce([*examples[100:], *({"features": features} for features in rows)])
    expected = list(map(allow_rounding, stack.read_predictions(len(rows))))
    wait_until(lambda: live.predict_one(rows[0])["learned"] == 300, "the replica to follow")
    worker.wait_until_committed(600)
    worker.stop()
    export_model(stack.build_settings(), tmp_path / "model.zip")
    stack.redis.save()
    redis.kill()
    wait_until(lambda: live.staleness > 0.5, "the outage to show")

    exported = LiveModel.from_export(tmp_path / "model.zip")
    for model in (live, exported):
        predictions = model.predict_many(rows)
        assert predictions == expected
        assert predict_in_four_threads(model.predict_one, rows) == predictions
    cautious = LiveModel.from_export(tmp_path / "model.zip", min_confidence=1, top=1, explain=2)
    prediction = cautious.predict_one({"text": "help"})
    assert (prediction["reason"], len(prediction["probabilities"])) == ("low-confidence", 1)
    assert prediction["evidence"][0]["token"] == "help"
    with pytest.raises(ValueError, match=r"Row 1 is invalid.*--max-message-size"):
        exported.predict_many([{}, {"text": "a" * 2**20}])

    redis.start()
    wait_until(lambda: live.staleness < 0.5, "the replica to be reloaded")
    assert live.predict_many(rows) == expected


def test_a_missing_model_a_corrupt_export_and_a_wrong_option_are_named(redis_url, tmp_path):
    with pytest.raises(FatalError, match="no model named 'missing'"):
        LiveModel.from_redis(redis_url, "missing")
    (tmp_path / "model.zip").write_text("text")
    with pytest.raises(UsageError, match="not an export"):
        LiveModel.from_export(tmp_path / "model.zip")
    with pytest.raises(TypeError, match="'threshold'"):
        LiveModel.from_redis(redis_url, threshold=0.5)
    with pytest.raises(ValueError, match="min_confidence"):
        LiveModel.from_redis(redis_url, min_confidence=80)


def test_threads_may_share_one_estimator():
    model = NaiveBayes()
    predict_in_four_threads(lambda item: model.learn_one(*item), generate_examples(600, seed=3))
    rows = [features for features, _ in generate_examples(2000, seed=4)]
    assert model.explain_one(rows[0]).learned == 600
    expected = list(map(model.predict_proba_one, rows))
    assert predict_in_four_threads(model.predict_proba_one, rows) == expected
