"""The Redis commands that scripts may use, and the probe that tries them on scratch keys.

A script that fails is not rolled back, so a server must run every one of them before a model is
written to it. `CommitScriptBuilder` accepts no other command, and a test checks the .lua files.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from redis import Redis, exceptions

from stream_nb.errors import FatalError
from stream_nb.store.changelog import generate_id
from stream_nb.store.connection import MIN_SERVER_VERSION, is_transient_error, translate_errors
from stream_nb.store.keys import KeyNames
from stream_nb.store.scripts import MAX_REQUEST_ITEMS, load_script

_SECOND_KEY = "<second key>"


class CommandSpec(NamedTuple):
    key_type: str
    #: What follows the key in the probe. It includes each option that a script uses.
    probe_arguments: tuple[str, ...] = ()


#: In the probe's order.
SCRIPT_COMMANDS = {
    "DEL": CommandSpec("string"),
    "UNLINK": CommandSpec("string"),
    "SET": CommandSpec("string", ("a", "PX", "60000")),
    "GET": CommandSpec("string"),
    "APPEND": CommandSpec("string", ("a",)),
    "SETRANGE": CommandSpec("string", ("0", "a")),
    "GETRANGE": CommandSpec("string", ("0", "0")),
    "EXISTS": CommandSpec("string"),
    "TYPE": CommandSpec("string"),
    "PERSIST": CommandSpec("string"),
    "COPY": CommandSpec("string", (_SECOND_KEY, "REPLACE")),
    "RENAME": CommandSpec("string", (_SECOND_KEY,)),
    "HSET": CommandSpec("hash", ("a", "1", "b", "1")),
    "HINCRBY": CommandSpec("hash", ("a", "1")),
    "HGET": CommandSpec("hash", ("a",)),
    "HMGET": CommandSpec("hash", ("a",)),
    "HGETALL": CommandSpec("hash"),
    "HVALS": CommandSpec("hash"),
    "HSCAN": CommandSpec("hash", ("0", "COUNT", "1")),
    "HDEL": CommandSpec("hash", ("a",)),
    "SADD": CommandSpec("set", ("a",)),
    "SMEMBERS": CommandSpec("set"),
    "SREM": CommandSpec("set", ("a",)),
    "XADD": CommandSpec("stream", ("MINID", "0", "1-0", "a", "1")),
    "XRANGE": CommandSpec("stream", ("0-1", "+")),
}
#: With these, a client sends scripts and their large values.
TRANSPORT_COMMANDS = ("SCRIPT|LOAD", "EVALSHA", "EVAL", "MULTI", "EXEC", "MSET")


def split_arguments[Item](items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Yield `items` in slices that each fit in one command, and nothing if it is empty."""
    for start in range(0, len(items), MAX_REQUEST_ITEMS):
        yield items[start : start + MAX_REQUEST_ITEMS]


def probe_commands(client: Redis, key_names: KeyNames) -> None:
    """Raise FatalError unless Redis runs all `SCRIPT_COMMANDS` and `TRANSPORT_COMMANDS`."""
    prefix = f"{key_names.prefix}probe-{generate_id()}:"
    second_key = prefix + "second"
    commands = [
        [name, prefix + key_type, *(second_key if item == _SECOND_KEY else item for item in items)]
        for name, (key_type, items) in SCRIPT_COMMANDS.items()
    ]
    keys = [second_key, *{command[1] for command in commands}]
    script = load_script("probe")
    with translate_errors(), client.pipeline() as transaction:
        failures = client.evalsha(
            client.script_load(script), len(keys), *keys, msgspec.json.encode(commands)
        )
        errors = {name.decode(): error.decode(errors="replace") for name, error in failures}
        if transient_error := next(filter(is_transient_error, errors.values()), None):
            raise exceptions.ResponseError(transient_error)
        if errors:
            raise FatalError(
                f"Redis does not run {', '.join(errors)}, which a commit needs "
                f"({next(iter(errors.values()))}). Use Redis {MIN_SERVER_VERSION} or later, and "
                f"allow those commands on the keys {key_names.prefix}* in this user's ACL."
            )
        transaction.mset({second_key: ""})
        transaction.eval(script.decode(), 1, second_key, "[]")
        transaction.delete(second_key)
        transaction.execute()
