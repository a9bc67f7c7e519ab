"""The HTTP API, on real servers."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.request import urlopen

import jsonschema
import pytest

from stream_nb.errors import UsageError
from stream_nb.replication.replica import Replica
from stream_nb.serving.predictor import Predictor
from stream_nb.web.api_access import AccessPolicy
from stream_nb.web.api_batching import RequestBatcher
from stream_nb.web.api_server import serve_api
from tests.support import Stack, wait_until
from tests.support.api import ApiProcess, post_json

EXAMPLES = [
    {"features": {"text": text}, "label": label}
    for text, label in [("refund my order", "billing"), ("server is down", "ops")] * 5
]
EVENT = {"features": {"text": "refund please"}}


@pytest.fixture(scope="module")
def api(kafka, redis_url, tmp_path_factory):
    """A trained model that ignores `email`, and its API. No worker is running."""
    with ExitStack() as exit_stack:
        stack = Stack(kafka, redis_url, tmp_path_factory.mktemp("api"))
        for callback in (stack.delete_topics, stack.delete_keys, stack.kill_workers):
            exit_stack.callback(callback)
        stack.produce(EXAMPLES)
        worker = stack.start_worker("--field", "email:ignore")
        worker.wait_until_committed(len(EXAMPLES))
        worker.stop()
        settings = stack.build_settings(max_message_size=20_000, classes=("billing", "ops"))
        url = exit_stack.enter_context(serve_api(settings, "127.0.0.1:0"))
        with urlopen(url + "openapi.json") as response:
            document = json.load(response)

        def post(path, body, headers=None):
            """Also check the reply against the OpenAPI document."""
            status, reply = post_json(url, path, body, headers)
            content = document["paths"][path]["post"]["responses"][str(status)]["content"]
            components = {"components": document["components"]}
            jsonschema.validate(reply, content["application/json"]["schema"] | components)
            return status, reply

        yield SimpleNamespace(stack=stack, url=url, post=post)


def read_input(api):
    return api.stack.read_topic(api.stack.input)


def test_only_events_with_an_id_are_recorded_and_without_ignored_fields(api):
    initial_count = len(read_input(api))
    status, answer = api.post("/v1/predict", EVENT)
    assert (status, answer["id"], answer["prediction"]) == (200, None, "billing")
    assert api.post("/v1/predict", []) == (200, [])

    event = {"id": 7, "features": {"text": "server down", "email": "a@example.org"}}
    status, answers = api.post("/v1/predict", json.dumps([EVENT, event], indent=2).encode())
    assert (status, answers[0], answers[1]["prediction"]) == (200, answer, "ops")
    labels = [{"id": 7, "label": "ops", "labeller": "ann"}, {"id": "7", "retract": True}]
    assert api.post("/v1/label", labels) == (202, {"accepted": 2})

    messages = read_input(api)[initial_count:]
    assert [(message.key(), json.loads(message.value())) for message in messages] == [
        (b"7", {"id": "7", "features": {"text": "server down"}}),
        (b"7", labels[0] | {"id": "7"}),
        (b"7", labels[1]),
    ]
    assert json.loads(dict(messages[0].headers())["stream-nb.served"]) == answers[1]


def test_an_invalid_request_names_its_cause_and_records_nothing(api):
    initial_count = len(read_input(api))
    deep_features = json.loads('{"a":' * 40 + "1" + "}" * 40)
    for path, body, expected_status, expected_reason in [
        ("predict", b"", 400, "not-json"),
        ("predict", b"[{}, oops]", 400, "not-json"),
        ("predict", b'{"features": {"n": NaN}}', 400, "not-json"),
        ("predict", b'{"features": {"text": "\xff"}}', 400, "not-utf8"),
        ("predict", None, 400, "not-an-object"),
        ("predict", {"text": "refund"}, 400, "no-features"),
        ("predict", {"features": "refund"}, 400, "bad-features"),
        ("predict", {"features": deep_features}, 400, "too-deep"),
        ("predict", EVENT | {"id": "x" * 300}, 400, "id-too-long"),
        ("predict", EVENT | {"label": "ops"}, 400, "not-an-event"),
        ("predict", {"features": {"text": "a" * 20_000}}, 413, "too-large"),
        ("predict", [1] * 10_001, 413, "too-many-items"),
        ("label", EVENT | {"id": "1"}, 400, "no-label"),
        ("label", {"label": "ops"}, 400, "no-id"),
        ("label", {"id": "1", "label": ["ops"]}, 400, "bad-label"),
        ("label", {"id": "1", "label": "sales"}, 400, "unknown-class"),
    ]:
        status, reply = api.post(f"/v1/{path}", body)
        assert (status, reply["reason"]) == (expected_status, expected_reason), reply
    for path, valid_item in [("predict", EVENT | {"id": "1"}), ("label", EXAMPLES[0])]:
        status, reply = api.post(f"/v1/{path}", [valid_item, {"features": 1}])
        assert (status, reply["index"]) == (400, 1)
    assert api.post("/v1/label", [EXAMPLES[0]] * 1500)[0] == 413
    assert len(read_input(api)) == initial_count


def test_a_page_on_another_origin_cannot_write_labels(api):
    initial_count = len(read_input(api))
    for headers, expected_status in [
        ({"Content-Type": "text/plain"}, 415),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example"}, 403),
    ]:
        assert api.post("/v1/label", EXAMPLES[0], headers)[0] == expected_status
    assert len(read_input(api)) == initial_count


def test_a_token_guards_both_endpoints_but_not_the_probes(api):
    settings = api.stack.build_settings(explain=1, with_event=True)
    with serve_api(settings, "127.0.0.1:0", "s3cret") as url:
        for path in ("/v1/predict", "/v1/label"):
            for headers in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Bearer é"}):
                assert post_json(url, path, EVENT, headers)[0] == 401
        headers = {"Authorization": "bearer s3cret", "Host": "api.example"}
        event = EVENT | {"id": "explained"}
        status, answer = post_json(url, "/v1/predict", event, headers)
        with urlopen(url + "readyz"), urlopen(url + "metrics") as response:
            assert b'path="/v1/label",status="401"} 3.0' in response.read()
    assert (status, answer.pop("event"), len(answer.pop("evidence"))) == (200, event, 1)
    assert json.loads(dict(read_input(api)[-1].headers())["stream-nb.served"]) == answer


def test_any_address_but_loopback_needs_a_token():
    for address in ("0.0.0.0:8465", "[::]:8465", "192.0.2.1:8465", "localhost.example:8465"):
        with pytest.raises(UsageError, match="--token"):
            AccessPolicy(address, None)
        with pytest.raises(UsageError, match="--token"):
            AccessPolicy(address, "")
        AccessPolicy(address, "s3cret")
    for address in ("localhost:8465", "127.0.0.2:8465", "[::1]:8465"):
        AccessPolicy(address, None)


def test_concurrent_requests_share_a_batch_and_get_their_own_answers(api):
    bodies = [{"features": {"text": "refund"}}, {"features": 1}, [EVENT, {"features": {}}]] * 20
    expected = [api.post("/v1/predict", body) for body in bodies[:3]] * 20
    with ThreadPoolExecutor(8) as executor:
        replies = executor.map(lambda body: post_json(api.url, "/v1/predict", body), bodies)
        assert list(replies) == expected

    predictor = Predictor()
    predictor.set_replica(Replica.open(api.stack.build_settings()))
    batcher = RequestBatcher(predictor)

    async def predict_concurrently():
        requests = [[b"oops"], [json.dumps(EVENT).encode()] * 2]
        return await asyncio.gather(*map(batcher.predict_events, requests))

    (batch, first_rows), (second_batch, second_rows) = asyncio.run(predict_concurrently())
    assert batch is second_batch
    assert (list(first_rows), list(second_rows), list(batch.errors)) == ([0], [1, 2], [0])
    assert json.loads(batch.predictions[2]) == expected[2][1][0]


def test_a_label_is_scored_against_the_callers_answer_after_a_replay_and_learned_once(
    make_stack, start_redis, cleanup
):
    redis = start_redis()
    stack = make_stack(redis_url=redis.url)
    layout = ("--split", "items", "--features-at", "data", "--where", "kind=ticket")
    # Its answer differs from the worker's, and it starts before the model exists.
    server = cleanup.enter_context(ApiProcess(stack, "--cost", "ops=1000000"))
    server.wait_until(lambda: server.http_get("/readyz")[0] == 503, "the server", timeout=240)
    assert server.post("/v1/predict", EVENT)[0] == 503
    worker = stack.start_worker(*layout)
    server.wait_until_ready()
    assert server.post("/v1/label", EXAMPLES)[0] == 202
    server.wait_until(lambda: server.post("/v1/predict", EVENT)[1]["learned"] == len(EXAMPLES))
    stack.redis.save()

    status, answer = server.post("/v1/predict", EVENT | {"id": "t1"})
    assert (status, answer["prediction"]) == (200, "ops")
    [message] = stack.read_topic(stack.output, 1)
    assert (json.loads(message.value()), message.headers()) == (answer, None)

    worker.wait_until_committed(len(EXAMPLES) + 1)
    scored_key = (stack.get_key("tally"), '["scored","billing","ops"]')
    initial_count = int(stack.redis.hget(*scored_key) or 0)
    redis.kill()
    server.wait_until(lambda: "not being updated" in server.read_log(), "the outage")
    assert server.post("/v1/predict", EVENT) == (200, answer | {"id": None})
    assert server.post("/v1/label", [{"id": "t1", "label": "billing"}] * 2)[0] == 202
    redis.start()  # without the event, which the worker replays
    worker.wait_until(lambda: stack.read_class_counts() == {"billing": 6, "ops": 5})
    assert int(stack.redis.hget(*scored_key) or 0) == initial_count + 1
    server.wait_until(lambda: server.post("/v1/predict", EVENT)[1]["learned"] == 11)
    assert stack.read_predictions() == [answer]
    assert server.stop() == 0
    worker.stop()

    challenger_output = stack.create_topic("challenger")
    stack.start_worker(*layout, "--model", f"{stack.model}-b", "--output", challenger_output)
    [message] = stack.read_topic(challenger_output, 1)
    assert json.loads(message.value())["prediction"] == "billing"


def test_only_requests_that_must_be_recorded_fail_while_kafka_is_away(api, start_kafka):
    kafka = start_kafka()
    event = EVENT | {"id": "t1"}
    with serve_api(api.stack.build_settings(kafka=kafka.address), "127.0.0.1:0") as url:
        wait_until(lambda: post_json(url, "/v1/predict", event)[0] == 200, "the topic")
        kafka.kill()
        for path, body in [("/v1/predict", event), ("/v1/label", EXAMPLES[0])]:
            status, reply = post_json(url, path, body)
            assert (status, "Kafka" in reply["error"]) == (503, True)
        assert post_json(url, "/v1/predict", EVENT)[0] == 200
        kafka.start()
        wait_until(lambda: post_json(url, "/v1/label", EXAMPLES[0])[0] == 202, "the reconnection")
