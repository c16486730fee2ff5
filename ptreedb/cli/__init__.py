"""The `ptreedb` command. Each subcommand is a short call to the method of the same name.

commands           the subcommands
flags              declared options as flags
startup            engine import and garbage collector tuning
output             results to standard output or a file, and messages to standard error
shell, completion  the interactive shell

Only click and the declarations are imported before a subcommand runs, so `--help` is quick.
"""

import io
import sys
from collections.abc import Sequence
lazy import traceback

import click

from ptreedb.cli.commands import ptreedb_command
from ptreedb.cli.output import print_message
from ptreedb.errors import Error

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line and exit. An error is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A legacy code page cannot encode all text.
    try:
        status = ptreedb_command.main(arguments, "ptreedb", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "ptreedb"
        print_message(f"Error: {error.format_message()} See '{command} --help'.")
        status = error.exit_code
    except Error as error:
        print_message(f"Error: {error}")
        status = EXIT_FAILURE
    except MemoryError:
        print_message("Error: Out of memory. Use fewer rows or columns, or a smaller k.")
        status = EXIT_FAILURE
    except OSError as error:
        print_message(f"Error: {error.filename or 'Input or output'} failed: {error.strerror or error}.")
        status = EXIT_FAILURE
    except click.Abort as error:  # click raises it for an EOFError as well as for Ctrl-C.
        if isinstance(error.__context__, EOFError):
            status = _report_internal_error(error.__context__)
        else:
            print_message("Interrupted.")
            status = EXIT_INTERRUPTED
    except Exception as error:
        status = _report_internal_error(error)
    sys.exit(status or 0)


def _report_internal_error(error: Exception) -> int:
    """Print an unexpected exception and where it was raised, as one line. Return the exit status."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())
    print_message(
        f"Internal error: {type(error).__name__}: {message} ({frame.filename}, line {frame.lineno})."
    )
    return EXIT_FAILURE
