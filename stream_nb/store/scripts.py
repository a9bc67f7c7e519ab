"""Loads this package's Lua scripts, and fits their keys and arguments into one request."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec

#: The most keys, fields or values in one request. ElastiCache Serverless allows 3,999 arguments,
#: and Lua's `unpack` fails near 8,000. The limit is even, so no field-value pair is split.
MAX_REQUEST_ITEMS = 3000


class ScriptCall(NamedTuple):
    source: bytes
    keys: list[str]
    arguments: Sequence[Any]


@cache
def load_script(name: str) -> bytes:
    return files(__package__).joinpath(f"{name}.lua").read_bytes()


def build_script_call(name: str, keys: list[str], arguments: Sequence[Any]) -> ScriptCall:
    """Return a call of `<name>.lua`. What exceeds `MAX_REQUEST_ITEMS` is packed for overflow.lua.

    Packed arguments must be bytes.
    """
    if len(keys) + len(arguments) <= MAX_REQUEST_ITEMS:
        return ScriptCall(load_script(name), keys, arguments)
    limit = MAX_REQUEST_ITEMS // 2
    overflow = {"keys": keys[limit:], "sizes": list(map(len, arguments[limit:]))}
    return ScriptCall(
        load_script("overflow") + load_script(name),
        keys[:limit],
        [*arguments[:limit], b"".join(arguments[limit:]), msgspec.json.encode(overflow)],
    )
