"""Helpers for tests and benchmarks that use real servers. Nothing here depends on pytest."""

from tests.support.stack import Stack
from tests.support.waiting import wait_until
from tests.support.worker import MetricsScrape, WorkerProcess

__all__ = ["MetricsScrape", "Stack", "WorkerProcess", "wait_until"]
