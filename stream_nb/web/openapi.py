"""The OpenAPI description of the HTTP API."""

from importlib.metadata import version
from typing import Any

from stream_nb.model.scores import ABSTENTION_REASONS
from stream_nb.web.api import MAX_LIST_LENGTH
from stream_nb.web.http_helpers import JSON_CONTENT_TYPE

type Schema = dict[str, Any]


def _describe_object(required: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "required": required, "properties": properties}


_STRING = {"type": "string"}
_FRACTION = {"type": "number", "minimum": 0, "maximum": 1}
_ID = {"type": ["string", "number"]}
_FEATURES = {"type": "object", "examples": [{"text": "charged twice"}]}
_EVIDENCE = _describe_object(
    ["field", "token", "weight"], field=_STRING, token=_STRING, weight={"type": "number"}
)
_SCHEMAS = {
    "Event": _describe_object(["features"], id=_ID, features=_FEATURES),
    "Label": {
        **_describe_object(
            [],
            id=_ID,
            features=_FEATURES,
            label={"type": ["string", "number", "boolean"]},
            labeller=_STRING,
            retract={"type": "boolean"},
        ),
        "anyOf": [
            {"title": "Label of an event", "required": ["id", "label"]},
            {"title": "Example", "required": ["features", "label"]},
            {"title": "Retraction", "required": ["id", "retract"]},
        ],
    },
    "Prediction": _describe_object(
        ["id", "prediction", "confidence", "probabilities", "novelty", "model", "learned"],
        id={"type": ["string", "null"]},
        prediction={"type": ["string", "null"], "description": "Null if the model abstains."},
        reason={"enum": ABSTENTION_REASONS[1:], "description": "Why the model abstains."},
        confidence=_FRACTION,
        probabilities={"type": "object", "additionalProperties": _FRACTION},
        novelty=_FRACTION,
        model=_STRING,
        learned={"type": "integer", "description": "The number of training examples."},
        evidence={"type": "array", "items": _EVIDENCE, "description": "With --explain."},
        event={"type": "object", "description": "With --with-event."},
    ),
    "Accepted": _describe_object(["accepted"], accepted={"type": "integer"}),
    "Error": _describe_object(
        ["error"],
        error=_STRING,
        reason={"type": "string", "description": "A code for the cause, if a message is invalid."},
        index={"type": "integer", "description": "The first invalid item of a list."},
    ),
}
_ERROR_DESCRIPTIONS = {
    "400": "A message is invalid. Nothing was recorded.",
    "401": "The bearer token is missing or wrong.",
    "403": "The server has no token, and the request may come from a web page.",
    "413": "A message or the list is too large.",
    "415": f"The Content-Type is not {JSON_CONTENT_TYPE}.",
    "503": "The model is not loaded, or Kafka did not acknowledge every message. Retry.",
}
_TEXT_ENDPOINTS = {
    "/livez": ("getLiveness", "The process answers."),
    "/readyz": ("getReadiness", "The model is loaded. Until then the status is 503."),
    "/metrics": ("getMetrics", "Prometheus metrics."),
}


def build_openapi_document() -> Schema:
    paths = {
        "/v1/predict": _describe_post(
            "predictEvents",
            "Predict events. Those with an id are first recorded in Kafka, with their answers.",
            "Event",
            {"200": _describe_json("One for each event.", _describe_one_or_many("Prediction"))},
        ),
        "/v1/label": _describe_post(
            "acceptLabels",
            "Send labels, examples or retractions to the workers.",
            "Label",
            {"202": _describe_json("Kafka has every message.", _build_reference("Accepted"))},
        ),
    }
    for path, (operation_id, description) in _TEXT_ENDPOINTS.items():
        response = {"description": description, "content": {"text/plain": {"schema": _STRING}}}
        paths[path] = {"get": {"operationId": operation_id, "responses": {"200": response}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "stream-nb", "version": version("stream-nb")},
        "paths": paths,
        "components": {
            "schemas": _SCHEMAS,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_reference(schema_name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{schema_name}"}


def _describe_one_or_many(schema_name: str) -> Schema:
    item = _build_reference(schema_name)
    return {"oneOf": [item, {"type": "array", "items": item, "maxItems": MAX_LIST_LENGTH}]}


def _describe_json(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {JSON_CONTENT_TYPE: {"schema": schema}}}


def _describe_post(operation_id: str, summary: str, schema_name: str, responses: Schema) -> Schema:
    body = _describe_json("One message, or a list.", _describe_one_or_many(schema_name))
    errors = {
        status: _describe_json(description, _build_reference("Error"))
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    operation = {
        "operationId": operation_id,
        "summary": summary,
        "security": [{"token": []}, {}],
        "requestBody": body | {"required": True},
        "responses": responses | errors,
    }
    return {"post": operation}
