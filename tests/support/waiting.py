"""Tests wait for a condition, never for a fixed time."""

import time

_POLL_INTERVAL = 0.02


def wait_until(condition, description="the condition", timeout=60):
    """Poll `condition()` and return its first truthy value, or raise after `timeout` seconds.

    `description` goes into the TimeoutError. If it is callable, it is called only on a timeout.
    """
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            text = description() if callable(description) else description
            raise TimeoutError(f"Timed out after {timeout} s waiting for {text}")
        time.sleep(_POLL_INTERVAL)
    return value
