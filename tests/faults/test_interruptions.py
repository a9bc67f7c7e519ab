"""A signal interrupts a command, and an export interrupts a worker's commits."""

import json
import signal
import subprocess
import sys

from tests.faults.instrumentation import BATCH_SIZE_VARIABLE, PIPELINED_STEP
from tests.faults.instrumented_worker import InstrumentedWorker
from tests.learner.streams import make_example
from tests.support.worker import build_environment


def test_sigterm_during_send_exits_with_status_1(stack, tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = (make_example(str(index), "x", "yes") for index in range(2000))
    path.write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, "-m", "stream_nb", "send", path, "--rate", "5"]
    environment = build_environment(stack.get_environment())

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            stack.read_topic(stack.input, 1, timeout=240)
        finally:
            process.terminate()
        _, stderr = process.communicate()

    assert process.returncode == 1
    assert "Interrupted" in stderr


def test_pipelined_commit_waits_for_the_lock_that_an_export_holds(stack):
    message_count = 14_000
    stack.produce([make_example(str(index), "x", "yes") for index in range(message_count)])
    worker = InstrumentedWorker(stack, env={BATCH_SIZE_VARIABLE: "2000"})
    worker.set_breakpoint(PIPELINED_STEP, signal.SIGSTOP)
    worker.wait_until(lambda: worker.is_suspended, "a pipelined commit", timeout=240)

    stack.redis.set(stack.get_key("turn"), "export")
    worker.set_breakpoint("after-redis", 0)
    worker.resume()
    worker.wait_until(lambda: worker.has_reached("after-redis"), "the rejected commit")
    stack.redis.delete(stack.get_key("turn"))

    worker.wait_until(lambda: stack.read_class_counts() == {"yes": message_count}, "the backlog")
    assert worker.get_metric("recoveries_total") == 0
    worker.wait_until_committed(message_count)
