"""`predict`: score and explain one event, without learning, storing or publishing anything."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from stream_nb.errors import UsageError
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.encoder import PredictionEncoder
from stream_nb.model.scores import Explanation
from stream_nb.model.steps import Action, make_steps
from stream_nb.native.columns import StringColumn
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings

_FEATURES_HINT = """Give one JSON object, such as '{"outlook": "Sunny"}'."""


@dataclass
class PredictionReport:
    #: The message that a worker would publish, with "evidence" and a null id.
    prediction: dict[str, Any]
    explanation: Explanation
    #: The event's fields that have no token known to the model.
    unseen_fields: list[str]


def parse_features(features_json: bytes) -> Raw:
    """Validate and normalize `features_json` as a worker's decoder does. This needs no model."""
    try:
        fields = msgspec.json.decode(features_json, type=dict[str, Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"The features cannot be parsed ({error}). {_FEATURES_HINT}") from None
    messages = MessageBatch.from_values([msgspec.json.encode({"features": fields})])
    decoded = Decoder(Settings()).decode(messages)
    if decoded.errors:
        detail = decoded.errors[0].detail
        raise UsageError(f"The features cannot be parsed ({detail}). {_FEATURES_HINT}")
    return Raw(decoded.features[0])


def predict_event(features: bytes | Raw, replica: Replica) -> PredictionReport:
    """Score `features` with `replica`. Raise UsageError if a worker would dead-letter them."""
    model = replica.model
    parsed_features = parse_features(bytes(features))
    tokens = replica.tokenizer.tokenize([parsed_features])
    if errors := model.find_row_errors(tokens):
        raise UsageError(f"The features are invalid: {errors[0].detail}.")
    scores = model.run(tokens, make_steps(Action.PREDICT, [0]))
    [message] = PredictionEncoder(replica.settings).encode(
        StringColumn.from_items([""]), scores, [0], model.class_names
    )
    explanation = model.explain(tokens, 0)
    prediction = msgspec.json.decode(message) | {"id": None}
    # With --explain N, the encoder has already written the N strongest tokens to "evidence".
    prediction.setdefault("evidence", msgspec.to_builtins(explanation.evidence))
    fields = dict.fromkeys(token.field for token in replica.tokenizer.list_tokens(parsed_features))
    unseen_fields = [
        field for field in fields if field and model.get_field_name(field) not in explanation.fields
    ]
    return PredictionReport(prediction, explanation, unseen_fields)
