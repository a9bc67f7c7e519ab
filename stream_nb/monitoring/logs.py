"""Logging to stderr: text on a terminal, and one JSON object for each line elsewhere.

Other modules use `logging.getLogger(__name__)`; the items of `extra` become JSON fields.
"""

import json
import logging
import sys
from datetime import UTC, datetime

from stream_nb.settings import mask_secrets

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
#: Not printable, but part of ordinary Persian, Indic and emoji text.
_ZERO_WIDTH_JOINERS = "\u200c\u200d"


def escape_control_characters(text: str) -> str:
    r"""Return `text` with an escape sequence for each character that a terminal would interpret.

    >>> print(escape_control_characters("red\x1b[31m\nline"))
    red\x1b[31m\nline
    """
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _ZERO_WIDTH_JOINERS else ascii(char)[1:-1]
        for char in text
    )


class TextFormatter(logging.Formatter):
    """Formats a record for a terminal, with secrets masked and control characters escaped."""

    def format(self, record: logging.LogRecord) -> str:
        timestamp = self.formatTime(record, "%H:%M:%S")
        lines = [f"{timestamp} {record.levelname.lower():<7} {record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n".join(escape_control_characters(mask_secrets(line)) for line in lines)


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, with secrets masked."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        fields |= {
            name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        masked_fields = {
            name: mask_secrets(value) if isinstance(value, str) else value
            for name, value in fields.items()
        }
        return json.dumps(masked_fields, default=lambda value: mask_secrets(str(value)))


class _StderrHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, so that a progress bar can redirect the lines."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


def configure_logging() -> None:
    """Log to stderr: stream-nb's records from level INFO, and libraries' from WARNING."""
    handler = _StderrHandler()
    handler.setFormatter(TextFormatter() if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("stream_nb").setLevel(logging.INFO)
    logging.captureWarnings(True)
