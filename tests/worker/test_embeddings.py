"""`--embed`, with a real sentence model from the Hugging Face hub."""

import json
import shutil
import sys

import pytest
from huggingface_hub import hf_hub_download

from stream_nb import NaiveBayes
from stream_nb.errors import UsageError
from stream_nb.native.columns import BytesColumn
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.tokenizer.sentence_model import SentenceModel, pin_sentence_model
from stream_nb.tokenizer.tokenizer import Tokenizer
from stream_nb.worker.batch_limit import EmbeddingLimit
from tests.model.harness import ModelHarness, parse_tables
from tests.support.api import ApiProcess
from tests.worker.test_late_labels import evict_records, wait_for_class_counts

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
EXAMPLES = [
    ({"text": "my dog keeps barking"}, "pets"),
    ({"text": "please refund this payment"}, "money"),
    ({"text": "our cat will not eat"}, "pets"),
    ({"text": "the invoice is overdue"}, "money"),
    ({"text": "feeding a hamster"}, "pets"),
    ({"text": "bank transfer failed"}, "money"),
]
#: They share no word with the examples.
EVENTS = [({"text": "sick puppy"}, "pets"), ({"text": "credit card charges"}, "money")]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentence-model")
    for name in ("onnx/model_quantized.onnx", "tokenizer.json"):
        shutil.copy(hf_hub_download(MODEL_NAME, name), directory)
    return directory


def get_sums(model):
    entries = parse_tables(model.dump_tables())
    return {key: value for key, value in entries.items() if key[0].startswith("sums:")}


def test_the_estimator_classifies_unseen_words_by_meaning(model_directory):
    estimator = NaiveBayes(embed=["text"], embedding_model=model_directory)
    for features, label in EXAMPLES:
        estimator.learn_one(features, label)
    assert [estimator.predict_one(event) for event, _ in EVENTS] == ["pets", "money"]
    assert estimator.explain_one(EVENTS[0][0]).evidence[0].token == "(embedding)"


def test_stored_features_need_no_sentence_model_and_keep_their_digest():
    rows = [b'{"Text": ["caf\\u00e9", "open"], "n": 1 }', b'{"text": " "}', b"{}"]
    tokens = Tokenizer(Settings(embed=("text",))).tokenize(rows)
    assert tokens.vectors.components.sizes.tolist() == [384, 0, 0]

    stored_rows = tokens.vectors.append_embeddings(BytesColumn.from_items(rows))
    stored = Tokenizer(Settings(embed=("text",), embedding_model="/missing")).tokenize(stored_rows)
    assert list(stored.vectors.components) == list(tokens.vectors.components)
    assert stored.digests.tolist() == Tokenizer(Settings()).tokenize(rows).digests.tolist()


def test_a_worker_keeps_exact_sums_through_corrections_export_and_drop_field(
    stack, make_stack, model_directory, tmp_path
):
    worker = stack.start_worker("--embed", "text", "--explain", "1")
    messages = [
        {"id": f"example-{index}", "features": features, "label": label}
        for index, (features, label) in enumerate(EXAMPLES)
    ]
    messages += [{"id": label, "features": features} for features, label in EVENTS]
    stack.produce(messages)
    predictions = stack.read_predictions(2)
    assert [prediction["prediction"] for prediction in predictions] == ["pets", "money"]
    assert predictions[0]["evidence"][0]["token"] == "(embedding)"

    # A late label, its correction, a retraction, and a message with a malformed stored embedding.
    stack.produce([{"id": "pets", "label": "money"}])
    worker.wait_until_committed(9)
    stack.produce(
        [
            {"id": "pets", "label": "pets"},
            {"id": "example-0", "retract": True},
            {"features": {"stream-nb.embedding.text": "?"}},
        ]
    )
    worker.wait_until_committed(12)
    [dead_letter] = stack.read_topic(stack.dead_letter, 1)
    assert dict(dead_letter.headers())["stream-nb.reason"] == b"bad-vector"
    expected = get_sums(ModelHarness([*EXAMPLES[1:], EVENTS[0]], embed=("text",)).model)
    assert get_sums(Replica.open(stack.build_settings()).model) == expected
    assert stack.redis.hget(stack.get_key("sums:value:text"), "count\tpets") == "3"

    # The copy has the embedding settings, and takes the same files from a directory.
    copy = make_stack()
    assert stack.run_command("export", tmp_path / "model.zip").returncode == 0
    assert copy.run_command("import", tmp_path / "model.zip").returncode == 0
    assert get_sums(Replica.open(copy.build_settings()).model) == expected
    result = copy.run_command(
        "predict", json.dumps(EVENTS[1][0]), "--json", "--embedding-model", model_directory
    )
    assert json.loads(result.stdout)["prediction"] == "money"
    result = copy.run_command("run")
    assert result.returncode == 2
    assert "--embed" in result.stderr

    assert b"stream-nb.embedding.text" in read_records(stack)
    assert stack.run_command("drop-field", "text", "--yes").returncode == 0
    assert not stack.redis.exists(stack.get_key("sums:value:text"))
    assert b"stream-nb.embedding" not in read_records(stack)


def test_sent_rows_and_labels_of_evicted_events_are_embedded_and_served(stack, tmp_path):
    lines = [json.dumps({"features": features, "label": label}) for features, label in EXAMPLES]
    (tmp_path / "examples.jsonl").write_text("\n".join(lines))
    assert stack.run_command("send", tmp_path / "examples.jsonl").returncode == 0
    worker = stack.start_worker("--embed", "text", "--remember-size", "128KiB")
    event, label = EVENTS[0]
    stack.produce([{"id": "late", "features": event}])
    worker.wait_until_committed(len(EXAMPLES) + 1)
    evict_records(stack, worker, ["late"], is_labeled=False)
    stack.produce([{"id": "late", "label": label}])
    wait_for_class_counts(stack, worker, {"pets": 4, "money": 3})
    expected = get_sums(ModelHarness([*EXAMPLES, EVENTS[0]], embed=("text",)).model)
    assert get_sums(Replica.open(stack.build_settings()).model) == expected

    with ApiProcess(stack, "--embed", "text").wait_until_ready() as api:
        _, prediction = api.post("/v1/predict", {"features": EVENTS[1][0]})
    assert prediction["prediction"] == "money"


def read_records(stack):
    keys = stack.redis.scan_iter(stack.get_key("ids:*"), count=10_000)
    return "".join(map(stack.redis.get, keys)).encode()


def test_other_model_files_than_the_stored_ones_are_refused(model_directory, tmp_path):
    digest = pin_sentence_model(Settings(embed=("text",))).embedding_digest
    changed_directory = shutil.copytree(model_directory, tmp_path / "changed")
    with (changed_directory / "tokenizer.json").open("a") as file:
        file.write("\n")
    settings = Settings(
        embed=("text",), embedding_model=str(changed_directory), embedding_digest=digest
    )
    with pytest.raises(UsageError, match="Embedding model mismatch"):
        Tokenizer(settings).tokenize([b'{"text": "hello"}'])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"embedding_model": MODEL_NAME}, "no effect without --embed"),
        ({"embed": ("text*",)}, "cannot be a glob"),
        ({"embed": ("text",), "fields": (("t*", "ignore"),)}, "makes it 'ignore'"),
        ({"embed": ("text",), "embedding_model": "/no/such/directory"}, "is not a directory"),
        ({"embed": ("text",), "embedding_model": "/"}, "has no onnx/model_quantized.onnx"),
    ],
)
def test_unusable_options_are_a_usage_error(options, expected):
    with pytest.raises(UsageError, match=expected):
        pin_sentence_model(Settings(**options))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match="--embed requires the embeddings extra"):
        SentenceModel(MODEL_NAME)


@pytest.mark.parametrize("seconds_per_text", [0.002, 0.03, 0.4])
def test_a_batch_is_limited_to_what_embeds_in_half_a_second(seconds_per_text):
    limit = EmbeddingLimit()
    for _ in range(10):
        limit.record_batch(limit.max_messages, 0)  # labels need no embedding
    for _ in range(10):
        limit.record_batch(limit.max_messages, limit.max_messages * seconds_per_text)
    assert 0.2 < limit.max_messages * seconds_per_text <= 0.5
