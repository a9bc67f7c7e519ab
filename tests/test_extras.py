"""Hints to install an extra."""

import shlex
import sys

import pytest

from stream_nb.errors import UsageError
from stream_nb.messages.decoder import Decoder
from stream_nb.settings import Settings

METADATA = """Metadata-Version: 2.4
Name: stream-nb
Version: 9
Requires-Dist: click>=8.5
Requires-Dist: fastavro<2,>=1.16; extra == 'avro'
Requires-Dist: confluent-kafka[protobuf]; extra == 'protobuf'
Requires-Dist: protobuf<8; (python_version < '3.16') and extra == 'protobuf'
"""


def test_the_hint_names_the_packages_of_the_extra_and_this_interpreter(tmp_path, monkeypatch):
    (tmp_path / "stream_nb-9.dist-info").mkdir()
    (tmp_path / "stream_nb-9.dist-info/METADATA").write_text(METADATA)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "stream_nb.messages.protobuf", None)
    with pytest.raises(UsageError, match="requires the protobuf extra") as exception_info:
        Decoder(Settings(format="protobuf", schema_registry="http://127.0.0.1:1"))
    command = shlex.split(str(exception_info.value).partition("with: ")[2])
    assert sys.executable in command
    assert command[-2:] == ["confluent-kafka[protobuf]", "protobuf<8; (python_version < '3.16')"]
