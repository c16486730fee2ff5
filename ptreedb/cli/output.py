"""Command output: rows go to standard output or a file; notes and errors go to standard error."""

import glob
import io
import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ptreedb.common.messages import escape_control_characters, format_count
from ptreedb.common.options import Option, check_path
from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import QueryError
from ptreedb.runtime.settings import ESCAPE_FORMULAS
lazy from ptreedb.api.result import Result
lazy from ptreedb.output.writers import WRITERS, get_writer

FORMAT = Option("format", "choice", "How rows are printed.", "table", ("table", "csv", "json"))
OUTPUT = Option("output", "text", "Write the rows to this .csv, .json, .parquet or .xlsx file instead.")
OUTPUT_OPTIONS = (FORMAT, OUTPUT, ESCAPE_FORMULAS)


def print_message(*lines: str) -> None:
    """Print `lines` to standard error, with passwords redacted and control characters escaped."""
    for line in lines:
        click.echo(escape_control_characters(redact_passwords(line)), err=True)


def check_output_path(path: str, inputs: Iterable[str | None]) -> None:
    """Raise QueryError if the directory of `path` does not exist, or if `path` is one of `inputs`."""
    target = check_path(path)
    if not target.parent.is_dir():
        raise QueryError(f"The output directory {str(target.parent)!r} does not exist. Create it first.")
    input_paths = (
        name
        for source in filter(None, inputs)
        for name in (source, *glob.iglob(source, recursive=True))  # noqa: PTH207
    )
    if target.exists() and any(os.path.exists(source) and target.samefile(source) for source in input_paths):  # noqa: PTH110
        raise QueryError(f"{path!r} is being read, and the result would replace it. Choose another name.")


@dataclass
class Output:
    """The destination of a command's rows. A table on a terminal shows at most `max_rows`."""

    format: str = FORMAT.default
    path: str | None = None
    max_rows: int | None = None
    escape_formulas: bool = ESCAPE_FORMULAS.default

    @classmethod
    def pop_options(cls, options: dict[str, Any], inputs: Iterable[str | None] = ()) -> Output:
        """Remove OUTPUT_OPTIONS from `options`, validate them, and return the Output that they describe."""
        format_, path = options.pop(FORMAT.name), options.pop(OUTPUT.name)
        if path is not None:
            get_writer(path)
            check_output_path(path, inputs)
            if format_ is not None and Path(path).suffix.lower() != f".{FORMAT.check(format_)}":
                raise QueryError("--format conflicts with the extension of --output. Remove --format.")
        escape_formulas = ESCAPE_FORMULAS.check(options.pop(ESCAPE_FORMULAS.name))
        return cls(FORMAT.check(format_), path, escape_formulas=escape_formulas)

    def show(self, result: Result) -> None:
        """Print or save the rows of `result`, if it has columns, and then print its notes."""
        save_notes = []
        if result.columns and self.path:
            result.save(self.path, self.escape_formulas)
            save_notes = [f"Wrote {format_count(len(result), 'row')} to {self.path}."]
        elif result.columns:
            self._print(result)
        print_message(*result.notes, *save_notes)

    def _print(self, result: Result) -> None:
        is_terminal = sys.stdout.isatty()
        if self.format == "table":
            has_width_limit = is_terminal or "COLUMNS" in os.environ
            width = shutil.get_terminal_size().columns if has_width_limit else None
            click.echo(result.to_text(width, self.max_rows if is_terminal else None))
        elif is_terminal:
            WRITERS[f".{self.format}"](result.arrow(), written := io.BytesIO())
            click.echo(
                "\n".join(map(escape_control_characters, written.getvalue().decode().split("\n"))), nl=False
            )
        else:
            WRITERS[f".{self.format}"](result.arrow(), sys.stdout.buffer)
            sys.stdout.buffer.flush()
