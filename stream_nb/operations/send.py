"""`send`: produce a file's rows to the input topic, to train a model from historical data."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stream_nb.errors import UsageError
from stream_nb.files.reader import FileBatch, ProgressCallback, format_row_errors
from stream_nb.kafka.batch import OutputBatch
from stream_nb.kafka.producers import MessageProducer
from stream_nb.learner.batch import RowKind
from stream_nb.messages.batch import HeadersColumn
from stream_nb.messages.decoder import DEFAULT_LAYOUT_HEADER
from stream_nb.messages.row_encoder import encode_rows
from stream_nb.messages.send_header import SEND_PARTITION, create_send_header
from stream_nb.native.arrays import Array
from stream_nb.native.columns import NullableBytesColumn
from stream_nb.settings import Settings

_MAX_ROW_ERRORS = 20
#: With --rate, rows are sent in batches about this many seconds apart.
_THROTTLE_INTERVAL = 0.02


@dataclass
class SendReport:
    topic: str
    examples: int = 0
    events: int = 0
    labels: int = 0
    retractions: int = 0
    #: The number of rows that the message filter excluded.
    skipped: int = 0
    invalid_row_count: int = 0
    #: The first few invalid rows, as "line N: cause".
    row_errors: list[str] = field(default_factory=list)

    @property
    def sent_count(self) -> int:
        return self.examples + self.events + self.labels + self.retractions


def send_rows(
    file_batches: Iterable[FileBatch],
    settings: Settings,
    rate: float | None,
    on_progress: ProgressCallback,
) -> SendReport:
    """Send at most `rate` rows a second, and return once Kafka has acknowledged them all.

    Sending stops before the first batch with an invalid row, and the remaining batches are only
    validated. The rows that were sent keep their ids after the file is fixed, so the whole file
    can then be sent again.
    """
    if len(settings.input) > 1:
        topics = ", ".join(settings.input)
        raise UsageError(f"send writes to one topic, got {topics}. Pass --input once.")
    sender = _RowSender(settings, rate, on_progress)
    report = sender.report
    try:
        for file_batch in file_batches:
            sender.submit(file_batch)
    except UsageError as error:
        if not report.sent_count:
            raise
        sender.flush()
        raise UsageError(f"{error}. {describe_partial_send(report)}") from None
    if report.sent_count:
        sender.flush()
    return report


def describe_partial_send(report: SendReport) -> str:
    """Return a sentence that says how many rows were sent before an error."""
    if not report.sent_count:
        return "Nothing was sent."
    return (
        f"The first {report.sent_count:,} rows were sent; if they are sent again, they are not "
        "learned twice."
    )


class _RowSender:
    """Produces rows at a limited rate, and counts them in `report`."""

    def __init__(
        self, settings: Settings, rate: float | None, on_progress: ProgressCallback
    ) -> None:
        self.report = SendReport(settings.input[0])
        self._settings = settings
        self._headers = HeadersColumn.from_items([[DEFAULT_LAYOUT_HEADER, create_send_header()]])
        self._rate = rate
        self._on_progress = on_progress
        self._next_send_time = 0.0
        self._fraction_sent = 0.0

    @cached_property
    def _producer(self) -> MessageProducer:
        """Created on first use, so that an invalid file is reported without a Kafka connection."""
        return MessageProducer(self._settings)

    def submit(self, file_batch: FileBatch) -> None:
        """Send `file_batch`, unless it or an earlier batch has an invalid row."""
        report = self.report
        report.invalid_row_count += len(file_batch.decoded.errors)
        report.row_errors += format_row_errors(
            file_batch.decoded, file_batch.line_numbers, _MAX_ROW_ERRORS - len(report.row_errors)
        )
        if report.invalid_row_count:
            self._on_progress(report.sent_count, file_batch.fraction_read)
        else:
            self._send_batch(file_batch)

    def flush(self) -> None:
        self._producer.flush()

    def _send_batch(self, file_batch: FileBatch) -> None:
        report = self.report
        decoded = file_batch.decoded
        values = encode_rows(decoded)
        keys = NullableBytesColumn(decoded.ids.buffer, decoded.ids.starts, decoded.ids.ends)
        sent_rows = np.flatnonzero(decoded.kinds != RowKind.SKIPPED)
        report.skipped += len(decoded) - len(sent_rows)
        fraction_read = file_batch.fraction_read
        rows_per_send = max(1, int(self._rate * _THROTTLE_INTERVAL) if self._rate else len(decoded))
        for start in range(0, len(sent_rows), rows_per_send):
            rows = sent_rows[start : start + rows_per_send]
            output = OutputBatch(
                report.topic,
                values.take(rows),
                keys.take(rows),
                self._headers.take(np.zeros_like(rows)),
                partition=SEND_PARTITION,
            )
            # Connect before throttling, so that connection time does not count toward the rate.
            producer = self._producer
            self._throttle(len(rows))
            producer.send_output(output)
            self._count_rows(decoded.kinds[rows])
            self._report_progress(fraction_read, (start + len(rows)) / len(sent_rows))
        self._fraction_sent = fraction_read or 0.0

    def _throttle(self, row_count: int) -> None:
        """Sleep until `row_count` more rows may be sent. A stall is not followed by a burst."""
        if self._rate:
            now = time.monotonic()
            if now > self._next_send_time + _THROTTLE_INTERVAL:
                self._next_send_time = now
            time.sleep(max(0.0, self._next_send_time - now))
            self._next_send_time += row_count / self._rate

    def _count_rows(self, kinds: Array) -> None:
        kind_counts = np.bincount(kinds, minlength=len(RowKind)).tolist()
        self.report.examples += kind_counts[RowKind.EXAMPLE]
        self.report.events += kind_counts[RowKind.EVENT]
        self.report.labels += kind_counts[RowKind.LABEL]
        self.report.retractions += kind_counts[RowKind.RETRACTION]

    def _report_progress(self, fraction_read: float | None, batch_fraction: float) -> None:
        """Interpolate between the end of the previous batch and `fraction_read`, if it is known."""
        start = self._fraction_sent
        fraction_sent = fraction_read and start + (fraction_read - start) * batch_fraction
        self._on_progress(self.report.sent_count, fraction_sent)
