"""Predicts concurrent requests in one batch, since a batch costs far more than a row."""

import asyncio
from dataclasses import dataclass

from stream_nb.serving.predictor import CheckedRows, Predictor

#: A request with more bytes is predicted alone, which bounds the size of a batch.
_MAX_BATCHED_REQUEST_SIZE = 16 * 1024
#: The server's own task and one request's. Every request that has arrived already has a task.
_SINGLE_REQUEST_TASK_COUNT = 2


@dataclass(slots=True, eq=False)
class _PendingRequest:
    values: list[bytes]
    result: tuple[CheckedRows, range] | None = None


class RequestBatcher:
    """For one event loop. It adds no delay: a batch has the requests that have already arrived."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._pending: list[_PendingRequest] = []

    async def predict_events(self, values: list[bytes]) -> tuple[CheckedRows, range]:
        """Return a predicted batch, and the rows that `values` have in it."""
        is_only_request = (
            not self._pending and len(asyncio.all_tasks()) <= _SINGLE_REQUEST_TASK_COUNT
        )
        if is_only_request or sum(map(len, values)) > _MAX_BATCHED_REQUEST_SIZE:
            return self._predictor.predict_events(values), range(len(values))
        request = _PendingRequest(values)
        self._pending.append(request)
        try:
            await asyncio.sleep(0)  # the other ready requests add themselves
            if request.result is None:
                self._predict_pending()
        except BaseException:
            if request.result is None:
                self._pending.remove(request)  # the next request retries the rest
            raise
        assert request.result is not None
        return request.result

    def _predict_pending(self) -> None:
        values = [value for request in self._pending for value in request.values]
        batch = self._predictor.predict_events(values)
        start = 0
        for request in self._pending:
            request.result = (batch, range(start, start + len(request.values)))
            start += len(request.values)
        self._pending = []
