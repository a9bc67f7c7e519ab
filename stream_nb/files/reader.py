"""Reads any supported file as decoded batches, in which every row has an id and a line number."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from stream_nb.errors import UsageError
from stream_nb.files.chunks import ChunkedFile, MessageChunk
from stream_nb.files.grids import Grid
from stream_nb.files.header import read_header
from stream_nb.files.ids import compute_file_digest, fill_missing_ids
from stream_nb.files.json_files import is_json, read_json
from stream_nb.files.label_variants import LabelVariantResolver
from stream_nb.files.numbers import DecimalMark
from stream_nb.files.source import PREFIX_SIZE, STDIN_PATH, FileSource, TextBuffer
from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.diagnostics import diagnose_base64_decimals
from stream_nb.settings import Settings

_ZIP_MAGIC = b"PK\3\4"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

#: Receives the number of rows processed, and the fraction of the file (None if it is unknown).
type ProgressCallback = Callable[[int, float | None], None]


@dataclass(frozen=True)
class FileBatch:
    """Consecutive rows of a file."""

    decoded: DecodedBatch
    #: The line number of each row of `decoded`.
    line_numbers: list[int]
    #: The fraction of the file that has been read, or None if it is unknown.
    fraction_read: float | None
    #: Messages for the user about how the file was interpreted. Each appears in one batch only.
    notes: list[str]


@dataclass(frozen=True)
class FileOptions:
    #: None to infer it.
    decimal_mark: DecimalMark | None = None
    #: The name of a Python codec. A byte-order mark overrides it.
    encoding: str = "utf-8"
    #: Whether a table without a label column is rejected.
    requires_labels: bool = False


def read_file(
    path: str, settings: Settings, options: FileOptions | None = None
) -> Iterator[FileBatch]:
    """Yield the rows of `path`, or of standard input for "-". Invalid rows are RowKind.INVALID.

    Raise UsageError if the file has no rows, cannot be read to its end, or is ambiguous.
    """
    settings = replace(settings, format="json", schema_registry=None, labels=None, with_event=False)
    display_name = "standard input" if path == STDIN_PATH else path
    try:
        with ExitStack() as exit_stack:
            yield from _read_batches(path, settings, options or FileOptions(), exit_stack)
    except UsageError as error:
        raise UsageError(f"{display_name}: {error}") from None
    except OSError as error:
        raise UsageError(f"{display_name} cannot be read: {error.strerror or error}") from None
    except EOFError, zlib.error:
        raise UsageError(f"{display_name}: the gzip data is corrupt or truncated") from None


def format_row_errors(decoded: DecodedBatch, line_numbers: list[int], max_count: int) -> list[str]:
    """Return "line N: detail" for the first `max_count` invalid rows of `decoded`."""
    return [
        f"line {line_numbers[row]}: {decoded.errors[row].detail}"
        for row in sorted(decoded.errors)[:max_count]
    ]


def _read_batches(
    path: str, settings: Settings, options: FileOptions, exit_stack: ExitStack
) -> Iterator[FileBatch]:
    source = FileSource(path, exit_stack)
    notes: list[str] = []
    is_workbook = source.prefix.startswith(_ZIP_MAGIC)
    text = None if is_workbook else TextBuffer(source.blocks, options.encoding)
    if text and (is_json(text.data[:PREFIX_SIZE]) or _has_json_suffix(path)):
        file = read_json(text, settings, notes)
    else:
        file = _read_table(text or source, settings, options, exit_stack, notes)
    resolver = LabelVariantResolver(
        settings.classes, notes, merges_variants=bool(file.column_names)
    )
    has_rows = False
    for decoded, line_numbers in _decode_file(file):
        if not has_rows and (note := diagnose_base64_decimals(decoded.features, settings)):
            notes.append(note)
        has_rows = True
        decoded = replace(decoded, labels=resolver.resolve_labels(decoded.labels, line_numbers))
        fraction_read = None if is_workbook else source.get_fraction_read()
        yield FileBatch(decoded, line_numbers, fraction_read, notes.copy())
        notes.clear()
    if not has_rows:
        raise UsageError("the file has no rows")


def _read_table(
    source: TextBuffer | FileSource,
    settings: Settings,
    options: FileOptions,
    exit_stack: ExitStack,
    notes: list[str],
) -> ChunkedFile:
    """Read delimited text or a workbook. The imports are slow, and JSON needs none of them."""
    from stream_nb.files.table import read_table

    grid: Grid
    if isinstance(source, TextBuffer):
        from stream_nb.files.delimited import DelimitedGrid

        grid = DelimitedGrid(source, settings.label_at, settings.max_message_size)
    else:
        from stream_nb.files.workbook import WorkbookGrid

        grid = WorkbookGrid(source.blocks, settings.label_at, exit_stack, notes)
    header = read_header(grid, settings.label_at, notes, requires_labels=options.requires_labels)
    return read_table(grid, header, settings, options.decimal_mark, notes)


def _has_json_suffix(path: str) -> bool:
    """Return whether `path` is named as JSON, so that an invalid first line is a JSON error."""
    return path.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)


def _decode_file(file: ChunkedFile) -> Iterator[tuple[DecodedBatch, list[int]]]:
    """Yield the rows of each chunk, with missing ids generated, and their line numbers."""
    decoder = Decoder(file.settings)
    file_digest = ""
    row_count = 0
    for chunk in file.chunks:
        decoded = _decode_chunk(decoder, chunk)
        file_digest = file_digest or compute_file_digest(decoded)
        if not decoded.ids.sizes.all():
            decoded = replace(decoded, ids=fill_missing_ids(decoded, file_digest, row_count + 1))
        row_count += len(decoded)
        yield decoded, np.array(chunk.line_numbers)[decoded.message_indexes].tolist()


def _decode_chunk(decoder: Decoder, chunk: MessageChunk) -> DecodedBatch:
    messages = replace(MessageBatch.from_values([None] * len(chunk.values)), values=chunk.values)
    decoded = decoder.decode(messages, generate_ids=False)
    if not chunk.errors:
        return decoded
    # Only tables have chunk errors, and their messages are never split, so the indexes agree.
    kinds = decoded.kinds.copy()
    kinds[list(chunk.errors)] = RowKind.INVALID
    return replace(decoded, kinds=kinds, errors=decoded.errors | chunk.errors)
