"""The subcommands."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, BinaryIO

import click

import ptreedb
from ptreedb.cli.flags import Command, add_flags
from ptreedb.cli.output import FORMAT, OUTPUT_OPTIONS, Output, check_output_path, print_message
from ptreedb.cli.startup import start_engine
from ptreedb.common.messages import format_count
from ptreedb.common.options import Option
from ptreedb.detectors.registry import DEFAULT_METHOD, DETECTORS
from ptreedb.errors import QueryError
from ptreedb.ingest.options import LOAD_OPTIONS, MODE
from ptreedb.operators.options import COMMON_OPTIONS, EVALUATE_OPTIONS, METHOD_OPTIONS, OutlierOptions
from ptreedb.runtime.settings import (
    DEFAULT_TOP,
    IN_MEMORY,
    MEMORY_LIMIT,
    RESULT_LIMIT_OPTIONS,
    SETTINGS_OPTIONS,
    THREADS,
)
lazy from ptreedb.cli.shell import Shell
lazy from ptreedb.output.writers import check_report_path
lazy from ptreedb.sql import TokenizedSql
lazy from ptreedb.storage import is_database

ALL = Option("all", "boolean", f"Return every row, in load order, instead of the top {DEFAULT_TOP}.")
REPORT = Option("report", "text", "Also write a report to this .html file.")
QUIET = Option(
    "quiet", "boolean", "Print no notes, no progress and no empty table. Errors are still printed."
)
FAIL_ON_OUTLIERS = Option(
    "fail_on_outliers",
    "boolean",
    "Exit with status 3 if any row is flagged or, for a method without a flag, passes --threshold.",
)
LOAD_HEADING = "Reading the source"
EXIT_OUTLIERS = 3


class Subcommand(Command):
    def invoke(self, context: click.Context) -> Any:
        start_engine((context.params.get("method") or DEFAULT_METHOD).lower())
        if not context.params.get(QUIET.name):
            return super().invoke(context)
        # `main` prints any error after standard error is restored.
        with Path(os.devnull).open("w", encoding="utf-8") as null_file, redirect_stderr(null_file):
            return super().invoke(context)


class Commands(click.Group):
    command_class = Subcommand

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ptreedb", message="%(package)s %(version)s")
def ptreedb_command() -> None:
    """Find the outliers in a table, and store tables to query.

    \b
      ptreedb outliers orders.csv --top 5
    """


@ptreedb_command.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@add_flags(COMMON_OPTIONS, "Scoring")
@add_flags(METHOD_OPTIONS, "For some methods, as 'ptreedb methods' lists")
@add_flags([ALL, *OUTPUT_OPTIONS, REPORT, QUIET, FAIL_ON_OUTLIERS], "Output")
@add_flags(LOAD_OPTIONS, LOAD_HEADING)
@add_flags(SETTINGS_OPTIONS)
def outliers(
    sources: tuple[str, ...],
    report: str | None,
    quiet: bool | None,
    fail_on_outliers: bool | None,
    **options: Any,
) -> None:
    """Rank the rows of a file or a table by how outlying they are.

    SOURCE is a file or several, a database URL, a ptreedb database, or - for standard input.
    Nothing is stored.

    \b
      ptreedb outliers orders.csv --columns amount,items --top 5
      ptreedb outliers shop.ptree --table orders --all --output scores.parquet
    """
    inputs = _list_inputs(sources, options)
    output = Output.pop_options(options, inputs)
    if report is not None:
        check_output_path(report, inputs)
        check_report_path(report)
    all_rows = options.pop(ALL.name)
    is_limited = options.get("flagged_only") or any(
        options.get(name) is not None for name in RESULT_LIMIT_OPTIONS
    )
    if all_rows and is_limited:
        raise QueryError(
            "--all cannot be combined with --top, --top-per, --threshold or --flagged-only. Remove one of them."
        )
    if not all_rows and not is_limited:
        options["top"] = DEFAULT_TOP
    if fail_on_outliers:
        _require_verdict(options)
    result = ptreedb.outliers(_resolve_sources(sources), **options)
    if len(result) or output.path or not quiet:
        output.show(result)
    if report is not None:
        result.report(report)
        print_message(f"Wrote the report to {report}.")
    if fail_on_outliers and result.has_outliers():
        raise click.exceptions.Exit(EXIT_OUTLIERS)


@ptreedb_command.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@add_flags(EVALUATE_OPTIONS, "Scoring")
@add_flags(OUTPUT_OPTIONS, "Output")
@add_flags(LOAD_OPTIONS, LOAD_HEADING)
@add_flags(SETTINGS_OPTIONS)
def evaluate(sources: tuple[str, ...], **options: Any) -> None:
    """Compare detectors on a table whose true outliers are known.

    \b
      ptreedb evaluate shuttle.csv --label class --outlier-values 2,6,7 --methods mst,knn
    """
    output = Output.pop_options(options, _list_inputs(sources, options))
    output.show(ptreedb.evaluate(_resolve_sources(sources), **options))


@ptreedb_command.command(cls=Command)
def methods() -> None:
    """List the detectors, with what each finds and its own options."""
    rows = [
        (name, f"{method.summary}. " + " ".join(f"--{o.name}".replace("_", "-") for o in method.options))
        for name, method in DETECTORS.items()
    ]
    formatter = click.get_current_context().make_formatter()
    formatter.write_dl(rows)
    click.echo(formatter.getvalue(), nl=False)


@ptreedb_command.command()
@click.argument("path", metavar="DB")
@click.argument("name", metavar="TABLE")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@add_flags([MODE, QUIET, THREADS, MEMORY_LIMIT])
@add_flags(LOAD_OPTIONS, LOAD_HEADING)
def load(path: str, name: str, sources: tuple[str, ...], quiet: bool | None, **options: Any) -> None:
    """Store a source as a table, and describe its columns.

    DB is a directory, created if necessary. SOURCE is a file or several, a database URL, or - for standard
    input.

    \b
      ptreedb load shop.ptree orders orders.csv
      ptreedb load shop.ptree orders today.csv --mode append
    """
    with ptreedb.connect(path, create=False, **_pop_settings(options)) as db:
        is_append = MODE.check(options["mode"]) == "append" and name in db
        previous_row_count = len(db[name]) if is_append else 0
        table = db.load(name, _resolve_sources(sources), **options)
        if quiet:
            return
        Output().show(table.describe())
        rows = format_count(len(table) - previous_row_count, "row")
        if path == IN_MEMORY:
            print_message(*table.notes, f"Read {rows}. An in-memory database is not saved.")
        elif is_append:
            print_message(*table.notes, f"Added {rows} to {table.name!r}, which now has {len(table):,}.")
        else:
            print_message(
                *table.notes,
                f"Stored {rows} of {format_count(len(table.columns), 'column')} as {table.name!r}.",
            )


@ptreedb_command.command()
@click.argument("path", metavar="DB")
@click.argument("statements", required=False)
@click.option("--file", type=click.File("rb"), help="Read the statements from this file.")
@add_flags([*OUTPUT_OPTIONS, *SETTINGS_OPTIONS])
def sql(path: str, statements: str | None, file: BinaryIO | None, **options: Any) -> None:
    """Run SQL statements, and print the rows of each.

    DB is a directory, or :memory:. With neither STATEMENTS nor --file, standard input is read.
    --output gets the rows of the last query.

    \b
      ptreedb sql shop.ptree "SELECT city, avg(amount) FROM orders GROUP BY city"
      ptreedb sql :memory: "FROM outliers('orders.csv', top => 5)"
    """
    if statements is not None and file:
        raise click.UsageError("Pass STATEMENTS or --file, not both.")
    if statements is None and not file and sys.stdin.isatty():
        raise click.UsageError("Pass the database and then the statements, or use 'ptreedb shell'.")
    script = _read_script(file or sys.stdin.buffer) if statements is None else statements
    _run_script(path, script, Output.pop_options(options, _list_quoted_names(script)), options)


@ptreedb_command.command()
@click.argument("path", metavar="[DB]", default=IN_MEMORY)
@add_flags([FORMAT, *SETTINGS_OPTIONS])
def shell(path: str, format: str | None, **options: Any) -> None:
    """Run SQL interactively, with history and completion. With no DB, in memory."""
    output = Output(FORMAT.check(format))
    if not sys.stdin.isatty():
        script = _read_script(sys.stdin.buffer)
        with _connect_for_script(path, script, options) as db:
            Shell(db, output).run_script(script)
        return
    with _connect(path, False, options) as db:
        if _is_missing(path):
            print_message(f"There is no database at {path!r} yet. The first CREATE TABLE will create it.")
        Shell(db, output).run()


@ptreedb_command.command()
@click.argument("path", metavar="DB")
@add_flags([THREADS])
def check(path: str, threads: int | None) -> None:
    """Verify every stored byte. On corruption, list the problems and exit with status 1."""
    with ptreedb.connect(path, read_only=True, threads=threads) as db:
        db.check()
        click.echo(f"No corruption found in {format_count(len(db.tables), 'table')}.")


@ptreedb_command.command()
@click.argument("path", metavar="DB")
@click.argument("target")
@add_flags([THREADS])
def backup(path: str, target: str, threads: int | None) -> None:
    """Write a verified copy of a database to the new directory TARGET. Writers are not blocked."""
    with ptreedb.connect(path, read_only=True, threads=threads) as db:
        db.backup(target)
    print_message(f"Wrote a verified backup of {path} to {target}.")


def _require_verdict(options: dict[str, Any]) -> None:
    """Raise before the source is read if --fail-on-outliers could never fail."""
    method = OutlierOptions.get_options()["method"].check(options["method"])
    if not DETECTORS[method].has_flag and options["threshold"] is None:
        raise QueryError(
            f"{method} flags no rows, so --fail-on-outliers requires --threshold. "
            f"Add it, or use --method {DEFAULT_METHOD}."
        )


def _list_inputs(sources: tuple[str, ...], options: dict[str, Any]) -> list[str | None]:
    return [*sources, *(options.get(option.name) for option in COMMON_OPTIONS if option.kind == "table")]


def _list_quoted_names(script: str) -> list[str]:
    """Return the string literals and quoted identifiers in `script`, any of which may name an input file."""
    tokens = [token for token in TokenizedSql(script).tokens if token.kind in ("string", "quoted")]
    return [token.name or token.text.lstrip("eE").strip("'$") for token in tokens]  # Also E'...' and $$...$$.


def _pop_settings(options: dict[str, Any]) -> dict[str, Any]:
    return {option.name: options.pop(option.name, None) for option in SETTINGS_OPTIONS}


def _resolve_sources(sources: tuple[str, ...]) -> str | list[str]:
    for argument in sources[1:]:
        if argument.isidentifier() and not Path(argument).exists():
            raise click.UsageError(
                f"There is no file {argument!r}. Separate column names with commas, and select a table with --table."
            )
    return sources[0] if len(sources) == 1 else list(sources)


def _read_script(file: BinaryIO) -> str:
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise QueryError(f"{file.name} is not UTF-8 text. Save it in that encoding.") from None


def _is_missing(path: str) -> bool:
    return path != IN_MEMORY and not is_database(path)


@contextmanager
def _connect(path: str, read_only: bool, settings: dict[str, Any]) -> Iterator[ptreedb.Database]:
    """Open `path` without creating it, and report a transaction that closing rolls back."""
    with ptreedb.connect(path, read_only=read_only, create=False, **settings) as db:
        yield db
        if db.in_transaction:
            print_message("The transaction was rolled back, because it did not end with COMMIT.")


def _connect_for_script(
    path: str, script: str, settings: dict[str, Any]
) -> AbstractContextManager[ptreedb.Database]:
    # A script that cannot create a table must not take a mistyped path for an empty database.
    must_exist = _is_missing(path) and "create" not in TokenizedSql(script).words
    return _connect(path, must_exist, settings)


def _run_script(path: str, script: str, output: Output, settings: dict[str, Any]) -> None:
    with _connect_for_script(path, script, settings) as db:
        last_result = None
        for result in db.sql_each(script):
            if output.path and result.columns:
                last_result = result
                print_message(*result.notes)
                result.notes.clear()
            else:
                output.show(result)
    if last_result is not None:
        output.show(last_result)
    elif output.path:
        raise QueryError(
            f"No statement returned rows, so {output.path!r} was not written. End with a SELECT."
        )
