"""`ptreedb shell`: the interactive SQL prompt. Ctrl-C cancels the current statement without exiting."""

import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click
import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from ptreedb.api.database import Database
from ptreedb.api.result import MAX_DISPLAYED_ROWS
from ptreedb.cli.completion import SqlCompleter
from ptreedb.cli.output import FORMAT, Output, print_message
from ptreedb.common.messages import escape_control_characters, make_unknown_name_error
from ptreedb.common.options import Option
from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import Error
from ptreedb.sql import is_blank, is_complete

PROMPT, TRANSACTION_PROMPT, CONTINUATION = "ptreedb> ", "ptreedb*> ", "     ... "
COMMANDS = {
    ".tables": "List the tables and views.",
    ".schema": "Show the CREATE statement of every table and view, or of one: .schema orders",
    ".mode": "Print rows as a table, csv or json: .mode csv",
    ".timer": "Show the time that every statement takes: .timer on, .timer off",
    ".help": "Show this list.",
    ".quit": "Exit (or press Ctrl-D).",
}
COMMAND_ALIASES = {
    ".format": ".mode",
    "help": ".help",
    "quit": ".quit",
    "exit": ".quit",
    ".exit": ".quit",
    "\\q": ".quit",
}
TIMER = Option("timer", "choice", "Whether to show the time of every statement.", "on", ("on", "off"))
MIN_REPORTED_SECONDS = 0.5


class RedactedHistory(FileHistory):
    """A history file in which passwords are redacted."""

    def store_string(self, string: str) -> None:
        with suppress(OSError):  # A full disk loses the history, not the statement.
            super().store_string(redact_passwords(string))


class Shell:
    def __init__(self, db: Database, output: Output) -> None:
        self._db, self._output = db, replace(output, max_rows=MAX_DISPLAYED_ROWS)
        self._is_timer_on = False

    def run_script(self, script: str) -> None:
        """Run SQL with dot commands on lines between its statements. The first error ends it."""
        pending = ""
        for line in script.splitlines(keepends=True):
            if line.startswith(".") and (is_blank(pending) or is_complete(pending)):
                self._handle_input(pending)
                if _parse_command(line) == ".quit":
                    return
                self._handle_input(line)
                pending = ""
            else:
                pending += line
        self._handle_input(pending)

    def run(self) -> None:
        """Read and run statements until the user exits."""
        session: PromptSession[str] = PromptSession(
            lambda: TRANSACTION_PROMPT if self._db.in_transaction else PROMPT,
            multiline=True,
            prompt_continuation=CONTINUATION,
            key_bindings=_create_key_bindings(),
            history=_open_history(),
            completer=SqlCompleter(self._db, COMMANDS),
            complete_while_typing=False,
        )
        print_message("End a statement with a semicolon. Tab completes, and .help lists the commands.")
        while True:
            try:
                text = session.prompt()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            if _parse_command(text) == ".quit":
                return
            try:
                self._handle_input(text)
            except KeyboardInterrupt:
                print_message("", "Interrupted.")
            except Error as error:
                print_message(f"Error: {error}")

    def _handle_input(self, text: str) -> None:
        argument = text.strip("; \t\r\n").partition(" ")[2].strip() or None
        match _parse_command(text):
            case None if not is_blank(text):
                self._run(text)
            case ".tables":
                self._run("SHOW TABLES")
            case ".schema":
                for line in self._db.format_schema(argument and argument.strip("\"'")).splitlines():
                    click.echo(escape_control_characters(line.expandtabs()))
            case ".mode":
                self._output.format = FORMAT.check(argument)
            case ".timer":
                self._is_timer_on = TIMER.check(argument) == "on"
            case ".help":
                click.echo("\n".join(f"{name:9}{description}" for name, description in COMMANDS.items()))
                click.echo("Try: FROM outliers('orders.csv', top => 5);")
            case str(other):
                raise make_unknown_name_error("command", other, COMMANDS)

    def _run(self, statements: str) -> None:
        started = time.perf_counter()
        for result in self._db.sql_each(statements):
            self._output.show(result)
            seconds = time.perf_counter() - started
            if self._is_timer_on or (seconds >= MIN_REPORTED_SECONDS and sys.stdin.isatty()):
                print_message(f"Took {seconds:.3f} s.")
            started = time.perf_counter()


def _parse_command(text: str) -> str | None:
    """Return the dot command in `text`, or None if `text` is SQL."""
    text = text.strip("; \t\r\n").lower()
    if not text.startswith("."):
        return COMMAND_ALIASES.get(text)
    command = text.split()[0]
    return COMMAND_ALIASES.get(command, command)


def _create_key_bindings() -> KeyBindings:
    """Bind Enter to submit a complete statement, or else to insert a newline."""
    bindings = KeyBindings()

    @bindings.add("enter")
    def handle_enter(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
        elif not buffer.text.strip() or _parse_command(buffer.text) or is_complete(buffer.text):
            buffer.validate_and_handle()
        else:
            buffer.newline(copy_margin=False)

    return bindings


def _open_history() -> History:
    try:
        path = Path(platformdirs.user_state_dir("ptreedb", ensure_exists=True)) / "history"
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return RedactedHistory(path)
