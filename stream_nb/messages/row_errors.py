"""Per-row error isolation: an invalid item of a column must not affect the other items."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable

import msgspec

from stream_nb.errors import InvalidMessageError
from stream_nb.native.arrays import BoolArray

#: Maps the index of each invalid row to its error. The first error recorded for a row is kept.
type RowErrors = dict[int, InvalidMessageError]
#: A mask of the rows that fail each check, with its error. The first failed check is reported.
type RowChecks = list[tuple[BoolArray, InvalidMessageError]]

NOT_UTF8_ERROR = InvalidMessageError("not-utf8", "the text is not UTF-8")

_TOO_DEEP_ERROR = InvalidMessageError("too-deep", "the message is nested too deeply to be parsed")
_FRAMED_ERROR = InvalidMessageError(
    "framed",
    "the value has a Schema Registry frame (Avro, JSON or Protobuf): pass --schema-registry",
)
_BOM_ERROR = InvalidMessageError("not-json", "JSON must not start with a byte-order mark")

_INPUT_EXCEPTIONS = (InvalidMessageError, msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_ERROR_OFFSET_PATTERN = re.compile(r"\(byte (\d+)\)")
_NON_FINITE_PATTERN = re.compile(rb"NaN|Infinity")

_decode_object = msgspec.json.Decoder(msgspec.defstruct("Object", [])).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def add_errors(errors: RowErrors, checks: RowChecks, mask: BoolArray | bool = True) -> None:
    """Add the rows of `mask` that fail `checks` to `errors`, unless they are in it."""
    for has_failed, error in checks:
        for row in (has_failed & mask).nonzero()[0].tolist():
            errors.setdefault(row, error)


def describe_rejected_json(text: bytes, *, expects_array: bool = False) -> InvalidMessageError:
    """Return the error for `text`, which a kernel has rejected. msgspec names the cause.

    >>> describe_rejected_json(b'{"load": NaN}').detail.partition(" Python")[0]
    'NaN (byte 9) is not JSON, although'
    """
    if text.startswith(b"\0"):
        return _FRAMED_ERROR
    if text.startswith(BOM_UTF8):
        return _BOM_ERROR
    try:
        (_decode_array if expects_array else _decode_object)(text)
    except _INPUT_EXCEPTIONS as exception:
        error = _convert_exception(exception)
    else:
        return _TOO_DEEP_ERROR  # the only limit that the kernel has and msgspec lacks
    offset = _ERROR_OFFSET_PATTERN.search(error.detail)
    if offset and (constant := _NON_FINITE_PATTERN.match(text, int(offset[1]))):
        detail = (
            f"{constant[0].decode()} {offset[0]} is not JSON, although Python's json.dumps "
            "writes it: send null, which is read as a missing value"
        )
        return InvalidMessageError("not-json", detail)
    return error


def map_rows[T, R](
    function: Callable[[T], R], items: Iterable[T], default: R, errors: RowErrors
) -> list[R]:
    """Return `function(item)` for each item.

    An invalid item gives `default`, and its error is added to `errors`.

    >>> errors = {}
    >>> map_rows(msgspec.json.decode, [b"1", b"{oops", b"3"], None, errors), errors[1].reason
    ([1, None, 3], 'not-json')
    """
    results: list[R] = []
    remaining_results = map(function, items)
    while True:
        try:
            # The loop runs in C. `extend` keeps the results that precede an exception, and the
            # iterator resumes after the item that raised it.
            results.extend(remaining_results)
        except _INPUT_EXCEPTIONS as exception:
            errors.setdefault(len(results), _convert_exception(exception))
            results.append(default)
        else:
            return results


def _convert_exception(exception: Exception) -> InvalidMessageError:
    if isinstance(exception, InvalidMessageError):
        # The frames of a traceback would keep the whole batch alive.
        exception.__context__ = None
        return exception.with_traceback(None)
    if isinstance(exception, RecursionError):
        return _TOO_DEEP_ERROR
    detail = str(exception)
    if isinstance(exception, UnicodeDecodeError) or "UTF-8" in detail.upper():
        return NOT_UTF8_ERROR
    reason = "not-an-object" if detail.startswith("Expected") else "not-json"
    return InvalidMessageError(reason, detail)
