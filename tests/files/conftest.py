import pytest

from stream_nb.files.reader import FileOptions, read_file
from stream_nb.settings import Settings
from tests.messages.decoding import describe_rows


@pytest.fixture
def read_batches(tmp_path):
    """Return a function that writes `content` to a file, and returns its FileBatch objects."""

    def read_content(content, decimal_mark=None, file_name="file", encoding="utf-8", **settings):
        path = tmp_path / file_name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_file(str(path), Settings(**settings), FileOptions(decimal_mark, encoding)))

    return read_content


@pytest.fixture
def read_rows(read_batches):
    """Return a function like `read_batches` whose result is the file's rows as plain values."""

    def read_content(*arguments, **options):
        batches = read_batches(*arguments, **options)
        return [row for batch in batches for row in describe_rows(batch.decoded)]

    return read_content
