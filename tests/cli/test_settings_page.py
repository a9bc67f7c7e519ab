"""The option reference in docs/settings.md.

`python -m tests.cli.test_settings_page` regenerates everything after its "Options" heading.
"""

import re
import shlex
from collections import defaultdict
from pathlib import Path

import click

from stream_nb.cli.app import COMMANDS, app
from stream_nb.cli.command import Option

PAGE_PATH = Path(__file__).parents[2] / "docs/settings.md"
REFERENCE_HEADING = "\n## Options\n"
SECTION_ORDER = ["Servers", "Topics", "Reading messages", "Predicting", "Limits", "Options"]
TABLE_HEADER = "| Option | Default | Meaning | Commands |\n|---|---|---|---|\n"


def format_help(help_text):
    """Return `help_text` with its option names and selectors as Markdown code spans."""
    return re.sub(r"(?<![\w`])(--[a-z-]*[a-z]|@key|@header\.NAME)", r"`\1`", help_text)


def format_row(option, context):
    """Return the table row of `option`, without the Commands column."""
    usage = ", ".join(sorted(option.opts, key=len))
    if not option.is_flag:
        usage += " " + option.make_metavar(context).strip("[]").replace("|", r"\|")
    default = option.get_default(context)
    if isinstance(default, tuple):
        default = ",".join(default)
    default_text = f"`{default}`" if isinstance(default, str | int | float) and default else ""
    return f"| `{usage}` | {default_text} | {format_help(option.help)} |"


def generate_reference():
    context = click.Context(app)
    sections = defaultdict(lambda: defaultdict(list))
    for command_name in COMMANDS:
        for parameter in app.get_command(context, command_name).params:
            if isinstance(parameter, Option):
                sections[parameter.section][format_row(parameter, context)].append(command_name)
    reference = ""
    for title in dict.fromkeys([*SECTION_ORDER, *sections]):
        reference += f"\n### {'Others' if title == 'Options' else title}\n\n{TABLE_HEADER}"
        for row, command_names in sections[title].items():
            commands = "all" if command_names == COMMANDS else ", ".join(command_names)
            reference += f"{row} {commands} |\n"
    return reference


def test_the_reference_matches_the_options_in_the_code():
    reference = PAGE_PATH.read_text(encoding="utf-8").partition(REFERENCE_HEADING)[2]
    assert reference == generate_reference(), "Run: python -m tests.cli.test_settings_page"


def test_every_option_can_come_from_the_environment_and_the_config_file():
    context = click.Context(app)
    command_line_only_options = [
        parameter
        for command_name in COMMANDS
        for parameter in app.get_command(context, command_name).params
        if isinstance(parameter, click.Option) and not isinstance(parameter, Option)
    ]
    assert command_line_only_options == []


def test_the_three_documented_examples_give_equal_settings(parse_settings, write_config):
    code_blocks = re.findall(r"```\w+\n(.*?)```", PAGE_PATH.read_text("utf-8"), re.DOTALL)
    command_line, assignments, toml = code_blocks[:3]
    expected = parse_settings(*shlex.split(command_line.replace("\\\n", ""))[2:])
    assert expected.model == "tickets"
    env = dict(assignment.split("=", 1) for assignment in shlex.split(assignments))
    assert parse_settings(env=env) == expected
    assert parse_settings(*write_config(toml)) == expected


if __name__ == "__main__":
    prose = PAGE_PATH.read_text(encoding="utf-8").partition(REFERENCE_HEADING)[0]
    PAGE_PATH.write_text(prose + REFERENCE_HEADING + generate_reference(), encoding="utf-8")
