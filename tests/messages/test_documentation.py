"""Runs the examples of docs/messages.md, and checks its list of reason codes."""

import json
import re
import shlex
from pathlib import Path

import pytest

from stream_nb.cli.app import execute_command
from stream_nb.cli.run import run
from stream_nb.messages.dead_letters import REASON_CODES
from stream_nb.messages.decoder import Decoder
from stream_nb.tokenizer.tokenizer import Tokenizer
from tests.messages.decoding import describe_rows, make_messages

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE = (REPOSITORY_ROOT / "docs/messages.md").read_text(encoding="utf-8")
EXAMPLES_SECTION = PAGE.split("\n## Recipes\n")[1].split("\n## ")[0]
EXAMPLES = {example.split("\n")[0]: example for example in EXAMPLES_SECTION.split("\n### ")[1:]}


def get_code_block(markdown, language):
    return re.search(f"```{language}\n(.*?)\n```", markdown, re.DOTALL)[1]


def parse_settings(command_line, monkeypatch):
    captured_settings = []
    monkeypatch.setattr(run, "callback", lambda settings, **_: captured_settings.append(settings))
    assert execute_command(shlex.split(command_line.replace("\\\n", ""))[1:]) == 0
    return captured_settings[0]


def parse_messages(code_block):
    """Return the messages in `code_block`, and the rows that its `reads` lines expect."""
    values = []
    keys = []
    headers = []
    topics = []
    expected_rows = []
    for paragraph in code_block.split("\n\n"):
        lines = [line.split(maxsplit=1) for line in paragraph.splitlines()]
        fields = dict(lines)
        values.append(None if fields["value"] == "tombstone" else fields["value"].encode())
        keys.append(fields.get("key", "").encode() or None)
        topics.append(fields.get("topic", "events"))
        header_pairs = [text.split(": ") for keyword, text in lines if keyword == "header"]
        headers.append([(name, value.encode()) for name, value in header_pairs])
        expected_rows += [
            text if text == "skipped" else json.loads(text)
            for keyword, text in lines
            if keyword == "reads"
        ]
    return make_messages(values, keys, headers, topics), expected_rows


def replace_features_with_digest(row, settings):
    """The digest depends neither on ignored fields nor on whether a key is dotted or nested."""
    if "features" not in row:
        return row
    tokens = Tokenizer(settings).tokenize([json.dumps(row["features"]).encode()])
    assert tokens.estimated_token_counts[0] > 0
    return row | {"features": int(tokens.digests[0])}


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_decodes_its_messages_as_documented(title, monkeypatch):
    settings = parse_settings(get_code_block(EXAMPLES[title], "sh"), monkeypatch)
    messages, expected_rows = parse_messages(get_code_block(EXAMPLES[title], "text"))
    rows = describe_rows(Decoder(settings).decode(messages))
    assert [replace_features_with_digest(row, settings) for row in rows] == [
        replace_features_with_digest(row, settings) for row in expected_rows
    ]


def test_every_dead_letter_reason_is_listed_and_documented():
    source = "".join(
        path.read_text(encoding="utf-8")
        for path in (REPOSITORY_ROOT / "stream_nb").rglob("*.py")
        # An error in a file or in an HTTP request never becomes a dead letter.
        if path.parent.name not in ("files", "serving")
    )
    raised_reasons = set(re.findall(r'InvalidMessageError\(\s*"([a-z0-9-]+)"', source))
    assert raised_reasons
    assert raised_reasons <= set(REASON_CODES)
    assert [reason for reason in REASON_CODES if f"`{reason}`" not in PAGE] == []
