"""Formatting results as Markdown, and writing them into the docs."""

import platform
import re
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

PERFORMANCE_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
ACCURACY_PAGE = PERFORMANCE_PAGE.with_name("accuracy.md")
MIB = 2**20
#: The columns that `format_rates` and `format_cpu_costs` fill.
SPEED_COLUMNS = ["Msg/s", "CPU µs/msg"]


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    #: Markdown that follows the table.
    footer: str = ""
    chart_svg: str | None = None
    page_path: Path = PERFORMANCE_PAGE

    def add_row(self, *values):
        """Append a row and print it to stderr, because a whole table can take minutes."""
        self.rows.append([str(value) for value in values])
        print("  " + " | ".join(self.rows[-1]), file=sys.stderr)

    def __str__(self):
        rows = [self.columns, ["---"] * len(self.columns), *self.rows]
        markdown = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"{markdown}\n\n{self.footer}".strip()


def format_median_and_range(values, format_spec=",.0f"):
    """Return the median of `values`, followed by their range if there are several.

    >>> format_median_and_range([1200, 900, 1000])
    '1,000 (900\N{EN DASH}1,200)'
    """
    values = list(values)
    text = format(median(values), format_spec)
    if len(values) == 1:
        return text
    return f"{text} ({min(values):{format_spec}}\N{EN DASH}{max(values):{format_spec}})"


def compute_median_rate(runs):
    return median(run.rate for run in runs)


def format_rates(runs):
    return format_median_and_range(run.rate for run in runs)


def format_cpu_costs(runs):
    return format_median_and_range((run.cpu_microseconds_per_message for run in runs), ",.1f")


def format_min_target(value, minimum, unit="x"):
    """Return the target, and whether the unrounded `value` meets it.

    >>> format_min_target(1.996, 2)
    '≥ 2x: **missed**'
    """
    return f"≥ {minimum:g}{unit}: {'met' if value >= minimum else '**missed**'}"


def format_max_target(value, maximum, unit="x"):
    return f"≤ {maximum:g}{unit}: {'met' if value <= maximum else '**missed**'}"


def describe_machine():
    cpu_info = Path("/proc/cpuinfo")
    cpu_model = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    memory_gib = psutil.virtual_memory().total / 2**30
    return (
        f"{psutil.cpu_count()} cores of {cpu_model[1] if cpu_model else platform.machine()}, "
        f"{memory_gib:.0f} GiB, {platform.system()}, Python {platform.python_version()}, "
        f"confluent-kafka {version('confluent-kafka')}"
    )


def replace_section(page_text, section_name, section_text):
    """Return `page_text` with `section_text` between the two markers of `section_name`.

    >>> print(replace_section("<!-- start -->old<!-- /start -->", "start", "new"))
    <!-- start -->
    new
    <!-- /start -->
    """
    prefix, start_marker, remainder = page_text.partition(f"<!-- {section_name} -->")
    _, end_marker, suffix = remainder.partition(f"<!-- /{section_name} -->")
    if not end_marker:
        raise ValueError(f"the page has no markers for the section {section_name!r}")
    return f"{prefix}{start_marker}\n{section_text}\n{end_marker}{suffix}"


def write_table(workload_name, table, command):
    """Replace the workload's section in the docs.

    The performance page describes one machine, so measure all its workloads on the same one.
    """
    section_text = f"{table}\n\n`{command}`"
    if table.chart_svg:
        chart_path = table.page_path.with_suffix(".svg")
        chart_path.write_text(table.chart_svg)
        section_text = f"![Throughput by consumer]({chart_path.name})\n\n{section_text}"
    page_text = replace_section(table.page_path.read_text("utf-8"), workload_name, section_text)
    if table.page_path == PERFORMANCE_PAGE:
        page_text = replace_section(page_text, "machine", describe_machine())
    table.page_path.write_text(page_text, "utf-8")
