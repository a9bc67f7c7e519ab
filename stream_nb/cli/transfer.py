"""`stream-nb export` and `stream-nb import`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from stream_nb.cli import options
from stream_nb.cli.command import command, fail_on_interrupt
from stream_nb.cli.output import format_count, format_size, format_timestamp, print_json, print_line
from stream_nb.errors import UsageError
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.operations.export import TransferReport


@command(options.REDIS, options.MODEL, options.JSON)
@click.argument("file")
def export(settings: Settings, file: str, as_json: bool) -> None:
    """Write the whole model to one file, while workers keep running.

    The file has the counts, weights, offsets and records as of one commit. It overwrites an
    earlier export, but no other file.
    """
    from stream_nb.operations.export import export_model

    with fail_on_interrupt(f"{file} is unchanged. Export again."):
        report = export_model(settings, _parse_path(file))
    if as_json:
        print_json(report)
    else:
        size = format_size(report.bytes)
        print_line(f"Exported '{report.model}' to {file} ({size}): {_format_contents(report)}.")


@command(options.REDIS, options.MODEL, options.JSON, name="import")
@click.argument("file")
def import_(settings: Settings, file: str, as_json: bool) -> None:
    """Load an export into an empty model.

    Workers resume from the file's offsets. A corrupt file, or one in a newer format, changes
    nothing.
    """
    from stream_nb.operations.export import import_model

    with fail_on_interrupt("Import again."):
        report = import_model(settings, _parse_path(file))
    if as_json:
        print_json(report)
    else:
        export_time = format_timestamp(report.exported_at)
        print_line(f"Imported '{report.model}' as of {export_time}: {_format_contents(report)}.")


def _parse_path(file: str) -> Path:
    if file == "-":
        raise UsageError("FILE cannot be '-': an export cannot use a pipe. Name a file.")
    return Path(file)


def _format_contents(report: TransferReport) -> str:
    counts = {"example": report.examples, "class": report.classes, "retained id": report.ids}
    return ", ".join(format_count(count, noun) for noun, count in counts.items())
