"""Files are read in chunks of rows, so that memory use does not depend on the file size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stream_nb.messages.row_errors import RowErrors
from stream_nb.native.columns import NullableBytesColumn
from stream_nb.settings import Settings

# Generated ids can depend on the first chunk. If these limits change, a file that was already sent
# gets new ids and is learned again.
MAX_CHUNK_ROWS = 5000
MAX_CHUNK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class MessageChunk:
    """Consecutive rows of a file, as JSON messages."""

    line_numbers: list[int]
    #: None for a row that is filtered out or is in `errors`.
    values: NullableBytesColumn
    errors: RowErrors = field(default_factory=dict)


@dataclass(frozen=True)
class ChunkedFile:
    """A file of any format as JSON messages, with the settings that decode them."""

    chunks: Iterator[MessageChunk]
    settings: Settings
    #: Empty for JSON.
    column_names: tuple[str, ...] = ()


def split_into_chunks[T](
    rows: Iterable[tuple[int, T, int]], max_rows: int = MAX_CHUNK_ROWS
) -> Iterator[tuple[list[int], list[T]]]:
    """Group (line number, row, size in bytes) triples into chunks of line numbers and rows."""
    line_numbers = []
    chunk_rows = []
    chunk_size = 0
    for line_number, row, row_size in rows:
        line_numbers.append(line_number)
        chunk_rows.append(row)
        chunk_size += row_size
        if len(chunk_rows) == max_rows or chunk_size > MAX_CHUNK_BYTES:
            yield line_numbers, chunk_rows
            line_numbers = []
            chunk_rows = []
            chunk_size = 0
    if chunk_rows:
        yield line_numbers, chunk_rows
