"""Sets Kafka client quotas, for which confluent-kafka has no call."""

import socket
import struct

_ALTER_CLIENT_QUOTAS_API_KEY = 49


def set_produce_quota(address, client_id, bytes_per_second):
    """Set `client_id`'s producer_byte_rate through a plaintext listener. None removes it."""
    request = b"".join(
        [
            struct.pack(">hhi", _ALTER_CLIENT_QUOTAS_API_KEY, 0, 0),  # version 0, correlation id 0
            _encode_string("tests"),
            struct.pack(">ii", 1, 1),  # one entry, for one entity
            _encode_string("client-id"),
            _encode_string(client_id),
            struct.pack(">i", 1),  # one operation
            _encode_string("producer_byte_rate"),
            # The value, `remove` and `validate_only`.
            struct.pack(">d??", bytes_per_second or 0, bytes_per_second is None, False),
        ]
    )
    host, _, port = address.partition(",")[0].rpartition(":")
    with (
        socket.create_connection((host, int(port)), timeout=60) as connection,
        connection.makefile("rb") as reader,
    ):
        connection.sendall(struct.pack(">i", len(request)) + request)
        response = reader.read(int.from_bytes(reader.read(4)))
    _correlation_id, _throttle_ms, _entry_count, error_code = struct.unpack_from(">iiih", response)
    assert error_code == 0, response


def _encode_string(text):
    return struct.pack(">h", len(text)) + text.encode()
