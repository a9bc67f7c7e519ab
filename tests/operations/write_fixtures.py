"""Write the fixtures of the current format version: python -m tests.operations.write_fixtures

Run it once, when a version is introduced. Every later release must be able to open the files.
"""

import json
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from scripts.servers import RedisServer
from stream_nb.store.keys import FORMAT_VERSION
from tests.operations.tickets import count_committed_messages, generate_tickets
from tests.support import Stack, services

FORMATS_DIRECTORY = Path(__file__).parent / "formats"

_WORKER_OPTIONS = ["--field", "port:category", "--field", "trace:ignore"]
_EVENT_FEATURES = {
    "text": "refund the vpn 退款",
    "channel": "Chat",
    "port": 443,
    "host": {"load": 0.93},
}
#: Far in the past, so that a label that a test sends is newer on any clock.
_MESSAGE_TIMESTAMP = 1_700_000_000_000


def build_messages():
    """Return messages that create every token type and every kind of record."""
    examples = [
        *generate_tickets("good", 40),
        *generate_tickets("bad", 6, "script", is_mislabeled=True),
    ]
    for index, example in enumerate(examples):
        example["features"] |= {
            "port": [22, 443][index % 2],
            "trace": index,
            "host": {"load": index / 20 - 1, "status": 400 + index % 5, "up": index % 3 == 0},
            "tags": ["Größe", "请给我退款", "a\tb\\c"][: index % 4],
        }
    return [
        *examples,
        {"id": "open", "features": _EVENT_FEATURES},
        {"id": "early", "label": "network"},
        {"id": "good-0", "label": "spam", "labeller": "script"},
        {"id": "good-1", "retract": True},
        {"id": "good-2", "features": {"text": "other features"}, "label": "access"},
    ]


def write_fixtures(stack, output_directory):
    """Train a model on `stack`, and write its Redis dump, its export and the expected reports."""

    def get_report(*arguments):
        process = stack.run_command(*arguments, "--json")
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    worker = stack.start_worker(*_WORKER_OPTIONS)
    messages = build_messages()
    stack.produce(messages, timestamp=_MESSAGE_TIMESTAMP)
    worker.wait_until(lambda: count_committed_messages(stack) == len(messages))
    assert worker.stop() == 0
    features_json = json.dumps(_EVENT_FEATURES)
    expected = {
        "model": stack.model,
        "options": _WORKER_OPTIONS,
        "messages": messages,
        "offsets": {f"{stack.input}:0": len(messages)},
        "table": get_report("table"),
        "event": _EVENT_FEATURES,
        "probabilities": {
            scorer: get_report("predict", features_json, "--scorer", scorer)["probabilities"]
            for scorer in ("adaptive", "textbook")
        },
    }
    stack.redis.save()
    output_directory.mkdir(parents=True)
    get_report("export", output_directory / "export.zip")
    shutil.copy(stack.directory / "dump.rdb", output_directory)
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")


def main():
    output_directory = FORMATS_DIRECTORY / str(FORMAT_VERSION)
    if output_directory.exists():
        sys.exit(
            f"{output_directory} exists, and fixtures are never rewritten. "
            "Increment FORMAT_VERSION for a new layout."
        )
    with ExitStack() as cleanup:
        server_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        kafka = cleanup.enter_context(services.provide_kafka(server_directory / "kafka"))
        redis = cleanup.enter_context(RedisServer(server_directory))
        stack = Stack(kafka, redis.url, server_directory)
        cleanup.callback(stack.delete_topics)
        cleanup.callback(stack.kill_workers)
        write_fixtures(stack, output_directory)


if __name__ == "__main__":
    main()
