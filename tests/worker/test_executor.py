from contextlib import closing
from threading import Event

import pytest

from stream_nb.errors import RetriableError
from stream_nb.worker.executor import SerialExecutor


def test_task_that_is_queued_behind_a_failure_never_runs():
    completed = []
    queued = Event()

    def fail():
        queued.wait()
        raise RetriableError("rejected")

    with closing(SerialExecutor("test")) as executor:
        executor.submit(fail)
        executor.submit(lambda: completed.append("queued"))
        queued.set()
        with pytest.raises(RetriableError):
            executor.join()

    assert completed == []
