"""`serve`'s framework and server, answering a constant or, given a file of examples, with River."""

import gc
import gzip
import sys
import threading

import msgspec
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.peers.consumer import tokenize_fields, tokenize_text
from stream_nb.monitoring.server import serve_http

CONSTANT_ANSWER = b'{"id":null,"prediction":"constant","confidence":1.0}'


def train_river(path):
    """Return a function from a request's body to the reply of River's MultinomialNB."""
    from river.naive_bayes import MultinomialNB

    with gzip.open(path) as lines:
        examples = list(map(msgspec.json.decode, lines))
    tokenize = tokenize_text if list(examples[0]["features"]) == ["text"] else tokenize_fields
    model = MultinomialNB()
    for example in examples:
        model.learn_one(dict.fromkeys(tokenize(example["features"]), 1), example["label"])

    def predict_body(body):
        features = msgspec.json.decode(body)["features"]
        probabilities = model.predict_proba_one(dict.fromkeys(tokenize(features), 1))
        predicted_class = max(probabilities, key=probabilities.get)
        confidence = probabilities[predicted_class]
        return msgspec.json.encode({"prediction": predicted_class, "confidence": float(confidence)})

    return predict_body


def main(examples_path=None):
    predict_body = train_river(examples_path) if examples_path else lambda _: CONSTANT_ANSWER

    async def answer_request(request):
        return Response(predict_body(await request.body()), media_type="application/json")

    app = Starlette(routes=[Route("/v1/predict", answer_request, methods=["POST"])])
    gc.freeze()
    with serve_http("127.0.0.1:0", app, "the peer") as url:
        print(url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
