"""Each row's quantized vectors: those of `NAME:vector` fields, and embeddings of `--embed` fields.

A record's features end with one member for each embedded text, `"stream-nb.embedding.FIELD"`,
which holds its vector in base64. Unlearning reads that, so it is exact on any hardware.
"""

import logging
import math
import re
from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b

import msgspec
import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.native.arrays import ByteArray, Float64Array, Int64Array, StructArray, UInt64Array
from stream_nb.native.columns import BytesColumn
from stream_nb.settings import EMBEDDING_KEY_PREFIX, Settings
from stream_nb.tokenizer.fields import get_field_key
from stream_nb.tokenizer.json_scanner import NUMBER_LITERAL, ScannedRows
from stream_nb.tokenizer.sentence_model import load_sentence_model

logger = logging.getLogger(__name__)

MIN_DIMENSIONS = 2
MAX_DIMENSIONS = 4096
#: The root mean square of a quantized vector's components. An int8 holds six times that.
_COMPONENT_SCALE = 20
_MAX_COMPONENT = 127
#: A field that none of this many rows has is probably misspelled.
_ROWS_BEFORE_WARNING = 100
_SPACE = ord(" ")
_MEMBER_PREFIX = b',"' + EMBEDDING_KEY_PREFIX.encode()
_MEMBER_PATTERN = re.compile(rb',"(?:[^"\\]|\\.)*+":"[\w+/=]*+"')

_decode_string = msgspec.json.Decoder(str).decode
_decode_numbers = msgspec.json.Decoder(list[float]).decode


@dataclass(frozen=True, slots=True)
class RowVectors:
    #: At row * field count + field: the int8 components, or none if the row lacks the field.
    components: BytesColumn
    #: By row, the JSON members that hold the embeddings that its features do not have yet.
    new_members: dict[int, bytes]

    def concatenate(self, other: RowVectors) -> RowVectors:
        """Return these rows followed by `other`, whose features must already be stored."""
        if self is NO_VECTORS:
            return self
        components = BytesColumn.concatenate([self.components, other.components])
        return RowVectors(components, self.new_members)

    def count_components(self, row_count: int) -> Int64Array:
        """Return the total length of each row's vectors."""
        counts: Int64Array = self.components.sizes.reshape(row_count, -1 if row_count else 0).sum(1)
        return counts

    def append_embeddings(self, features: BytesColumn) -> BytesColumn:
        """Return the `features` of these rows as a record stores them."""
        if not self.new_members:
            return features
        items = list(features)
        for row, members in self.new_members.items():
            items[row] = items[row].rstrip().removesuffix(b"}") + members + b"}"
        return BytesColumn.from_items(items)


NO_VECTORS = RowVectors(BytesColumn.from_items([]), {})


@dataclass(frozen=True, slots=True)
class VectorScan:
    vectors: RowVectors
    #: The scanned rows without the values that are vectors.
    remaining: ScannedRows
    #: By row, a hash of its `NAME:vector` fields. An embedding adds nothing to its text's digest.
    digests: UInt64Array
    errors: dict[int, InvalidMessageError]


class VectorReader:
    """Reads and embeds `settings.vector_fields`. Threads may share an instance."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fields = settings.vector_fields
        self._missing_fields = set(self._fields)
        self._row_count = 0

    def read_vectors(
        self, source: ByteArray, scanned: ScannedRows, field_names: list[str]
    ) -> VectorScan:
        """Return the vectors of `scanned`, whose keys have `field_names`."""
        row_count = len(scanned.is_too_deep)
        items = [b""] * (row_count * len(self._fields))
        new_members: dict[int, bytes] = {}
        digests = np.zeros(row_count, np.uint64)
        errors: dict[int, InvalidMessageError] = {}
        is_vector = np.zeros(len(scanned.values), np.bool_)
        for position, field in enumerate(self._fields):
            is_embedded = field in self._settings.embed
            key = EMBEDDING_KEY_PREFIX + field if is_embedded else field
            mask = self._match_values(scanned, field_names, key)
            is_vector |= mask
            vectors = {}
            for row, values in _group_by_row(scanned, mask).items():
                try:
                    vectors[row] = (_decode_stored if is_embedded else _parse_list)(source, values)
                except ValueError as error:
                    detail = f"the field '{key}' is not a vector: {error}"
                    errors[row] = InvalidMessageError("bad-vector", detail)
            if is_embedded:
                mask = self._match_values(scanned, field_names, field)
                for row, values in _group_by_row(scanned, mask).items():
                    if row not in vectors and (vector := self._embed_values(source, values)):
                        vectors[row] = vector
                        member = b',%b:"%b"' % (msgspec.json.encode(key), b64encode(vector))
                        new_members[row] = new_members.get(row, b"") + member
            for row, vector in vectors.items():
                items[row * len(self._fields) + position] = vector
                if vector and not is_embedded:
                    digests[row] ^= _hash_vector(field, vector)
            if vectors:
                self._missing_fields.discard(field)
        self._warn_about_missing_fields(int(np.count_nonzero(np.diff(scanned.row_starts))))
        removed_counts = np.flatnonzero(is_vector).searchsorted(scanned.row_starts)
        remaining = scanned._replace(
            values=scanned.values[~is_vector], row_starts=scanned.row_starts - removed_counts
        )
        row_vectors = RowVectors(BytesColumn.from_items(items), new_members)
        return VectorScan(row_vectors, remaining, digests, errors)

    def _match_values(self, scanned: ScannedRows, field_names: list[str], field: str) -> np.ndarray:
        """Return a mask of the scanned values that belong to any spelling of `field`."""
        version = self._settings.tokenizer_version
        key = get_field_key(field, version)
        is_match = np.array([get_field_key(name, version) == key for name in field_names], np.bool_)
        mask: np.ndarray = is_match[scanned.values["field_index"]]
        return mask

    def _embed_values(self, source: ByteArray, values: StructArray) -> bytes:
        """Return the vector of the joined `values`, or b"" if they are blank."""
        spans = zip(values["start"].tolist(), values["end"].tolist(), strict=True)
        text = " ".join(_decode_text(source, start, end) for start, end in spans).strip()
        if not text:
            return b""
        return quantize_vector(load_sentence_model(self._settings).embed_text(text))

    def _warn_about_missing_fields(self, row_count: int) -> None:
        self._row_count += row_count
        if self._missing_fields and self._row_count >= _ROWS_BEFORE_WARNING:
            _log_missing_fields(" or ".join(map(repr, sorted(self._missing_fields))))
            self._missing_fields = set()


@cache  # once for all of a process's tokenizers
def _log_missing_fields(names: str) -> None:
    logger.warning("No row so far has %s. Check the names in --embed and --field.", names)


def remove_embeddings(features: bytes) -> bytes:
    """Return a record's `features` without the members that `append_embeddings` added.

    >>> remove_embeddings(b'{"text":"hi","stream-nb.embedding.text":"AQI="}')
    b'{"text":"hi"}'
    """
    end = len(features) - 1
    while (start := features.rfind(_MEMBER_PREFIX, 0, end)) >= 0:
        if not _MEMBER_PATTERN.fullmatch(features, start, end):
            break
        end = start
    return features[:end] + features[-1:]


def quantize_vector(vector: Float64Array) -> bytes:
    """Return `vector`'s direction as int8 components, or b"" if it is zero.

    Every operation is correctly rounded, so the result is the same on any machine.

    >>> np.frombuffer(quantize_vector(np.array([3.0, -4.0])), np.int8).tolist()
    [76, -102]
    """
    if not MIN_DIMENSIONS <= len(vector) <= MAX_DIMENSIONS:
        raise ValueError(
            f"expected {MIN_DIMENSIONS} to {MAX_DIMENSIONS} numbers, got {len(vector)}"
        )
    max_magnitude = np.abs(vector).max()
    if not 0 < max_magnitude < math.inf:
        return b""
    vector = vector / max_magnitude  # so that the squares do not overflow
    norm = math.sqrt(math.fsum((vector * vector).tolist()))
    scale = max(_COMPONENT_SCALE * math.sqrt(len(vector)), _MAX_COMPONENT) / norm
    components = np.rint(vector * scale).clip(-_MAX_COMPONENT, _MAX_COMPONENT)
    return bytes(components.astype(np.int8))


def _group_by_row(scanned: ScannedRows, mask: np.ndarray) -> dict[int, StructArray]:
    """Return the values under `mask`, for each row that has any."""
    indexes = np.flatnonzero(mask)
    values = scanned.values[indexes]
    bounds = indexes.searchsorted(scanned.row_starts)
    rows = np.flatnonzero(np.diff(bounds)).tolist()
    return {row: values[bounds[row] : bounds[row + 1]] for row in rows}


def _decode_text(source: ByteArray, start: int, end: int) -> str:
    """Return the contents of a JSON string, or the text of another scalar."""
    return _decode_string(b'"%b"' % source[start:end].tobytes())


def _parse_list(source: ByteArray, values: StructArray) -> bytes:
    """Return the quantized vector of a list of numbers, or of one string that holds such a list."""
    start = int(values[0]["start"])
    end = int(values[-1]["end"])
    if len(values) == 1 and values[0]["form"] != NUMBER_LITERAL:  # as in a table's cell
        text = _decode_text(source, start, end).strip().encode()
        if not text:
            return b""
    else:
        # The scanner skips nulls, so the list's own brackets must enclose the values.
        while source[start - 1] <= _SPACE:
            start -= 1
        while source[end] <= _SPACE:
            end += 1
        text = source[start - 1 : end + 1].tobytes()
    try:
        return quantize_vector(np.array(_decode_numbers(text)))
    except msgspec.DecodeError:
        raise ValueError("expected a flat list of finite numbers") from None


def _decode_stored(source: ByteArray, values: StructArray) -> bytes:
    text = _decode_text(source, int(values[-1]["start"]), int(values[-1]["end"]))
    vector = b64decode(text, validate=True)
    if not MIN_DIMENSIONS <= len(vector) <= MAX_DIMENSIONS:
        raise ValueError(f"expected {MIN_DIMENSIONS} to {MAX_DIMENSIONS} bytes, got {len(vector)}")
    return vector


def _hash_vector(field: str, vector: bytes) -> np.uint64:
    digest = blake2b(b"%b\n%b" % (field.encode(), vector), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))
