"""The demo's two scenarios. Each runs a real worker in this process, so none can be orphaned."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import msgspec

from stream_nb.demo import streams
from stream_nb.errors import FatalError, UsageError
from stream_nb.kafka.producers import MessageProducer
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore
from stream_nb.worker.warm import warm_up
from stream_nb.worker.worker import Worker

# In messages per second. The slow start makes learning visible; the cap keeps the machine usable.
_INITIAL_RATE = 200
MAX_RATE = 10_000
_RATE_DOUBLING_SECONDS = 1.5

_POLL_INTERVAL = 0.05
_WORKER_TIMEOUT = 60
# The mock cluster retains 5 MiB per partition, and deletes older messages even if they are unread.
_MAX_LAG = 4000


@dataclass(frozen=True)
class WorkerTotals:
    #: Committed messages.
    message_count: int
    #: Over the last 1,000 labels.
    accuracy: float | None
    #: The accuracy of the majority-class baseline, over all labels.
    majority_accuracy: float | None


@dataclass(frozen=True)
class StreamProgress:
    elapsed_seconds: float
    #: Messages committed per second since the previous update.
    rate: float
    totals: WorkerTotals


class DemoPipeline:
    """A producer and an in-process worker that communicate only through Kafka.

    Entering the context starts the worker and waits until it is ready.
    """

    def __init__(self, settings: Settings) -> None:
        self.sent_count = 0
        self._settings = settings
        self._producer = MessageProducer(settings)
        self._store = ModelStore(settings)

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            exit_stack.callback(self._store.close)
            exit_stack.callback(self._producer.producer.close)
            self._worker = Worker(self._settings)
            executor = exit_stack.enter_context(ThreadPoolExecutor(1))
            self._worker_future = executor.submit(self._worker.run)
            exit_stack.callback(self._worker.stop)
            self._wait_until(lambda: self._worker.health.is_ready)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def send(self, messages: list[streams.DemoMessage]) -> None:
        """Produce `messages` to partition 0, because Kafka orders only within a partition."""
        values: list[bytes | None] = list(map(msgspec.json.encode, messages))
        nulls: list[Any] = [None] * len(values)
        self._producer.send_batch(self._settings.input[0], values, nulls, nulls, partition=0)
        self.sent_count += len(values)

    def read_totals(self) -> WorkerTotals:
        """Return the worker's totals. The counts come from Redis, so they cover only commits."""
        self._raise_worker_error()
        counters = self._store.read_counters()
        message_count = sum(count for key, count in counters.items() if key[0] == "outcome")
        label_count = sum(count for key, count in counters.items() if key[0] == "scored")
        majority_accuracy = counters["baseline", "majority"] / label_count if label_count else None
        return WorkerTotals(message_count, self._worker.metrics.accuracy, majority_accuracy)

    def drain(self) -> None:
        """Wait until the worker has committed every sent message."""
        self._producer.flush()
        self._wait_until(lambda: self.read_totals().message_count >= self.sent_count)

    def _raise_worker_error(self) -> None:
        """Re-raise the exception that ended the worker, if any."""
        if self._worker_future.done():
            self._worker_future.result()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _WORKER_TIMEOUT
        while not condition():
            self._raise_worker_error()
            if time.monotonic() > deadline:
                cause = self._worker.health.not_ready_reason or "cause unknown"
                raise FatalError(
                    f"The demo's worker timed out after {_WORKER_TIMEOUT} s ({cause}). "
                    "Start the demo again."
                )
            time.sleep(_POLL_INTERVAL)


def build_settings(model_name: str, kafka_address: str, redis_url: str) -> Settings:
    return Settings(
        kafka=kafka_address,
        redis=redis_url,
        model=model_name,
        input=(f"{model_name}.events",),
        output=f"{model_name}.predictions",
        dead_letter=f"{model_name}.dead-letters",
        remember_size=32 * 2**20,
        # With the classic protocol, the mock cluster delays a join by 3 s.
        kafka_consumer={"group.protocol": "consumer"},
    )


def use_textbook_scorer(settings: Settings) -> Settings:
    """Return `settings` with the unsmoothed scorer that gives the textbook's values."""
    return replace(settings, scorer="textbook", alpha=0)


def compile_kernels(settings: Settings) -> None:
    """Compile both scorers in the calling thread; Ctrl-C cannot interrupt a worker's thread."""
    warm_up(settings)
    warm_up(use_textbook_scorer(settings))


@contextmanager
def run_http_server(
    serve: Callable[[Settings, str], AbstractContextManager[str]], settings: Settings, address: str
) -> Iterator[str]:
    """Run `serve` on `address`, or on any free port if that is in use. Yield its URL."""
    with ExitStack() as exit_stack:
        try:
            url = exit_stack.enter_context(serve(settings, address))
        except UsageError:
            url = exit_stack.enter_context(serve(settings, "127.0.0.1:0"))
        yield url


def run_tennis_scenario(settings: Settings) -> bytes:
    """Send the Play Tennis examples and event, and return the prediction from the output topic."""
    with DemoPipeline(settings) as pipeline:
        pipeline.send([*streams.TENNIS_EXAMPLES, streams.TENNIS_EVENT])
        pipeline.drain()
    with closing(TopicScanner(settings)) as scanner:
        partitions = scanner.cluster.describe_topic(settings.output).partitions
        watermarks = {partition: scanner.get_watermarks(partition) for partition in partitions}
        batches = scanner.read_newest(watermarks, 100)
    [prediction] = [value for batch in batches for value in batch.values if value]
    return prediction


def run_stream_scenario(
    pipeline: DemoPipeline, rows: list[streams.LabeledRow], duration: float
) -> Iterator[StreamProgress]:
    """Stream `rows` for `duration` seconds, yielding the progress every second and at the end."""
    messages = (message for _, message in streams.generate_messages(rows))
    start_time = time.monotonic()
    last_send_time = start_time
    last_progress = StreamProgress(0, 0, WorkerTotals(0, None, None))
    while last_progress.elapsed_seconds < duration:
        time.sleep(_POLL_INTERVAL)
        now = time.monotonic()
        totals = pipeline.read_totals()
        elapsed = now - start_time
        target_rate = min(MAX_RATE, _INITIAL_RATE * 2 ** min(elapsed / _RATE_DOUBLING_SECONDS, 20))
        due_count = round(target_rate * (now - last_send_time))
        capacity = _MAX_LAG - (pipeline.sent_count - totals.message_count)
        pipeline.send(list(islice(messages, max(0, min(capacity, due_count)))))
        last_send_time = now
        if int(elapsed) > int(last_progress.elapsed_seconds) or elapsed >= duration:
            committed_count = totals.message_count - last_progress.totals.message_count
            rate = committed_count / (elapsed - last_progress.elapsed_seconds)
            last_progress = StreamProgress(elapsed, rate, totals)
            yield last_progress
