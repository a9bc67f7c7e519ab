"""A file or standard input as a decompressed byte stream, and that stream as text."""

import codecs
import gzip
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import webencodings

from stream_nb.errors import UsageError

STDIN_PATH = "-"
PREFIX_SIZE = 4096

_BLOCK_SIZE = 2**16
_GZIP_MAGIC = b"\x1f\x8b"
_ENCODING_HINT = "pass the file's encoding, such as --encoding cp1252 (Excel on Windows)"


class FileSource:
    """An open input. `blocks` yields all of its decompressed bytes, and `prefix` is the first."""

    def __init__(self, path: str, exit_stack: ExitStack) -> None:
        """Open `path`, or standard input for "-". `exit_stack` closes it."""
        self._file = exit_stack.enter_context(_open_binary(path))
        stream = self._file
        self.prefix = stream.read(PREFIX_SIZE)
        if self.prefix.startswith(_GZIP_MAGIC):
            compressed = cast(BinaryIO, _PrefixedStream(self.prefix, stream))
            stream = cast(BinaryIO, exit_stack.enter_context(gzip.GzipFile(fileobj=compressed)))
            self.prefix = stream.read(PREFIX_SIZE)
        self.blocks = chain([self.prefix], iter(partial(stream.read, _BLOCK_SIZE), b""))
        is_regular_file = path != STDIN_PATH and Path(path).is_file()
        self._file_size = Path(path).stat().st_size if is_regular_file else 0

    def get_fraction_read(self) -> float | None:
        """Return the fraction of the file that has been read, or None if its size is unknown."""
        return min(self._file.tell() / self._file_size, 1.0) if self._file_size else None


class TextBuffer:
    """The unread part of a text file, as UTF-8."""

    def __init__(self, blocks: Iterable[bytes], encoding: str) -> None:
        """Decode `blocks` from `encoding`, unless they start with a byte-order mark."""
        self._blocks = _transcode_blocks(blocks, encoding)
        self.data = b""
        #: Whether `data` reaches the end of the file.
        self.is_final = False
        self.fill(PREFIX_SIZE)
        if b"\0" in self.data.partition(b"\n")[0]:
            raise UsageError(
                "line 1 has NUL characters: for UTF-16 text, pass --encoding utf-16le or utf-16be"
            )

    def fill(self, min_size: int) -> None:
        """Extend `data` to at least `min_size` bytes, or to the end of the file."""
        parts = [self.data]
        size = len(self.data)
        while size < min_size and not self.is_final:
            parts.append(next(self._blocks, b""))
            size += len(parts[-1])
            self.is_final = not parts[-1]
        self.data = b"".join(parts)

    def discard(self, size: int) -> None:
        """Remove the first `size` bytes of `data`."""
        self.data = self.data[size:]

    def read_blocks(self) -> Iterator[bytes]:
        """Return the rest of the file, in blocks. The buffer cannot be used afterward."""
        return chain([self.data], self._blocks)


def _transcode_blocks(blocks: Iterable[bytes], encoding_name: str) -> Iterator[bytes]:
    encoding = webencodings.Encoding(encoding_name, codecs.lookup(encoding_name))
    line_number = 1
    try:
        texts, _ = webencodings.iter_decode(blocks, encoding, errors="strict")
        for block in map(str.encode, texts):
            line_number += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            yield block
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line_number += error.object[: error.start].count(b"\n")
            encoding_name = error.encoding if error.encoding.startswith("utf") else encoding_name
        raise UsageError(
            f"line {line_number} is not {encoding_name.upper()} text: {_ENCODING_HINT}"
        ) from None


def _open_binary(path: str) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if path == STDIN_PATH else Path(path).open("rb")


class _PrefixedStream:
    """Reads `prefix`, and then `remainder`: a pipe cannot seek back to its start."""

    def __init__(self, prefix: bytes, remainder: BinaryIO) -> None:
        self._prefix = io.BytesIO(prefix)
        self._remainder = remainder

    def read(self, size: int) -> bytes:
        data = self._prefix.read(size)
        return data + self._remainder.read(size - len(data))
