"""The base of every command: options from three sources, collected into `Settings`.

    @command(options.MODEL, options.REDIS, options.JSON)
    @click.argument("field", required=False)
    @option("--rows", type=param_types.make_integer_parser(1), metavar="N", help="Rows to show.")
    def table(settings: Settings, field: str | None, rows: int | None, as_json: bool) -> None: ...

A command imports its operation inside its function, so that --help loads no heavy library.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from stream_nb.cli import config_sources, param_types
from stream_nb.errors import FatalError, UsageError
from stream_nb.settings import Settings

_EPILOG = (
    "Each option is also STREAM_NB_<OPTION> in the environment and a key in the --config file, "
    "in that order of precedence."
)


class Option(click.Option):
    """An option that is also an environment variable and a key of the --config file.

    `section` is its heading in --help. If `is_comma_separated`, one argument may list several
    values, and so a value on the command line cannot contain a comma.
    """

    def __init__(
        self,
        param_decls: Sequence[str],
        section: str = "Options",
        is_comma_separated: bool = False,
        **attributes: Any,
    ) -> None:
        super().__init__(param_decls, **{"show_default": True, **attributes})
        self.config_key = max(self.opts, key=len).removeprefix("--")
        self.envvar = config_sources.get_variable_name(self.config_key)
        self.section = section
        self.is_comma_separated = is_comma_separated

    def value_from_envvar(self, ctx: click.Context) -> Any:
        text = self.resolve_envvar_value(ctx)
        return _split_list(text) if text and self.multiple else text

    def consume_value(
        self, ctx: click.Context, opts: Mapping[str, Any]
    ) -> tuple[Any, ParameterSource]:
        value, source = super().consume_value(ctx, opts)
        if self.is_comma_separated and source is ParameterSource.COMMANDLINE:
            value = [item for text in value for item in _split_list(text) or [text]]
        return value, source

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        value = super().type_cast_value(ctx, value)
        return tuple(dict.fromkeys(value)) if self.is_comma_separated else value

    def convert_config_value(self, value: str | list[str]) -> str | list[str]:
        """Return a --config `value` as a list if the option is repeatable, or else as a string."""
        if isinstance(value, str) and self.multiple:
            return _split_list(value) if self.is_comma_separated else [value]
        if isinstance(value, list) and not self.multiple:
            raise UsageError(f"--config has a list for '{self.config_key}'. Give it one value.")
        if value == [] and getattr(Settings, self.name, None):
            raise UsageError(
                f"--config has an empty list for '{self.config_key}'. "
                "Add a value, or remove the key."
            )
        return value

    def get_error_hint(self, ctx: click.Context | None) -> str:
        """Return the option's name in the source that provided the invalid value."""
        source = ctx.get_parameter_source(self.name) if ctx else None
        if source is ParameterSource.ENVIRONMENT:
            return str(self.envvar)
        if source is ParameterSource.DEFAULT_MAP:
            return f"'{self.config_key}' in the --config file"
        return self.opts[0]


class SettingOption(Option):
    """An option that sets a field of `Settings`, and shows that field's default in --help.

    `field_name` defaults to `flag` in snake case. `units` formats a numeric default.
    """

    def __init__(
        self,
        flag: str,
        field_name: str = "",
        units: dict[str, int] | None = None,
        **attributes: Any,
    ) -> None:
        field_name = field_name or flag.removeprefix("--").replace("-", "_")
        default = getattr(Settings, field_name)
        if isinstance(default, int | float) and not isinstance(default, bool):
            default = param_types.format_quantity(default, units) if units else f"{default:.15g}"
            default = (default,) if attributes.get("multiple") else default
        super().__init__([flag, field_name], default=default or None, **attributes)


#: A decorator for an option that only one command has. It takes the arguments of `click.option`.
option = partial(click.option, cls=Option)


class Command(click.Command):
    """A command whose callback receives one `settings` in place of its `SettingOption` values."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        variables = config_sources.select_variables(os.environ)
        if set(variables) - {str(parameter.envvar) for parameter in self.params}:
            config_sources.warn_about_misspelled_variables(variables, _collect_config_keys(ctx))
        setting_values = {
            parameter.name: ctx.params.pop(parameter.name)
            for parameter in self.params
            if isinstance(parameter, SettingOption)
        }
        # `Settings` defines the defaults; the options only display them.
        overrides = {
            name: value
            for name, value in setting_values.items()
            if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT and value != ()
        }
        if "min_confidence" in overrides:
            thresholds = dict(overrides["min_confidence"])
            overrides["min_confidence"] = thresholds.pop(None, Settings.min_confidence)
            overrides["class_min_confidences"] = tuple(thresholds.items())
        if "librdkafka" in ctx.params:
            overrides |= _resolve_kafka_properties(ctx, variables)
        ctx.params["settings"] = Settings(**overrides)
        return super().invoke(ctx)


def command(
    *shared_options: Option | Iterable[Option], name: str | None = None
) -> Callable[[Callable[..., Any]], Command]:
    """Return a decorator that makes a `Command` with `shared_options` and --config.

    The decorated function takes `settings` and its own parameters, and may return an exit status.
    """

    def decorate(function: Callable[..., Any]) -> Command:
        new_command = click.command(name, cls=Command, epilog=_EPILOG)(function)
        for group in (*shared_options, _CONFIG_OPTION):
            new_command.params += [group] if isinstance(group, Option) else group
        return new_command

    return decorate


@contextmanager
def fail_on_interrupt(hint: str) -> Iterator[None]:
    """Convert Ctrl-C or SIGTERM into a FatalError whose message ends with `hint`.

    Scripts take exit status 0 as proof that a backup or a repair is complete.
    """
    try:
        yield
    except KeyboardInterrupt:
        raise FatalError(f"Interrupted. {hint}") from None


def _collect_config_keys(ctx: click.Context) -> set[str]:
    """Return the option keys of all commands, which share one file and one environment."""
    root = ctx.find_root().command
    assert isinstance(root, click.Group)
    subcommands = filter(None, (root.get_command(ctx, name) for name in root.list_commands(ctx)))
    return {
        parameter.config_key
        for subcommand in subcommands
        for parameter in subcommand.params
        if isinstance(parameter, Option)
    }


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _resolve_kafka_properties(
    ctx: click.Context, variables: dict[str, str]
) -> dict[str, dict[str, str]]:
    """Remove -X from `ctx.params`, and return the `kafka_consumer` and `kafka_producer` fields.

    Unlike other repeatable options, librdkafka properties merge key by key across the sources.
    """
    argument_properties = ctx.params.pop("librdkafka")
    if ctx.get_parameter_source("librdkafka") is ParameterSource.DEFAULT_MAP:
        argument_properties = ()
    file_entries = (ctx.default_map or {}).get("librdkafka", ())
    try:
        file_properties = list(map(param_types.parse_key_value, file_entries))
    except ValueError as error:
        raise UsageError(f"Invalid value for 'librdkafka' in the --config file: {error}") from None
    sources = (
        file_properties,
        config_sources.parse_kafka_variables(variables),
        argument_properties,
    )
    return {
        f"kafka_{client_type}": config_sources.merge_kafka_properties(client_type, *sources)
        for client_type in ("consumer", "producer")
    }


def _load_config(ctx: click.Context, _option: click.Parameter, path: str | None) -> None:
    if path is None:
        return
    config = config_sources.read_config(Path(path), _collect_config_keys(ctx) - {"config"})
    ctx.default_map = {
        parameter.name: parameter.convert_config_value(config[parameter.config_key])
        for parameter in ctx.command.params
        if isinstance(parameter, Option) and parameter.config_key in config
    }


_CONFIG_OPTION = Option(
    ["--config"],
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="TOML file of options.",
)
