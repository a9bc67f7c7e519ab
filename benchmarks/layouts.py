"""Alternative message layouts and encodings of the same rows."""

import io
import json
import string
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastavro

from benchmarks.streams import ID_PLACEHOLDER, MessageKind, Stream, encode_json, generate_backlog


def serialize_without_id(features, label):
    return encode_json({"features": features, "label": label})


def serialize_flat(features, label):
    return encode_json({"id": ID_PLACEHOLDER, **features, "label": label})


def serialize_change_record(features, label):
    """Return the row as a change-data-capture insert."""
    row = {"id": ID_PLACEHOLDER, **features, "label": label}
    return encode_json({"before": None, "after": row, "source": {"table": "rows"}, "op": "c"})


def generate_invalid_backlog(stream, message_count):
    """Yield messages whose JSON values are truncated."""
    for message in generate_backlog(stream, message_count):
        yield message._replace(kind=MessageKind.INVALID, value=message.value[:-1])


def transliterate_stream(stream, first_letter, word_separator=" "):
    """Return the text `stream` with a to z mapped to the code points from `first_letter`."""
    letters = {
        letter: chr(ord(first_letter) + index)
        for index, letter in enumerate(string.ascii_lowercase)
    }
    translation = str.maketrans(letters | {" ": word_separator})
    rows = [
        ({"text": features["text"].translate(translation)}, label)
        for features, label in stream.rows
    ]
    return Stream(stream.name, rows)


def build_avro_schema(stream):
    def build_record(record_name, field_types):
        fields = [{"name": name, "type": avro_type} for name, avro_type in field_types.items()]
        return {"type": "record", "name": record_name, "fields": fields}

    avro_types = {str: "string", float: "double"}
    feature_types = {name: avro_types[type(value)] for name, value in stream.rows[0][0].items()}
    features = build_record("Features", feature_types)
    return build_record(
        "Message", {"id": "string", "features": features, "label": ["null", "string"]}
    )


def create_avro_serializer(schema):
    """Return a serializer of Avro values, framed with schema id 1."""
    parsed_schema = fastavro.parse_schema(schema)

    def serialize_avro(features, label):
        body = io.BytesIO()
        record = {"id": ID_PLACEHOLDER, "features": features, "label": label}
        fastavro.schemaless_writer(body, parsed_schema, record)
        return b"\0\0\0\0\1" + body.getvalue()

    return serialize_avro


@contextmanager
def serve_mock_registry(schema):
    """Yield the URL of a registry that serves `schema`. A worker fetches it during warm-up."""
    body = json.dumps({"schema": json.dumps(schema)}).encode()

    class SchemaHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), SchemaHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
