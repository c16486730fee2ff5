"""Run the command line in this process, which saves a second of startup per call."""

import csv
import io
from typing import NamedTuple

from click.testing import CliRunner

from ptreedb.cli import main


class CliResult(NamedTuple):
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def failed(self):
        """Assert that the command failed with a one-line error, and return that line."""
        assert self.status != 0
        assert self.out == ""
        [line] = self.err.splitlines()
        assert line.startswith("Error: ")
        return line

    def records(self):
        return list(csv.DictReader(io.StringIO(self.succeeded().out)))


def run_cli(*arguments, stdin=None):
    with CliRunner().isolation(input=stdin) as (out, err, _):
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit_:
            return CliResult(exit_.code, out.getvalue().decode(), err.getvalue().decode())
