"""The results of the checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from stream_nb.errors import FatalError, RetriableError
from stream_nb.settings import mask_secrets

#: With `problem`, a worker would exit, block indefinitely or learn nothing.
type CheckStatus = Literal["ok", "warning", "problem"]


@dataclass
class CheckResult:
    check: str
    status: CheckStatus
    #: Unless `status` is `ok`, the cause followed by the fix.
    detail: str


class ResultCollector:
    """Collects check results in order, with the secrets in their details masked."""

    def __init__(self) -> None:
        self.results: list[CheckResult] = []

    def add_result(self, check: str, status: CheckStatus, detail: str) -> None:
        self.results.append(CheckResult(check, status, mask_secrets(detail)))

    @contextmanager
    def capture_errors(self, check: str) -> Iterator[None]:
        """Suppress an error that would stop or block a worker, and add it as `check`'s result."""
        try:
            yield
        except (FatalError, RetriableError) as error:
            self.add_result(check, "problem", str(error))
