"""Reads JSON files: one message per line, an array of messages, or multiline objects."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from itertools import chain, islice
from typing import Any

import ijson  # type: ignore[import-untyped]
import msgspec
import numpy as np
from msgspec import Raw

from stream_nb.errors import UsageError
from stream_nb.files.chunks import (
    MAX_CHUNK_BYTES,
    MAX_CHUNK_ROWS,
    ChunkedFile,
    MessageChunk,
    split_into_chunks,
)
from stream_nb.files.source import PREFIX_SIZE, TextBuffer
from stream_nb.messages.json_paths import decode_members
from stream_nb.messages.row_errors import map_rows
from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import NullableBytesColumn
from stream_nb.settings import Settings

_ARRAY_PATTERN = re.compile(rb"\s*\[\s*[{\]]")
_OBJECT_PATTERN = re.compile(rb'\s*\{\s*["}]')
# The first line ends inside the object, and the second line does not start another object.
_MULTILINE_OBJECT_PATTERN = re.compile(rb"\s*\{([^\n]*[,{\[:])?[ \t\r]*\n(?!\{)")
_NON_FINITE_PATTERN = re.compile(rb"(?:^|[:,\[])\s*(NaN|-?Infinity)\b")
_NEWLINE, _CARRIAGE_RETURN, _OBJECT_START, _OBJECT_END = b"\n\r{}"
_LAYOUT_SAMPLE_SIZE = 200

_encode_json = msgspec.json.Encoder(decimal_format="number").encode

#: (line number, JSON text, size in bytes)
type _JsonRow = tuple[int, bytes, int]


def is_json(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` contains JSON objects."""
    return bool(_ARRAY_PATTERN.match(prefix) or _OBJECT_PATTERN.match(prefix))


def read_json(text: TextBuffer, settings: Settings, notes: list[str]) -> ChunkedFile:
    """Return the messages of `text`, with `settings` adapted to their keys."""
    prefix = text.data[:PREFIX_SIZE]
    is_array = _ARRAY_PATTERN.match(prefix)
    if is_array or _MULTILINE_OBJECT_PATTERN.match(prefix):
        ijson_prefix = "item" if is_array else ""
        rows = _stream_items(text.read_blocks(), ijson_prefix, settings.max_message_size)
        chunks: Iterator[MessageChunk] = (
            MessageChunk(line_numbers, NullableBytesColumn.from_items(values))
            for line_numbers, values in split_into_chunks(rows)
        )
    else:
        chunks = _read_json_lines(text.read_blocks(), settings.max_message_size)
    first_chunk = next(chunks, None)
    if first_chunk is None:
        return ChunkedFile(chunks, settings)
    return ChunkedFile(chain([first_chunk], chunks), _infer_layout(settings, first_chunk, notes))


def _read_json_lines(blocks: Iterable[bytes], max_size: int) -> Iterator[MessageChunk]:
    """Yield the non-empty lines. A line that is truncated is still longer than `max_size`."""
    parts: list[bytes] = []
    #: For each of `parts`, the offsets of its newlines in the joined parts.
    newline_offsets: list[Int64Array] = []
    size = 0
    line_count = 0
    partial_line_size = 0
    first_line_number = 1
    for block in chain(blocks, [None]):
        data = b"\n" if block is None else block
        offsets = np.flatnonzero(np.frombuffer(data, np.uint8) == _NEWLINE)
        if not len(offsets) and partial_line_size > max_size + PREFIX_SIZE:
            continue
        partial_line_size = len(data) + (-offsets[-1] if len(offsets) else partial_line_size)
        parts.append(data)
        newline_offsets.append(offsets + size)
        size += len(data)
        line_count += len(offsets)
        while line_count and (
            line_count >= MAX_CHUNK_ROWS or size > MAX_CHUNK_BYTES or block is None
        ):
            text = b"".join(parts)
            ends, other_ends = np.split(np.concatenate(newline_offsets), [MAX_CHUNK_ROWS])
            lines = _strip_lines(text, ends, max_size)
            rows = np.flatnonzero(lines.sizes)
            if len(rows):
                yield MessageChunk((first_line_number + rows).tolist(), lines.take(rows))
            first_line_number += len(ends)
            parts = [text[ends[-1] + 1 :]]
            newline_offsets = [other_ends - (ends[-1] + 1)]
            size = len(parts[0])
            line_count = len(other_ends)


def _strip_lines(text: bytes, newline_offsets: Int64Array, max_size: int) -> NullableBytesColumn:
    """Return the lines of `text` without surrounding whitespace, unless they are too long."""
    buffer = np.frombuffer(text, np.uint8)
    starts = np.append(0, newline_offsets[:-1] + 1)
    ends = newline_offsets - (
        (buffer[newline_offsets - 1] == _CARRIAGE_RETURN) & (newline_offsets > starts)
    )
    is_object = (buffer[starts] == _OBJECT_START) & (buffer[ends - 1] == _OBJECT_END)
    for row in np.flatnonzero(~is_object & (ends > starts) & (ends - starts <= max_size)).tolist():
        # Concatenated files have a byte-order mark at the start of each original file.
        line = text[starts[row] : ends[row]].removeprefix(BOM_UTF8).lstrip()
        starts[row] = ends[row] - len(line)
        ends[row] = starts[row] + len(line.rstrip())
    return NullableBytesColumn(text, starts, ends)


def _stream_items(blocks: Iterable[bytes], ijson_prefix: str, max_size: int) -> Iterator[_JsonRow]:
    """Yield the values at `ijson_prefix`, each with the number of the line where it ends."""
    items: list[Any] = ijson.sendable_list()
    parser = ijson.items_coro(items, ijson_prefix, multiple_values=True)
    line_number = 0
    pending_size = 0
    is_line_start = True
    data = b""
    try:
        for data in chain.from_iterable(map(BytesIO, blocks)):
            line_number += is_line_start
            is_line_start = data.endswith(b"\n")
            parser.send(data)
            pending_size = 0 if items else pending_size + len(data.strip())
            if pending_size > 2 * max_size:
                raise UsageError(
                    f"line {line_number}: an item is larger than {max_size} bytes "
                    "(--max-message-size)"
                )
            for value in map(_encode_json, items):
                yield line_number, value, len(value)
            items.clear()
        parser.close()
    except (ijson.JSONError, ArithmeticError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0] if isinstance(error, ijson.JSONError) else repr(error)
        if "invalid char" in cause and (literal := _NON_FINITE_PATTERN.search(data)):
            cause = f"{literal[1].decode()}, which Python's json.dumps writes: write null instead"
        raise UsageError(f"line {line_number}: invalid JSON: {cause[:200]}") from None
    finally:
        with suppress(ijson.JSONError):
            parser.close()


def _infer_layout(settings: Settings, first_chunk: MessageChunk, notes: list[str]) -> Settings:
    """Return `settings` with the case of the file's keys, and `features_at="."` for flat rows."""
    if settings.split:
        return settings
    keys = _collect_keys(islice(first_chunk.values, _LAYOUT_SAMPLE_SIZE))
    if not keys.keys() >= {settings.features_at, settings.label_at}:
        keys = _collect_keys(first_chunk.values)
    keys_by_folded_name = {key.strip().casefold(): key for key in keys}

    def resolve_key(path: str) -> str:
        return path if path in keys else keys_by_folded_name.get(path.casefold(), path)

    settings = replace(
        settings,
        id_at=tuple(map(resolve_key, settings.id_at)),
        label_at=resolve_key(settings.label_at),
        features_at=resolve_key(settings.features_at),
    )
    unreserved_keys = keys.keys() - {*settings.id_at, settings.label_at, "labeller", "retract"}
    is_flat = settings.features_at == "features" and "features" not in keys and unreserved_keys
    if is_flat and settings.label_at in keys:
        if keys.keys().isdisjoint(settings.id_at):  # rows without an id cannot be labels
            return replace(settings, features_at=".")
        notes.append(
            'the records have no "features", so each is read as a label for an earlier event; '
            "if their other fields are the features, add --features-at ."
        )
    return settings


def _collect_keys(values: Iterable[bytes | None]) -> dict[str, None]:
    """Return the top-level keys of the valid objects in `values`, in order."""
    objects: list[dict[str, Raw]] = map_rows(
        decode_members, filter(None, values), default={}, errors={}
    )
    return dict.fromkeys(chain.from_iterable(objects))
