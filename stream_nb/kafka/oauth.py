"""The librdkafka properties with which every client gets its tokens from `--oauth-callback`."""

import logging
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from stream_nb.errors import UsageError

logger = logging.getLogger(__name__)


def build_oauth_config(callback_name: str | None, properties: dict[str, str]) -> dict[str, Any]:
    """Return the properties that `callback_name` adds beneath the user's `properties`."""
    if callback_name is None:
        return {}
    try:
        callback = pkgutil.resolve_name(callback_name)
    except Exception as error:  # importing runs the user's module
        raise UsageError(
            f"Cannot load --oauth-callback {callback_name} ({type(error).__name__}: {error}). "
            "Install its module, or add the module's directory to PYTHONPATH."
        ) from error
    if not callable(callback):
        raise UsageError(f"--oauth-callback {callback_name} is not a function. Name one.")
    protocol = properties.get("security.protocol", "SASL_SSL")
    mechanism = properties.get("sasl.mechanism", properties.get("sasl.mechanisms", "OAUTHBEARER"))
    if not protocol.upper().startswith("SASL_") or mechanism != "OAUTHBEARER":
        raise UsageError(
            f"--oauth-callback needs SASL with OAUTHBEARER, got security.protocol={protocol} and "
            f"sasl.mechanism={mechanism}. Remove those settings."
        )
    return {
        "security.protocol": protocol,
        "sasl.mechanism": mechanism,
        "oauth_cb": partial(_fetch_token, callback),
    }


def _fetch_token(callback: Callable[[str], object], config: str) -> object:
    """Runs on a librdkafka thread, which retries after an exception but does not report it."""
    try:
        return callback(config)
    except Exception as error:
        logger.warning("--oauth-callback raised %s: %s", type(error).__name__, error)
        raise
