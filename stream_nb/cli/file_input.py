"""File input for `send` and `evaluate`: its options, notes and a progress bar."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stream_nb.cli import param_types
from stream_nb.cli.command import Option
from stream_nb.cli.output import error_console, print_note
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.files.reader import FileBatch, FileOptions, ProgressCallback

DECIMAL = Option(
    ["--decimal", "decimal_mark"],
    type=param_types.make_choice(".", ","),
    help="A table's decimal mark, if ambiguous.",
)
ENCODING = Option(
    ["--encoding"],
    type=param_types.parse_encoding,
    default="utf-8",
    metavar="NAME",
    help="The encoding of a file without a byte-order mark.",
)


@contextmanager
def open_input_file(
    path: str, settings: Settings, file_options: FileOptions
) -> Iterator[tuple[Iterator[FileBatch], ProgressCallback]]:
    """Yield the batches of the file at `path`, and a callback that updates the progress bar."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    from stream_nb.files.reader import read_file

    with Progress(
        BarColumn(),
        TaskProgressColumn(),
        "{task.fields[row_count]:,} rows",
        TimeRemainingColumn(),
        console=error_console,
        transient=True,
        disable=not error_console.is_terminal,
    ) as progress_bar:
        task = progress_bar.add_task("", total=None, row_count=0)

        def update_progress(row_count: int, fraction_read: float | None) -> None:
            total = None if fraction_read is None else 1.0
            progress_bar.update(task, total=total, completed=fraction_read, row_count=row_count)

        yield _print_batch_notes(read_file(path, settings, file_options)), update_progress


def _print_batch_notes(batches: Iterable[FileBatch]) -> Iterator[FileBatch]:
    """Yield each of `batches` after printing its notes."""
    for batch in batches:
        for note in batch.notes:
            print_note(note)
        yield batch
