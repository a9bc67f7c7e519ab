"""Callbacks for `--oauth-callback`. Kafka's default validator accepts their unsigned tokens."""

import base64
import json
import time
from pathlib import Path

#: Seconds. The client asks for a new token before then. The broker accepts each for an hour.
_REPORTED_LIFETIME = 3


def create_token(config):
    """`config` is a file's path. Its name is the user, and each call appends a byte to it."""
    call_log_path = Path(config)
    with call_log_path.open("ab") as call_log:
        call_log.write(b".")
    now = int(time.time())
    parts = [{"alg": "none"}, {"sub": call_log_path.name, "iat": now - 60, "exp": now + 3600}]
    encoded_parts = [base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts]
    token = "".join(part.decode().rstrip("=") + "." for part in encoded_parts)
    return token, time.time() + _REPORTED_LIFETIME


def raise_error(_config):
    raise OSError("the token service is down")
