"""Cold segments, stored as independently compressed blocks of BLOCK_BYTES.

A block ignores record boundaries, so a record has the same offset before and after compression.
"""

from collections.abc import Iterable, Mapping
from compression import zstd

BLOCK_BYTES = 2**13
_COMPRESSION_LEVEL = 1


def get_block_indexes(offset: int, size: int) -> range:
    """Return the blocks that hold `size` bytes from `offset`.

    >>> get_block_indexes(BLOCK_BYTES - 1, 2), get_block_indexes(0, BLOCK_BYTES)
    (range(0, 2), range(0, 1))
    """
    return range(offset // BLOCK_BYTES, (offset + size - 1) // BLOCK_BYTES + 1)


def compress_blocks(blocks: Mapping[int, bytes | bytearray]) -> dict[int, bytes]:
    """Return one zstd frame for each of `blocks`."""
    compressor = zstd.ZstdCompressor(_COMPRESSION_LEVEL)
    return {
        index: compressor.compress(block, compressor.FLUSH_FRAME) for index, block in blocks.items()
    }


def compress_segment(lines: bytes) -> dict[int, bytes]:
    """Return the frames of a whole segment, by block index."""
    return compress_blocks(
        {
            index: lines[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]
            for index in get_block_indexes(0, len(lines))
        }
    )


def extract_ranges(
    frames: Mapping[int, bytes | None], ranges: Iterable[tuple[int, int]]
) -> list[bytes]:
    """Return the bytes of each `(offset, size)`. `frames` has their blocks, or None if evicted."""
    blocks = {index: zstd.decompress(frame) if frame else b"" for index, frame in frames.items()}
    chunks = []
    for offset, size in ranges:
        chunk = b"".join(map(blocks.__getitem__, get_block_indexes(offset, size)))
        start = offset % BLOCK_BYTES
        chunks.append(chunk[start : start + size])
    return chunks


def overwrite_range(blocks: Mapping[int, bytearray], offset: int, data: bytes) -> None:
    """Write `data` at `offset` of the segment whose uncompressed `blocks` are given."""
    for index in get_block_indexes(offset, len(data)):
        block_start = index * BLOCK_BYTES
        part = data[max(0, block_start - offset) : block_start + BLOCK_BYTES - offset]
        start = max(0, offset - block_start)
        blocks[index][start : start + len(part)] = part
