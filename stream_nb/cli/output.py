"""Printing and formatting. Reports go to `console`; progress and notes go to `error_console`.

Both consoles print a `str` literally, alone or in a table: markup is not interpreted, and control
characters, including newlines, are escaped. Use `style_text` for color. Rich always interprets
markup in panel titles and progress bar descriptions, so never put user-provided text there.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stream_nb.cli.param_types import SIZE_UNITS
from stream_nb.monitoring.logs import escape_control_characters

_COMPILATION_NOTICE = (
    "Compiling the model's kernels. This can take a few minutes, the first time only."
)


class _LiteralConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return style_text(text, options.get("style", ""))


console = _LiteralConsole()
error_console = _LiteralConsole(stderr=True)


def style_text(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)


def print_line(*parts: str | Text) -> None:
    """Print one line to stdout. Only the terminal wraps it, so that it can be copied intact."""
    console.print(*parts, sep="", soft_wrap=True)


def print_error_line(text: str) -> None:
    error_console.print(text, soft_wrap=True)


def print_note(text: str) -> None:
    print_error_line(f"Note: {text}")


def print_heading(text: str) -> None:
    console.print()
    print_line(style_text(text, "bold"))


def print_json(report: object) -> None:
    """Print a dict, dataclass or struct as one line of ASCII JSON, which is safe in a terminal."""
    sys.stdout.write(json.dumps(msgspec.json.decode(msgspec.json.encode(report))) + "\n")


def create_table(*text_columns: str, numeric_columns: Sequence[str] = ()) -> Table:
    """Return a table of `text_columns`, then `numeric_columns`. Values wrap, and never truncate."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="bold")
    for name in text_columns:
        table.add_column(name, overflow="fold")
    for name in numeric_columns:
        table.add_column(name, overflow="fold", justify="right")
    return table


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized if necessary.

    >>> format_count(1, "row"), format_count(2500, "row"), format_count(2, "class")
    ('1 row', '2,500 rows', '2 classes')
    """
    suffix = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_timestamp(seconds: float) -> str:
    """Return a Unix time in the local time zone, in the format that --since accepts."""
    try:
        return datetime.fromtimestamp(seconds, UTC).astimezone().isoformat(timespec="seconds")
    except ValueError, OverflowError, OSError:  # A producer may set any timestamp.
        return f"{seconds:.0f} s after 1970"


def format_duration(seconds: float) -> str:
    """Return `seconds`, rounded, in the largest unit of which it is at least two.

    >>> format_duration(42), format_duration(5400), format_duration(30 * 86400)
    ('42 s', '90 min', '30 days')
    """
    for unit, factor in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * factor:
            return f"{seconds / factor:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_size(byte_count: int) -> str:
    """Return `byte_count` in the largest binary unit that it reaches.

    >>> format_size(900), format_size(3 * 2**19)
    ('900 B', '1.5 MiB')
    """
    unit = next((unit for unit, factor in SIZE_UNITS.items() if byte_count >= factor), "B")
    return f"{byte_count} B" if unit == "B" else f"{byte_count / SIZE_UNITS[unit]:.1f} {unit}"


@contextmanager
def announce_compilation(notify: Callable[[str], object] = print_error_line) -> Iterator[None]:
    """Call `notify` once with a notice if numba compiles any kernel inside the block."""
    numba_events: Any = import_module("numba.core.event")

    class CompilationListener(numba_events.Listener):  # type: ignore[misc]
        has_notified = False

        def on_start(self, _: object) -> None:
            if not self.has_notified:
                self.has_notified = True
                notify(_COMPILATION_NOTICE)

        def on_end(self, _: object) -> None:
            pass

    with numba_events.install_listener("numba:compile", CompilationListener()):
        yield
