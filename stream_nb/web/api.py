"""The HTTP API's `/v1` endpoints. They answer from a replica, and write only to Kafka."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus

import msgspec
import numpy as np
from starlette.responses import Response

from stream_nb.errors import InvalidMessageError
from stream_nb.kafka.async_producer import AsyncProducer, OutgoingMessage
from stream_nb.learner.batch import DEFAULT_LAYOUT_HEADER
from stream_nb.messages.batch import Headers
from stream_nb.messages.headers import SERVED_HEADER
from stream_nb.messages.row_encoder import encode_rows
from stream_nb.messages.row_errors import describe_rejected_json
from stream_nb.serving.predictor import CheckedRows, Predictor
from stream_nb.settings import Settings
from stream_nb.web.api_batching import RequestBatcher
from stream_nb.web.http_helpers import JSON_CONTENT_TYPE, build_json_response

MAX_LIST_LENGTH = 10_000

_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class InvalidItemError(InvalidMessageError):
    """The item at `index` of a request's list is invalid."""

    def __init__(self, error: InvalidMessageError, index: int) -> None:
        super().__init__(error.reason, error.detail)
        self.index = index


class ApiEndpoints:
    """Each method takes a request's body. If any item is invalid, none is recorded."""

    def __init__(self, settings: Settings, predictor: Predictor, producer: AsyncProducer) -> None:
        self._settings = settings
        self._predictor = predictor
        self._producer = producer
        self._batcher = RequestBatcher(predictor)

    async def predict_events(self, body: bytes) -> Response:
        values, is_list = _split_body(body)
        batch, rows = await self._batcher.predict_events(values)
        _raise_first_error(batch.errors, rows, is_list)
        ids = batch.decoded.ids
        if ids.buffer and (recorded_rows := [row for row in rows if ids[row]]):
            await self._record_rows(batch, recorded_rows, rows, is_list)
        content = b",".join(batch.predictions[rows.start : rows.stop])
        return Response(b"[%b]" % content if is_list else content, media_type=JSON_CONTENT_TYPE)

    async def accept_labels(self, body: bytes) -> Response:
        values, is_list = _split_body(body)
        batch = self._predictor.check_labels(values)
        rows = range(len(values))
        _raise_first_error(batch.errors, rows, is_list)
        if rows:
            await self._record_rows(batch, rows, rows, is_list)
        return build_json_response({"accepted": len(rows)}, HTTPStatus.ACCEPTED)

    async def _record_rows(
        self, batch: CheckedRows, rows: Sequence[int], request_rows: range, is_list: bool
    ) -> None:
        """Write `rows` to the input topic. Keyed by id, an event and its labels stay in order."""
        decoded = batch.decoded.take(np.array(rows))
        max_size = self._settings.max_message_size
        messages = []
        for row, id, value in zip(rows, decoded.ids, encode_rows(decoded), strict=True):
            if len(value) > max_size:  # a number as the id or label has gained quotes
                detail = f"the message is larger than {max_size} bytes (--max-message-size)"
                errors = {row: InvalidMessageError("too-large", detail)}
                _raise_first_error(errors, request_rows, is_list)
            headers: Headers = [DEFAULT_LAYOUT_HEADER]
            if batch.plain_predictions:
                headers.append((SERVED_HEADER, batch.plain_predictions[row]))
            messages.append(OutgoingMessage(value, id.encode() or None, headers))
        await self._producer.deliver_messages(self._settings.input[0], messages)


def _split_body(body: bytes) -> tuple[list[bytes], bool]:
    """Return the JSON of each message in `body`, and whether that is a list."""
    if not body.lstrip().startswith(b"["):
        return [body], False
    try:
        items = _decode_list(body)
    except msgspec.DecodeError, RecursionError:
        raise describe_rejected_json(body, expects_array=True) from None
    if len(items) > MAX_LIST_LENGTH:
        detail = f"the list has {len(items)} items, but the limit is {MAX_LIST_LENGTH}"
        raise InvalidMessageError("too-many-items", detail)
    return list(map(bytes, items)), True


def _raise_first_error(
    errors: Mapping[int, InvalidMessageError], rows: range, is_list: bool
) -> None:
    for row in rows if errors else ():
        if error := errors.get(row):
            # The decoder reuses its errors, and a raised one would keep the request's frames alive.
            if is_list:
                raise InvalidItemError(error, row - rows.start)
            raise InvalidMessageError(error.reason, error.detail)
