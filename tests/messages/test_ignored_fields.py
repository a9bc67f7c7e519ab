"""A field under --field NAME:ignore is dropped before anything is stored or published."""

import base64
import json
import re
import time
from random import Random

import redis

from stream_nb.learner.batch import RowKind, RowOrigins, TokenizedBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.settings import TOKENIZER_VERSION, Settings
from stream_nb.tokenizer.tokenizer import Tokenizer
from stream_nb.web.data_access import StoreProvider
from stream_nb.web.predictions import PredictionReporter
from stream_nb.web.records import RecordFilter
from tests.messages.decoding import decode_rows, describe_rows, make_messages
from tests.messages.fuzzing import generate_object

ADDRESS = "ana@example.org"
RULES = (("email", "ignore"), ("user.*", "ignore"), ("user.plan", "category"))


def test_an_ignored_field_is_dropped_wherever_and_however_it_is_written():
    features = {
        "EMAIL": [ADDRESS, [ADDRESS]],
        "user": [{"name": "ana"}, {"plan": "free", "phone": {"home": 1}}],
        "user.name": "ana",
        "text": "hello",
    }
    escaped_value = rb'{"id": "e2", "features": {"\u0065mail": 1, "email": 2}, "label": "a"}'
    assert decode_rows({"id": "e1", "features": features}, escaped_value, fields=RULES) == [
        {"id": "e1", "features": {"user": [{"plan": "free"}], "text": "hello"}},
        {"id": "e2", "features": {}, "label": "a"},
    ]


def test_a_flat_message_whose_only_feature_is_ignored_is_still_an_event():
    rows = decode_rows({"id": "e1", "email": ADDRESS}, features_at=".", fields=RULES)
    assert rows == [{"id": "e1", "features": {}}]


def test_dropping_ignored_fields_changes_no_token():
    random = Random(0)
    messages = make_messages([b'{"features": %b}' % generate_object(random) for _ in range(2000)])
    settings = Settings(fields=(("x", "ignore"), ("a.*", "ignore"), ("a.b", "text")))
    complete = Decoder(Settings()).decode(messages).features
    redacted = Decoder(settings).decode(messages).features
    assert redacted.sizes.sum() < 0.95 * complete.sizes.sum()
    expected_tokens, tokens = map(Tokenizer(settings).tokenize, (complete, redacted))
    rows = [row for row in range(len(messages)) if row not in expected_tokens.errors]
    assert tokens.digests[rows].tolist() == expected_tokens.digests[rows].tolist()


def test_a_raw_event_loses_the_ignored_fields_outside_its_features_too():
    row = {"id": 7, "email": ADDRESS, "text": "hello"}
    settings = Settings(
        features_at="after", id_at=("after.id",), fields=(*RULES, ("id", "ignore")), with_event=True
    )
    messages = make_messages([{"op": "u", "before": row, "after": row}, None])
    raw_event, skipped_event = Decoder(settings).decode(messages).raw_events
    assert skipped_event == b""
    assert json.loads(raw_event) == {
        "op": "u",
        "before": {"text": "hello"},
        "after": {"id": 7, "text": "hello"},
    }


def test_other_spellings_are_dropped_only_if_the_tokenizer_version_ignores_them():
    messages = make_messages([{"features": {"userId": 1, "user_id": 2}}])
    decoder = Decoder(Settings())
    for version, expected_features in ((1, {"userId": 1}), (2, {})):
        decoder.set_field_rules((("user_id", "ignore"),), version)
        assert describe_rows(decoder.decode(messages))[0]["features"] == expected_features


def test_the_rules_can_be_replaced_between_batches():
    messages = make_messages([{"features": {"email": ADDRESS, "n": 1}}])
    decoder = Decoder(Settings())
    assert describe_rows(decoder.decode(messages))[0]["features"] == {"email": ADDRESS, "n": 1}
    decoder.set_field_rules(RULES, TOKENIZER_VERSION)
    batch = decoder.decode(messages)
    assert batch.kinds.tolist() == [RowKind.EVENT]
    assert describe_rows(batch)[0]["features"] == {"n": 1}


def dump_model(stack):
    """Return the contents of all of the model's Redis keys, as text."""
    client = redis.Redis.from_url(stack.redis_url)
    readers = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"stream": client.xrange,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"zset": lambda key: client.zrange(key, 0, -1),
        b"none": repr,
    }
    with client:
        return repr(
            [(key, readers[client.type(key)](key)) for key in client.keys(stack.get_key("*"))]
        )


def test_an_ignored_field_reaches_neither_redis_nor_the_dashboard_nor_a_topic(stack, cleanup):
    review_topic = stack.create_topic("review")
    layout_options = "--features-at", "data", "--field", "email:ignore"
    worker = stack.start_worker(*layout_options, "--with-event", "--review", review_topic)
    features = {"text": "hello", "email": ADDRESS}
    values = [
        {"id": "event", "data": features, "email": ADDRESS},
        {"id": "example", "data": features, "label": "yes"},
        {"id": "early", "label": "no", "labeller": "reviewer7", "email": ADDRESS},
    ]
    stack.produce(values, timestamp=int(time.time() * 1000))
    worker.wait_until_committed(len(values))

    [prediction] = stack.read_predictions(1)
    assert prediction["event"] == {"id": "event", "data": {"text": "hello"}}
    [review] = stack.read_topic(review_topic, min_count=1)
    assert json.loads(review.value())["features"] == {"text": "hello"}

    contents = dump_model(stack)
    assert "hello" in contents
    assert ADDRESS not in contents
    # A waiting message is stored as base64.
    encoded_messages = re.findall(r"eyJ[A-Za-z0-9+/]+=*", contents)
    assert {base64.b64decode(message) for message in encoded_messages} == {
        b'{"id":"early","label":"no","labeller":"reviewer7"}'
    }

    store_provider = StoreProvider(stack.build_settings())
    cleanup.callback(store_provider.close)
    rows = PredictionReporter(store_provider).get_latest_predictions(RecordFilter())["rows"]
    assert [json.loads(row["features"]) for row in rows] == [{"text": "hello"}] * 2


def test_a_stored_waiting_message_decodes_to_the_same_row_in_any_layout():
    settings = Settings(split="all", features_at=".", label_at="queue", fields=RULES)
    decoder = Decoder(settings)
    items = [
        {"id": 1, "queue": "a", "labeller": "ana"},
        {"id": 2, "queue": "b", "email": ADDRESS, "text": "hello"},
    ]
    decoded = decoder.decode(make_messages([{"all": items}]))
    origins = RowOrigins.create_sequential(len(decoded))
    batch = TokenizedBatch(decoded, tokens=None, origins=origins, is_replay=None)
    messages = list(map(batch.build_waiting_message, range(len(decoded))))
    values = [message.value for message in messages]
    assert ADDRESS not in repr(values)
    replayed = decoder.decode(
        make_messages(values, headers=[message.headers for message in messages])
    )
    assert describe_rows(replayed) == describe_rows(decoded)
