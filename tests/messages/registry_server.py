"""A loopback server with the part of the Schema Registry REST API that serializers use."""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class RegistryServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RegistryHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: The number of GET requests received.
        self.lookup_count = 0
        self._schemas = []
        self._failure_status = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def set_failure_status(self, status):
        """Fail every lookup with the HTTP `status`, or stop failing if it is None."""
        self._failure_status = status

    def register_schema(self, subject, body):
        """Store the schema in the request `body`, and return it with its identifiers."""
        schema_id = len(self._schemas) + 1
        guid = str(uuid.UUID(int=schema_id))
        self._schemas.append(
            body | {"id": schema_id, "guid": guid, "subject": subject, "version": 1}
        )
        return self._schemas[-1]

    def create_frame(self, schema, schema_type="AVRO", **extra_fields):
        """Register `schema`, and return the frame that precedes its values."""
        body = {"schema": json.dumps(schema), "schemaType": schema_type, **extra_fields}
        return b"\0" + self.register_schema(schema.get("name", "other"), body)["id"].to_bytes(4)

    def look_up_schema(self, path, query):
        """Return the HTTP status and the body of the response to a GET request for `path`."""
        self.lookup_count += 1
        if status := self._failure_status:
            return status, {"error_code": status}
        route = re.match(r"(?:/schemas)?/(id|guid|subject)s/([^/]+)", path)
        if route is None:
            return 404, {"error_code": 404}
        key, value = route.groups()
        for schema in self._schemas:
            if str(schema[key]) == value:
                is_source = schema.get("schemaType") == "PROTOBUF" and "serialized" not in query
                return 200, schema | {"schema": 'syntax = "proto3";'} if is_source else schema
        return 404, {"error_code": 40403, "message": "Schema not found"}


class _RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self._send_json(*self.server.look_up_schema(unquote(url.path), url.query))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject = unquote(urlsplit(self.path).path.split("/")[2])
        self._send_json(200, self.server.register_schema(subject, body))

    def _send_json(self, status, body):
        payload = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass
