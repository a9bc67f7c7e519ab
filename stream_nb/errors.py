"""Exception types, one for each way of handling an error. Messages give the cause and the fix."""

#: Logged with the traceback of any other exception.
INTERNAL_ERROR_MESSAGE = "Internal error in stream-nb. Please report it with this traceback."


class InvalidMessageError(Exception):
    """A message cannot be used. The worker sends it to the dead-letter topic and continues.

    `reason` is the published reason code, and `detail` is the human-readable explanation.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


class RetriableError(Exception):
    """A service is unavailable, or its state is uncertain. The worker backs off and recovers."""


class FatalError(Exception):
    """Continuing would be incorrect, and a retry cannot succeed."""

    exit_status = 1


class UsageError(FatalError):
    """The settings or the input file are invalid."""

    exit_status = 2
