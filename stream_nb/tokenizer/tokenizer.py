"""The tokenizer, which parses and validates a batch of JSON features."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from stream_nb.errors import InvalidMessageError
from stream_nb.native.arrays import (
    Array,
    BoolArray,
    ByteArray,
    Int64Array,
    StructArray,
    UInt64Array,
)
from stream_nb.native.columns import BytesColumn
from stream_nb.native.intrinsics import PADDING
from stream_nb.native.jit import kernel
from stream_nb.settings import Settings
from stream_nb.tokenizer.config import serialize_tokenizer_config
from stream_nb.tokenizer.extraction import extract_tokens
from stream_nb.tokenizer.fields import resolve_field
from stream_nb.tokenizer.json_scanner import (
    NORMALIZED_STRING,
    UNICODE_STRING,
    ScannedRows,
    scan_json,
)
from stream_nb.tokenizer.normalization import normalize_values
from stream_nb.tokenizer.token_buffer import TokenBuffer
from stream_nb.tokenizer.token_names import MAX_NAME_BYTES, write_token_name
from stream_nb.tokenizer.token_types import FIELD_PAIRS_NAME, TokenType
from stream_nb.tokenizer.unicode import CHARACTER_CLASSES, get_normalizer
from stream_nb.tokenizer.values import (
    FIELD_DTYPE,
    FIELD_KINDS,
    LOOK_UP_NUMBERS,
    LOOK_UP_VALUES,
    LOOK_UP_WORDS,
    ParsedValues,
    parse_values,
)
from stream_nb.tokenizer.vectors import NO_VECTORS, RowVectors, VectorReader
from stream_nb.tokenizer.words import MASK_NAMES

_decode_string = msgspec.json.Decoder(str).decode


class Token(NamedTuple):
    field: str
    token_type: TokenType
    #: The stored name. `format_token` converts it to display text.
    text: str


@dataclass(slots=True)
class TokenizedRows:
    """Parsed features, one row per JSON object. The model extracts a row's tokens on demand."""

    parsed: ParsedValues
    #: The name of each of `parsed.fields`, as the rows spell it. Several may name one field.
    field_names: list[str]
    #: Per row. Equal features have equal digests, whatever the order of their keys.
    digests: UInt64Array
    #: Per row. It is 0 for a row that has no tokens or is in `errors`.
    estimated_token_counts: Int64Array
    #: An upper bound on the token count of every row that is not in `errors`.
    max_token_count: int
    #: The rejected rows, by index.
    errors: dict[int, InvalidMessageError]
    vectors: RowVectors = NO_VECTORS

    def __len__(self) -> int:
        return len(self.digests)

    def concatenate(self, other: TokenizedRows) -> TokenizedRows:
        """Return a copy of these rows, followed by the rows of `other`."""
        first = self.parsed
        second = other.parsed
        values = _concatenate_arrays(first.values, second.values)
        fields = _concatenate_arrays(first.fields, second.fields)
        for appended in (values[len(first.values) :], fields[len(first.fields) :]):
            appended["start"] += len(first.text)
            appended["end"] += len(first.text)
        values["field_index"][len(first.values) :] += len(first.fields)
        _share_lookups(fields)
        text = _concatenate_arrays(first.text, second.text)
        row_starts = _concatenate_arrays(
            first.row_starts[:-1], second.row_starts + len(first.values)
        )
        return TokenizedRows(
            ParsedValues(text, values, row_starts, fields, CHARACTER_CLASSES, first.version),
            self.field_names + other.field_names,
            _concatenate_arrays(self.digests, other.digests),
            _concatenate_arrays(self.estimated_token_counts, other.estimated_token_counts),
            max(self.max_token_count, other.max_token_count),
            self.errors | {len(self) + row: error for row, error in other.errors.items()},
            self.vectors.concatenate(other.vectors),
        )


def _concatenate_arrays(first: Array, second: Array) -> Array:
    # As bytes, because NumPy copies structured rows one field at a time.
    return np.concatenate([first.view(np.uint8), second.view(np.uint8)]).view(first.dtype)


def _share_lookups(fields: StructArray) -> None:
    """Make the `lookups` agree among the rows of `fields` that stand for one field."""
    field_hashes = fields["hash"].tolist()
    if len(set(field_hashes)) < len(field_hashes):
        lookups: dict[int, int] = defaultdict(int)
        for field_hash, field_lookups in zip(field_hashes, fields["lookups"].tolist(), strict=True):
            lookups[field_hash] |= field_lookups
        fields["lookups"] = [lookups[field_hash] for field_hash in field_hashes]


class Tokenizer:
    """Tokenizes features with the version, the `--field` rules and the limits of `settings`.

    Threads may share a tokenizer.
    """

    def __init__(self, settings: Settings) -> None:
        #: The serialized tokenizer config, which is stored with the model.
        self.config = serialize_tokenizer_config(settings)
        self._settings = settings
        self._normalizer = get_normalizer(settings.tokenizer_version)
        self._vector_reader = VectorReader(settings) if settings.vector_fields else None

    def tokenize(self, features: BytesColumn | Sequence[Raw | bytes]) -> TokenizedRows:
        """Parse `features`. Each item must be a valid JSON object in UTF-8.

        A row that exceeds a limit is reported in the result's `errors`. Each `--embed` text that
        has no stored embedding is embedded, which takes milliseconds.
        """
        column = features if isinstance(features, BytesColumn) else BytesColumn.from_items(features)
        buffer = column.buffer
        if column.ends.max(initial=0) + len(PADDING) > len(buffer):
            buffer = b"".join((buffer, PADDING))
        source = np.frombuffer(buffer, np.uint8)
        source.flags.writeable = False  # numba would compile again for a writable array
        scanned = scan_json((source, column.starts, column.ends), self._settings.max_nesting)
        return self.tokenize_scanned(source, ScannedRows(*scanned))

    def tokenize_scanned(self, source: ByteArray, scanned: ScannedRows) -> TokenizedRows:
        """Parse the values that `scanned` locates in `source`. The result owns `scanned.values`."""
        version = self._settings.tokenizer_version
        field_names, fields, prefix = self._resolve_fields(source, scanned.keys)
        vector_scan = None
        if self._vector_reader is not None:
            vector_scan = self._vector_reader.read_vectors(source, scanned, field_names)
            scanned = vector_scan.remaining
        values = scanned.values
        text, undecided_count = normalize_values(
            source, values, prefix, self._normalizer.mappings, CHARACTER_CLASSES, version
        )
        if undecided_count:
            text = self._append_undecided_strings(source, values, text)
        parsed = ParsedValues(text, values, scanned.row_starts, fields, CHARACTER_CLASSES, version)
        digests, estimated_counts, max_counts, has_infinity = parse_values(parsed)
        _share_lookups(fields)
        errors = self._validate_rows(parsed, max_counts, scanned.is_too_deep, has_infinity)
        vectors = NO_VECTORS
        if vector_scan is not None:
            vectors = vector_scan.vectors
            digests += vector_scan.digests
            errors |= vector_scan.errors
            # Each component is a stored entry, as a token is.
            estimated_counts += vectors.count_components(len(digests))
        if errors:
            estimated_counts[list(errors)] = 0
            max_counts[list(errors)] = 0
        max_count = int(max_counts.max(initial=0))
        return TokenizedRows(
            parsed, field_names, digests, estimated_counts, max_count, errors, vectors
        )

    def append_embeddings(self, features: BytesColumn) -> BytesColumn:
        """Return `features` with their embeddings, so that tokenizing them again is fast."""
        if not self._settings.embed:
            return features
        return self.tokenize(features).vectors.append_embeddings(features)

    def list_tokens(self, features: Raw | bytes, *, include_lookups: bool = False) -> list[Token]:
        """Return the tokens that a training example with `features` is counted under.

        With `include_lookups`, also return each token that a prediction may look up.
        """
        rows = self.tokenize([features])
        if rows.errors:  # `max_token_count` does not bound a rejected row
            return []
        if include_lookups:
            rows.parsed.fields["lookups"] = LOOK_UP_VALUES | LOOK_UP_WORDS | LOOK_UP_NUMBERS
        buffer = TokenBuffer.allocate(rows.max_token_count)
        names = _write_token_names(rows.parsed, buffer).tobytes().decode().split("\n")[:-1]
        tokens = []
        for token, name in zip(buffer.tokens, names, strict=False):
            if not (token["is_learned"] or include_lookups):
                continue
            token_type = TokenType(token["token_type"])
            if token_type >= TokenType.FIELD_PAIR:
                field_name = FIELD_PAIRS_NAME
            else:
                value = rows.parsed.values[token["value_index"]]
                field_name = rows.field_names[value["field_index"]]
            tokens.append(Token(field_name, token_type, name))
        return tokens

    def _resolve_fields(
        self, source: ByteArray, keys: StructArray
    ) -> tuple[list[str], StructArray, ByteArray]:
        """Return each key's field name, the fields, and the start of their text."""
        rules = self._settings.fields
        version = self._settings.tokenizer_version
        source_bytes = source.data
        prefix = bytearray(MASK_NAMES.data)
        names: list[str] = []
        fields = []
        for _, parent, start, end, _ in keys.tolist():
            parent_name = names[parent] if parent >= 0 else None
            json_key = bytes(source_bytes[start:end])
            name, field_key, kind = resolve_field(parent_name, json_key, rules, version)
            names.append(name)
            kind_index = FIELD_KINDS.index("ignore" if kind == "vector" else kind)
            fields.append((0, len(prefix), len(prefix) + len(field_key), kind_index, 0))
            prefix += field_key
        return names, np.array(fields, FIELD_DTYPE), np.frombuffer(prefix, np.uint8)

    def _append_undecided_strings(
        self, source: ByteArray, values: StructArray, text: ByteArray
    ) -> ByteArray:
        """Normalize the undecided `values` in Python, and append them to a copy of `text`."""
        indexes = np.flatnonzero(values["form"] == UNICODE_STRING)
        spans = zip(values["start"][indexes].tolist(), values["end"][indexes].tolist(), strict=True)
        strings = [_decode_string(source.data[start - 1 : end + 1]) for start, end in spans]
        lines = self._normalizer.normalize_strings(strings)
        sizes = np.fromiter(map(len, lines), np.int64, len(lines))
        ends = len(text) + (sizes + 1).cumsum() - 1
        values["start"][indexes] = ends - sizes
        values["end"][indexes] = ends
        values["form"][indexes] = NORMALIZED_STRING
        return np.concatenate([text, np.frombuffer(b"\n".join([*lines, PADDING]), np.uint8)])

    def _validate_rows(
        self,
        parsed: ParsedValues,
        max_counts: Int64Array,
        is_too_deep: BoolArray,
        has_infinity: BoolArray,
    ) -> dict[int, InvalidMessageError]:
        """Return an error for each row that exceeds a limit."""
        max_nesting = self._settings.max_nesting
        max_tokens = self._settings.max_message_tokens
        errors = {}
        for row in (is_too_deep | has_infinity | (max_counts > max_tokens)).nonzero()[0].tolist():
            if is_too_deep[row]:
                detail = f"the features are nested more than {max_nesting} deep; see --max-nesting"
                errors[row] = InvalidMessageError("too-deep", detail)
            elif has_infinity[row]:
                detail = "a number is too large for a 64-bit float"
                errors[row] = InvalidMessageError("bad-number", detail)
            elif (
                _count_tokens(parsed, row, TokenBuffer.allocate(int(max_counts[row]))) > max_tokens
            ):
                detail = (
                    f"the features have more than {max_tokens} tokens; see --max-message-tokens"
                )
                errors[row] = InvalidMessageError("too-many-tokens", detail)
        return errors


@kernel
def _count_tokens(parsed: ParsedValues, row: int, buffer: TokenBuffer) -> int:
    """Return the number of tokens of `row` that count toward `--max-message-tokens`.

    Pairs are excluded, since users cannot see them.
    """
    token_count = 0
    for token in buffer.tokens[: extract_tokens(parsed, row, buffer)]:
        token_count += token["is_learned"] and token["token_type"] < TokenType.WORD_PAIR.value
    return token_count


@kernel
def _write_token_names(parsed: ParsedValues, buffer: TokenBuffer) -> Array:
    """Extract the tokens of the first row into `buffer`, and return their names as lines."""
    tokens = buffer.tokens[: extract_tokens(parsed, 0, buffer)]
    names = np.empty(len(tokens) * MAX_NAME_BYTES, np.uint8)
    offset = 0
    for token in tokens:
        offset = write_token_name(parsed, tokens, token, names, offset)
    return names[:offset]
