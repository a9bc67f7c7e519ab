"""Field names, and the keys that decide which names are one field. This does not import numba."""

import hashlib
from functools import lru_cache

import msgspec

from stream_nb.settings import FieldKind, get_field_kind, normalize_field_name
from stream_nb.tokenizer.token_types import escape_name

#: A longer field name is truncated, and ends with `~` and a hash of the full name.
_MAX_FIELD_NAME_BYTES = 256
_FIELD_HASH_DIGITS = 16
_CACHE_SIZE = 4096

type _Rules = tuple[tuple[str, FieldKind], ...]
type _ResolvedField = tuple[str, bytes, FieldKind | None]


@lru_cache(_CACHE_SIZE)
def get_field_key(name: str, tokenizer_version: int) -> str:
    """Return what all spellings of the field `name` share. Token keys and field pairs use it.

    >>> get_field_key("Ticket Text", 1), get_field_key("Ticket Text", 2)
    ('Ticket Text', 'tickettext')
    """
    key = normalize_field_name(name) if tokenizer_version >= 2 else name
    return key if len(key.encode()) <= _MAX_FIELD_NAME_BYTES else name


def resolve_field(
    parent_name: str | None, json_key: bytes, rules: _Rules, tokenizer_version: int
) -> _ResolvedField:
    """Return the dotted name of `json_key`, its escaped field key, and its kind under `rules`."""
    # Long keys bypass the cache, which would otherwise have no bound in bytes.
    is_cacheable = len(json_key) < _MAX_FIELD_NAME_BYTES
    resolve = _resolve_field if is_cacheable else _resolve_field.__wrapped__
    return resolve(parent_name, json_key, rules, tokenizer_version)


@lru_cache(_CACHE_SIZE)
def _resolve_field(
    parent_name: str | None, json_key: bytes, rules: _Rules, tokenizer_version: int
) -> _ResolvedField:
    key = msgspec.json.decode(json_key, type=str)
    # The empty name is reserved for field pairs.
    name = (key or '""') if parent_name is None else f"{parent_name}.{key}"
    kind = get_field_kind(name, rules, tokenizer_version)
    encoded_name = name.encode()
    if len(encoded_name) > _MAX_FIELD_NAME_BYTES:
        suffix = "~" + hashlib.sha256(encoded_name).hexdigest()[:_FIELD_HASH_DIGITS]
        name = encoded_name[: _MAX_FIELD_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix
    return name, escape_name(get_field_key(name, tokenizer_version)).encode(), kind
