import stat
import sys

import pytest
from prompt_toolkit.document import Document

import ptreedb
from ptreedb.cli.completion import SqlCompleter
from ptreedb.runtime.kernel_cache import CACHE_ROOT
from tests.cli.terminal import open_terminal
from tests.support.cli import run_cli

PROMPT = "ptreedb>"


def test_shell_works_in_a_terminal(working_directory):
    state = f"XDG_STATE_HOME={working_directory}/state HOME={working_directory}/state NUMBA_CACHE_DIR={CACHE_ROOT}"
    with open_terminal(f"{state} {sys.executable} -m ptreedb shell shop.ptree") as screen:

        def run_statement(statement, expected):
            screen.enter(statement)
            screen.wait_for(expected)
            return screen.wait_for(PROMPT, at_end=True)

        assert "There is no database at 'shop.ptree' yet" in screen.wait_for(PROMPT, at_end=True)
        run_statement("CREATE TABLE orders AS FROM 'orders.csv';", "Stored 1,000 rows")

        screen.enter("SELECT 'a;")
        screen.enter("b' AS two_lines, count(*) * 7")
        screen.type("FROM ord")
        screen.press("Tab")
        screen.wait_for("... FROM orders")
        assert "7000" in run_statement(";", "a;\\nb")

        run_statement("FROM order;", "Error: ")
        run_statement("SELECT chr(27) || '[2J' AS x;", "\\x1b[2J")
        run_statement("SELEC * FROM source('postgresql://ann:hunter2@db/shop');", "Error: Syntax")

        screen.enter("SELECT 'begun' || '!'; SELECT sum(hash(range)) FROM range(1e13::BIGINT);")
        screen.wait_for("begun!")
        screen.press("C-c")
        screen.wait_for("Interrupted.")
        screen.wait_for(PROMPT, at_end=True)

        screen.enter(".format json")
        run_statement("SELECT 6 * 7 AS answer;", '{"answer": 42}')
        screen.press("Up")
        screen.wait_for("SELECT 6 * 7 AS answer;", at_end=True)
        screen.press("C-c")
        screen.wait_for(PROMPT, at_end=True)
        screen.enter("BEGIN; DELETE FROM orders;")
        screen.wait_for("ptreedb*>", at_end=True)
        screen.press("C-d")
        output = screen.wait_for("exit 0")
        assert "The transaction was rolled back" in output
        assert "Traceback" not in output

    [history] = (working_directory / "state").rglob("history")
    assert "postgresql://ann:***@db/shop" in history.read_text()
    assert "hunter2" not in history.read_text()
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


def test_piped_statements_run_as_a_script():
    assert run_cli("shell", "--format", "csv", stdin="SELECT 1 AS a;").records() == [{"a": "1"}]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("FROM or", ["orders"]),
        ("FROM out", ["outliers("]),
        ("FROM outliers(", ['"odd one"', "orders"]),
        ("FROM outliers(orders, meth", ["method => "]),
        ("FROM outliers(orders, method => 'knn_", ["'knn_mean'"]),
        ("FROM outliers(orders, scale => ro", ["'robust'"]),
        ("FROM outliers(orders, columns => [amount, it", ["items"]),
        ("FROM outliers('a(b.csv', thre", ["threshold => "]),
        ("FROM orders WHERE AM", ["amount"]),
        ("SELECT uni", ['"unit price"']),
        ("FROM orders WHERE uni", []),
        ("FROM orders WHERE city = 'am", []),
        ("FROM orders WHERE city = 'New am", []),
        ("FROM orders -- am", []),
        ("FROM orders /* 'odd one' ( */ WHERE uni", []),
        ('FROM "odd one" WHERE "uni', ['"unit price"']),
        ("CREATE TABLE t AS FROM or", ["orders"]),
        ("sel", ["SELECT"]),
        (".t", [".tables"]),
    ],
)
def test_completion_lists_matching_candidates(typed, expected):
    db = ptreedb.connect()
    db.load("orders", {"amount": [1], "items": [2]})
    db.load("odd one", {"unit price": [1]})
    completions = SqlCompleter(db, [".tables", ".quit"]).get_completions(Document(typed), None)
    assert [completion.text for completion in completions] == expected


def test_piped_dot_commands_run_between_statements():
    script = """CREATE TABLE "order" (n INT DEFAULT 1, "unit price" DOUBLE);
CREATE VIEW v AS SELECT '
.not a command' AS text;
.schema order
.mode csv
.timer on
SELECT 1 AS a;
.timer off
-- The last command ends the script.
.schema v
.quit
SELECT 2 AS b;
"""
    result = run_cli("shell", stdin=script).succeeded()
    assert result.out.splitlines() == [
        *('CREATE TABLE "order" (', "    n INTEGER DEFAULT 1,", '    "unit price" DOUBLE', ");", "a", "1"),
        *("CREATE VIEW v AS SELECT '", ".not a command' AS text;"),
    ]
    assert result.err.count("Took ") == 1


def test_unfinished_transaction_is_reported_and_absent_from_a_backup():
    result = run_cli("sql", "db", "CREATE TABLE t AS SELECT 1 AS n; BEGIN; DELETE FROM t").succeeded()
    assert "rolled back" in result.err
    run_cli("backup", "db", "copy").succeeded()
    assert run_cli("sql", "copy", "FROM t", "--format", "csv").records() == [{"n": "1"}]
    assert "copy" in run_cli("backup", "db", "copy").failed()
