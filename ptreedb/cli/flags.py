"""Generate command-line flags from option declarations. Flags only parse text; `Option.check` validates it."""

import csv
from collections.abc import Callable, Sequence
from typing import Any

import click

from ptreedb.common.options import Option

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

DEFAULT_HEADING = "Options"
MAX_FLAG_WIDTH = 24


class Flag(click.Option):
    """A flag that `--help` lists under a heading."""

    def __init__(self, *names: Any, heading: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.heading = heading


class Command(click.Command):
    """A command whose `--help` groups its flags by their headings."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
                groups.setdefault(getattr(parameter, "heading", DEFAULT_HEADING), []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=MAX_FLAG_WIDTH)


def add_flags(options: Sequence[Option], heading: str = DEFAULT_HEADING) -> Decorator:
    """Return a decorator that adds a flag for each option. An omitted flag has the value None."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = _create_flag(option, heading)(command)
        return command

    return decorate


def _create_flag(option: Option, heading: str) -> Decorator:
    flag, help_ = "--" + option.name.replace("_", "-"), option.help
    settings: dict[str, Any] = {"metavar": "TEXT"}
    match option.kind:
        case "integer":
            settings = {"metavar": "N", "type": int}
        case "number":
            settings = {"metavar": "X", "type": float}
        case "boolean":
            flag += f"/--no-{flag[2:]}" if option.default else ""
            settings = {"is_flag": True, "default": None}
        case "choice" if len(f"{flag} {'|'.join(option.choices)}") <= MAX_FLAG_WIDTH:
            settings = {"metavar": "|".join(option.choices)}
        case "choice":
            settings, help_ = {"metavar": "NAME"}, f"{help_} One of {', '.join(option.choices)}."
        case "columns":
            settings = {"metavar": "A,B", "multiple": True, "callback": _parse_names}
        case "list":
            settings, help_ = (
                {"metavar": "VALUE", "multiple": True, "callback": _parse_values},
                f"{help_} Repeatable.",
            )
        case "mapping":
            settings, help_ = (
                {"metavar": "NAME=VALUE", "multiple": True, "callback": _parse_pairs},
                f"{help_} Repeatable.",
            )
        case "rows":
            settings, help_ = {"metavar": "SQL"}, f'{help_} A condition, such as "amount > 60".'
        case "table":
            settings = {"metavar": "SOURCE"}
    if option.kind != "boolean" and option.default not in (None, ()):
        help_ += f"  [default: {option.default}]"
    short = [f"-{option.name}"] if len(option.name) == 1 else []
    return click.option(*short, flag, option.name, cls=Flag, heading=heading, help=help_, **settings)


def _parse_names(_context: click.Context, _flag: click.Parameter, texts: tuple[str, ...]) -> list[str] | None:
    """Parse comma-separated names. A name that contains a comma must be double-quoted."""
    rows = csv.reader(texts, skipinitialspace=True)
    return [name for row in rows for name in row if name] if texts else None


def _parse_values(
    _context: click.Context, _flag: click.Parameter, texts: tuple[str, ...]
) -> list[str] | None:
    return list(texts) or None


def _parse_pairs(
    _context: click.Context, _flag: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str] | None:
    if not all("=" in text for text in texts):
        raise click.BadParameter("Expected NAME=VALUE.")
    return {name: value for name, _, value in (text.rpartition("=") for text in texts)} or None
