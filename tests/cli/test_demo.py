"""`stream-nb demo`, run as a subprocess. No test depends on how fast the demo runs."""

import re
import shutil
import signal
import subprocess
import sys
from itertools import islice
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from scripts.servers import UnavailableError
from stream_nb.demo import streams
from tests.support import wait_until
from tests.support.api import post_json
from tests.support.worker import build_environment

#: A progress line after at least 1,000 committed messages, of which about half are labels.
TRAINED_PROGRESS_PATTERN = r"\d,\d{3} messages .* accuracy ([\d.]+)% \(majority ([\d.]+)%"


@pytest.fixture
def start_demo(cleanup, tmp_path):
    def start_process(*options, env=None):
        process = subprocess.Popen(
            [sys.executable, "-m", "stream_nb", "demo", *options],
            env=build_environment({"TMPDIR": str(tmp_path)} | (env or {})),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # As on a terminal. A shell's background job would pass SIGINT on as ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start_process


def read_until(process, pattern):
    """Return the output of `process` up to and including the first line that matches `pattern`."""
    output = ""
    for line in process.stdout:
        output += line
        if re.search(pattern, line):
            return output
    pytest.fail(f"The demo exited before it printed {pattern!r}:\n{output}")


def fetch_url(url):
    with build_opener(ProxyHandler({})).open(url) as response:
        return response.read()


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_without_redis_server_the_demo_names_its_simulators_and_serves_its_dashboard(start_demo):
    demo = start_demo(env={"PATH": ""})
    output = read_until(demo, TRAINED_PROGRESS_PATTERN)
    accuracy, majority_accuracy = re.search(TRAINED_PROGRESS_PATTERN, output).groups()
    assert float(accuracy) > float(majority_accuracy)
    dashboard_url = re.search(r"Dashboard: (\S+)", output)[1]
    assert b"<html" in fetch_url(dashboard_url)
    wait_until(lambda: b"foliage" in fetch_url(dashboard_url + "api/overview"), "a class name")
    event, api_url = re.search(r"curl --json '(.*)' (\S+)/v1/predict", output).groups()
    wait_until(lambda: post_json(api_url, "/v1/predict", event.encode())[1]["prediction"])
    demo.send_signal(signal.SIGINT)
    output += demo.stdout.read()
    assert demo.wait() == 0, output
    assert "simulated: librdkafka's mock cluster" in output
    assert "simulated: fakeredis" in output
    assert re.search(r"sunny +2 +3 +2/9 +3/5", output)
    assert '"prediction":"no","confidence":0.7954' in output
    assert "no, 0.7954" in output
    assert not re.search(r'Traceback|"level"', output)


def test_with_seconds_the_demo_prints_its_final_progress_and_exits(start_demo):
    demo = start_demo("--seconds", "0.2", env={"PATH": ""})
    output = demo.stdout.read()
    assert demo.wait() == 0, output
    assert "per second" in output.splitlines()[-1]
    assert not re.search(r'Traceback|"level"', output)


@pytest.mark.parametrize(
    ("exit_signal", "last_line_pattern", "expected_status"),
    [(signal.SIGINT, "accuracy ", 0), (signal.SIGKILL, "Play Tennis", -signal.SIGKILL)],
    ids=["SIGINT", "SIGKILL"],
)
def test_the_demo_leaves_no_child_process_after_a_signal(
    start_demo, exit_signal, last_line_pattern, expected_status
):
    if not shutil.which("redis-server"):
        raise UnavailableError("redis-server is not on PATH: install Debian's redis-server")
    demo = start_demo()
    assert "real: redis-server" in read_until(demo, last_line_pattern)
    children = psutil.Process(demo.pid).children(recursive=True)
    assert "redis-server" in [child.name() for child in children]
    demo.send_signal(exit_signal)
    assert demo.wait(30) == expected_status
    wait_until(lambda: all(map(has_exited, children)), "Redis to exit")
    assert "Traceback" not in demo.stdout.read()


def test_no_row_is_predicted_while_its_label_is_learned():
    rows = [({"index": index}, "x") for index in range(50)]
    learned_ids = {}
    event_count = 0
    for row_index, message in islice(streams.generate_messages(rows), 1000):
        if "label" in message:
            learned_ids[row_index] = message["id"]
        elif "retract" in message:
            assert learned_ids.pop(row_index) == message["id"]
        else:
            assert row_index not in learned_ids
            event_count += 1
    assert event_count > 3 * len(rows)
