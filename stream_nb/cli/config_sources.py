"""The sources of options other than the command line: the environment and a TOML file."""

import logging
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from stream_nb.errors import UsageError

_VARIABLE_PREFIX = "STREAM_NB_"
_KAFKA_VARIABLE_PREFIX = f"{_VARIABLE_PREFIX}KAFKA_"

#: The suffixes of the variables that Kubernetes defines for a Service.
_SERVICE_LINK_PATTERN = re.compile(
    r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)\w*)?)"
)

#: The options that may be a TOML table, with the separator that joins each key to its value.
_TABLE_SEPARATORS = {"librdkafka": "=", "field": ":", "cost": "=", "min-confidence": "="}

logger = logging.getLogger(__name__)


def get_variable_name(config_key: str) -> str:
    """Return the name of the environment variable for the option `config_key`.

    >>> get_variable_name("dead-letter")
    'STREAM_NB_DEAD_LETTER'
    """
    return _VARIABLE_PREFIX + config_key.upper().replace("-", "_")


def select_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the nonempty STREAM_NB_* variables of `environ`.

    Those that Kubernetes adds for a Service named stream-nb or stream-nb-* are excluded.
    """
    services = [name.removesuffix("_SERVICE_HOST") for name in environ if "_SERVICE_HOST" in name]

    def is_service_link(name: str) -> bool:
        return any(
            name.startswith(service) and _SERVICE_LINK_PATTERN.fullmatch(name[len(service) :])
            for service in services
        )

    return {
        name: value
        for name, value in environ.items()
        if name.startswith(_VARIABLE_PREFIX) and value and not is_service_link(name)
    }


def warn_about_misspelled_variables(names: Iterable[str], config_keys: Collection[str]) -> None:
    """Log a warning for each of `names` that is unknown, but similar to an option's variable.

    This is not an error because, unlike the file, the environment is shared with other programs.
    """
    known_names = {get_variable_name(config_key) for config_key in config_keys}
    for name in names:
        if name not in known_names and not name.startswith(_KAFKA_VARIABLE_PREFIX):
            config_key = name.removeprefix(_VARIABLE_PREFIX).lower().replace("_", "-")
            for match in get_close_matches(config_key, config_keys, n=1, cutoff=0.75):
                logger.warning(
                    "%s is not a setting. Did you mean %s?", name, get_variable_name(match)
                )


def parse_kafka_variables(variables: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the librdkafka properties in `variables`, in the form that -X gives.

    One underscore becomes a dot, and two become one underscore.

    >>> parse_kafka_variables({"STREAM_NB_KAFKA_CONSUMER_LOG__LEVEL": "7", "STREAM_NB_KAFKA": "k"})
    [('consumer.log_level', '7')]
    """
    properties = []
    for name, value in variables.items():
        if name.startswith(_KAFKA_VARIABLE_PREFIX):
            key = name.removeprefix(_KAFKA_VARIABLE_PREFIX).lower()
            properties.append((key.replace("_", ".").replace("..", "_"), value))
    return properties


def merge_kafka_properties(client_type: str, *sources: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the properties for `client_type`, which is "consumer" or "producer".

    A later source overrides an earlier one. Within a source, a prefixed key overrides a plain one.

    >>> merge_kafka_properties("producer", [("producer.a", "1"), ("a", "2"), ("consumer.b", "3")])
    {'a': '1'}
    """
    prefix = f"{client_type}."
    properties: dict[str, str] = {}
    for source in map(dict, sources):
        for key, value in source.items():
            if not key.startswith(("consumer.", "producer.")):
                properties[key] = value
        for key, value in source.items():
            if key.startswith(prefix):
                properties[key.removeprefix(prefix)] = value
    return properties


def read_config(path: Path, config_keys: Collection[str]) -> dict[str, str | list[str]]:
    """Return the options in the TOML file at `path`, with values as command-line text.

    Keys are normalized to lower case with hyphens, and must be in `config_keys`.
    """
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise UsageError(
            f'{path} is not TOML in UTF-8: {error}. Write lines like model = "tickets".'
        ) from None
    config: dict[str, str | list[str]] = {}
    for key, value in document.items():
        config_key = key.lower().replace("_", "-")
        if config_key not in config_keys:
            matches = get_close_matches(config_key, config_keys, n=1)
            hint = f"Did you mean '{matches[0]}'?" if matches else "Keys are options without --."
            raise UsageError(f"{path} has an unknown key, '{key}'. {hint}")
        if config_key in config:
            raise UsageError(f"{path} sets '{config_key}' twice, in two spellings. Remove one.")
        if isinstance(value, dict) and config_key not in _TABLE_SEPARATORS:
            raise UsageError(f"{path} has a table for '{key}'. Write it as {key} = VALUE.")
        config[config_key] = _format_arguments(config_key, value)
    return config


def _format_arguments(config_key: str, value: Any) -> str | list[str]:
    """Return the TOML `value` as the argument or arguments of the equivalent command line."""
    if isinstance(value, dict):
        separator = _TABLE_SEPARATORS[config_key]
        return [f"{key}{separator}{item}" for key, item in _flatten_table(value)]
    if isinstance(value, list):
        return [_format_scalar(item) for item in value]
    return _format_scalar(value)


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield dotted keys with their values, because TOML parses `sasl.username` as a nested key."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _format_scalar(value)


def _format_scalar(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
