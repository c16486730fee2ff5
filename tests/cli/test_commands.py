import json
import os
import subprocess
import sys
from pathlib import Path

import click
import pyarrow.parquet
import pytest
from click.testing import CliRunner

import ptreedb
from ptreedb.cli.commands import ptreedb_command
from ptreedb.cli.flags import add_flags
from ptreedb.common.options import Option
from ptreedb.detectors.registry import DETECTORS
from ptreedb.ingest.options import LOAD_OPTIONS
from ptreedb.operators.options import OUTLIERS_OPTIONS
from tests.cli.terminal import open_terminal
from tests.support.cli import run_cli

PLANTED = {137, 402, 561, 718, 903}
DOCS = Path(__file__).parents[2] / "docs"


def run_ranking(*arguments, **options):
    rows = run_cli(*arguments, "--format", "csv", **options).records()
    return [(int(row["rowid"]), float(row["outlier_score"])) for row in rows]


def to_ranking(result):
    return list(zip(*result.arrow().select(["rowid", "outlier_score"]).to_pydict().values(), strict=True))


def test_all_interfaces_return_the_same_ranking(working_directory):
    run_cli("load", "shop.ptree", "orders", "orders.csv").succeeded()
    expected = to_ranking(ptreedb.connect("shop.ptree")["orders"].outliers(k=10, top=30))
    options = ("--k", 10, "--top", 30)
    assert {rowid for rowid, _ in expected[:5]} == PLANTED
    assert run_ranking("outliers", "orders.csv", *options) == expected
    assert run_ranking("outliers", "shop.ptree", "--table", "orders", *options) == expected
    assert (
        run_ranking("outliers", "-", *options, stdin=(working_directory / "orders.csv").read_bytes())
        == expected
    )
    assert run_ranking("sql", "shop.ptree", "FROM outliers(orders, k => 10, top => 30)") == expected


def test_outliers_defaults_to_the_top_20():
    assert len(run_ranking("outliers", "orders.csv")) == 20
    assert [rowid for rowid, _ in run_ranking("outliers", "orders.csv", "--all")] == list(range(1000))
    assert len(run_ranking("outliers", "orders.csv", "--threshold", -1)) == 1000


def test_where_filters_the_scored_rows():
    orders = ptreedb.connect().load("orders", "orders.csv")
    expected = orders.outliers(top=20, where=(orders["city"] == "Oslo") & (orders["items"] > 1))
    found = run_ranking("outliers", "orders.csv", "--where", "city = 'Oslo' AND items + 1 > 2")
    assert found == to_ranking(expected)


def test_notes_go_to_standard_error():
    result = run_cli("outliers", "orders.csv", "--top", 2, "--format", "json").succeeded()
    assert len(json.loads(result.out)) == 2
    assert "days_to_ship" in result.err


def test_output_writes_the_format_of_its_extension():
    result = run_cli("outliers", "orders.csv", "--all", "--output", "scores.parquet").succeeded()
    assert result.out == ""
    assert pyarrow.parquet.read_table("scores.parquet") == ptreedb.outliers("orders.csv").arrow()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("outliers nothing.csv", "no file 'nothing.csv'"),
        ("outliers orders.csv --columns amonut", "Did you mean 'amount'?"),
        ("outliers orders.csv --method mts", "Did you mean 'mst'?"),
        ("outliers orders.csv --metod mst", "--method"),
        ("outliers orders.csv --k 5000", "Reduce k"),
        ("outliers orders.csv --k many", "not a valid integer"),
        ("outliers orders.csv --top -1", "at least 0"),
        ("outliers orders.csv --all --top 3", "--all cannot be combined"),
        ("outliers orders.csv --where amonut>1", "amount"),
        ("outliers orders.csv --output orders.csv", "is being read"),
        ("outliers orders.csv --report orders.csv", "is being read"),
        ("outliers ord*.csv --output orders.csv", "is being read"),
        ("outliers orders.csv --output top.docx", "unsupported extension"),
        ("outliers orders.csv --output no/top.csv", "directory 'no' does not exist"),
        ("outliers orders.csv --output top.csv --format json", "conflicts with the extension"),
        ("outliers", "SOURCE"),
        ("outliers typo.ptree --table orders", "typo.ptree"),
        ("load typo.ptree orders nothing.csv", "no file 'nothing.csv'"),
        ("load orders.csv orders orders.csv", "is a file"),
        ("sql typo.ptree FROM/**/orders", "no database at 'typo.ptree'"),
        ("sql :memory: FROM'orders.csv' --output orders.csv", "is being read"),
        ('sql :memory: FROM"orders.csv" --output orders.csv', "is being read"),
        ("sql :memory: /*'*/FROM'orders.csv' --output orders.csv", "is being read"),
        ("sql :memory: FROM/**/E'orders.csv' --output orders.csv", "is being read"),
        ("sql typo.ptree SELECT'create'", "no database at 'typo.ptree'"),
        ("evaluate orders.csv", "label"),
        ("sql :memory: SELEC", "Syntax error"),
        ("sql :memory: --file nothing.sql", "nothing.sql"),
        ("check typo.ptree", "no database at 'typo.ptree'"),
        ("check a postgresql://ann:hunter2@db/shop", "ann:***@db"),
    ],
)
def test_error_is_one_line_and_modifies_no_file(arguments, cause, working_directory):
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    assert cause in run_cli(*arguments.split()).failed()
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before


def test_evaluate_finds_the_planted_rows():
    query = f"SELECT *, CASE WHEN rowid IN {tuple(PLANTED)} THEN 'odd' ELSE 'fine' END AS kind FROM orders"
    run_cli(
        "sql", ":memory:", f"CREATE TABLE orders AS FROM 'orders.csv'; {query}", "--output", "known.csv"
    ).succeeded()
    options = ("--label", "kind", "--outlier-values", "odd", "--methods", "mst,knn", "--format", "csv")
    rows = run_cli("evaluate", "known.csv", *options).records()
    assert sorted((row["method"], row["m"], row["precision"]) for row in rows) == [
        ("knn", "5", "1"),
        ("mst", "5", "1"),
    ]


def test_load_reports_and_appends(working_directory):
    (working_directory / "a.csv").write_text("zip;price\n01234;1,5\n99999;-200\n")
    (working_directory / "b.csv").write_text("price,zip\n2.25,55555\n")
    result = run_cli("load", "db", "t", "a.csv", "--nulls", "-200", "--types", "price=DOUBLE").succeeded()
    assert result.out.splitlines()[3].split() == ["price", "double", "1", "1.5", "1.5"]
    assert "Stored 2 rows of 2 columns" in result.err
    assert "already exists" in run_cli("load", "db", "t", "b.csv").failed()
    assert (
        "Added 1 row to 't', which now has 3" in run_cli("load", "db", "t", "b.csv", "--mode", "append").err
    )
    assert ptreedb.connect("db")["t"].rows().fetchall() == [("01234", 1.5), ("99999", None), ("55555", 2.25)]


def test_sql_reads_a_file_or_standard_input_and_prints_each_result(working_directory):
    script = "CREATE TABLE t AS SELECT 'é' AS a;\r\nFROM t;\r\nSELECT 2 AS b;"
    (working_directory / "script.sql").write_bytes(script.encode("utf-8-sig"))
    for result in (
        run_cli("sql", ":memory:", "--file", "script.sql", "--format", "csv"),
        run_cli("sql", ":memory:", "--format", "csv", stdin=script.encode("utf-8-sig")),
    ):
        assert result.succeeded().out == "a\né\nb\n2\n"
    run_cli("sql", ":memory:", script, "--output", "last.csv").succeeded()
    assert (working_directory / "last.csv").read_text() == "b\n2\n"


def test_check_detects_a_corrupt_byte(working_directory):
    run_cli("load", "db", "orders", "orders.csv").succeeded()
    assert run_cli("check", "db").succeeded().out == "No corruption found in 1 table.\n"
    segment = max((working_directory / "db").iterdir(), key=lambda path: path.stat().st_size)
    corrupted = bytearray(segment.read_bytes())
    corrupted[100] ^= 1
    segment.write_bytes(corrupted)
    assert "'orders'" in run_cli("check", "db").failed()


def test_each_kind_of_option_becomes_a_flag():
    kinds = ["integer", "number", "boolean", "text", "columns", "rows", "table", "list", "mapping"]
    received = {}

    @click.command()
    @add_flags([Option(f"some_{kind}", kind, "") for kind in kinds])
    def command(**options):
        received.update(options)

    CliRunner().invoke(command, [], catch_exceptions=False)
    assert set(received.values()) == {None}
    arguments = [
        "--some-integer=3",
        "--some-number=-.5",
        "--some-boolean",
        "--some-text=a,b",
        "--some-rows=x>1",
    ]
    arguments += [
        '--some-columns=a, "b,c"',
        "--some-columns=d",
        "--some-table=t",
        "--some-list=-2,5",
        "--some-list=?",
    ]
    CliRunner().invoke(command, [*arguments, "--some-mapping=a=b=DECIMAL(9,2)"], catch_exceptions=False)
    expected = [3, -0.5, True, "a,b", ["a", "b,c", "d"], "x>1", "t", ["-2,5", "?"], {"a=b": "DECIMAL(9,2)"}]
    assert [received[f"some_{kind}"] for kind in kinds] == expected


def test_help_names_every_declared_option_and_method():
    help_ = run_cli("outliers", "--help").succeeded().out
    assert [
        o.name for o in OUTLIERS_OPTIONS + LOAD_OPTIONS if f"--{o.name.replace('_', '-')}" not in help_
    ] == []
    listed = [line.split()[0] for line in run_cli("methods").succeeded().out.splitlines() if line[0] != " "]
    assert listed == list(DETECTORS)


def test_every_command_is_documented():
    page = (DOCS / "cli.md").read_text(encoding="utf-8")
    assert [name for name in ptreedb_command.commands if f"ptreedb {name}" not in page] == []


def list_imported_modules(*arguments):
    script = "import atexit, sys, ptreedb.cli as c; atexit.register(lambda: print(*sys.modules)); c.main()"
    return set(subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split())


def test_help_imports_no_large_library():
    assert (
        list_imported_modules("outliers", "--help") & {"numpy", "pyarrow", "numba", "duckdb", "sqlglot"}
        == set()
    )


def test_ranking_a_file_imports_no_optional_package():
    assert (
        list_imported_modules("outliers", "orders.csv") & {"pandas", "polars", "matplotlib", "sqlglot"}
        == set()
    )


def test_first_run_prints_compile_notice_and_is_interruptible(working_directory):
    with open_terminal(
        f"NUMBA_CACHE_DIR={working_directory}/empty {sys.executable} -m ptreedb outliers orders.csv"
    ) as screen:
        screen.wait_for("Compiling")
        screen.press("C-c")
        assert "Traceback" not in screen.wait_for("exit 130")


def test_output_is_utf8_under_any_code_page():
    command = [sys.executable, "-m", "ptreedb", "sql", ":memory:", "SELECT '東京' AS city"]
    assert "東京".encode() in subprocess.check_output(
        command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )


def test_space_separated_columns_error_suggests_commas():
    assert "commas" in run_cli("outliers", "orders.csv", "-k", 5, "--columns", "amount", "items").failed()


def test_broken_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ptreedb", "sql", ":memory:", "FROM range(100000)", "--format", "csv"]
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_only_output_files_escape_formulas():
    query, exact = "SELECT '=1+1' AS text, -1 AS number", "text,number\n=1+1,-1\n"
    assert "1 cell" in run_cli("sql", ":memory:", query, "--output", "out.csv").succeeded().err
    assert Path("out.csv").read_text() == "text,number\n'=1+1,-1\n"
    run_cli("sql", ":memory:", query, "--output", "out.csv", "--no-escape-formulas").succeeded()
    assert Path("out.csv").read_text() == exact
    run_cli("sql", ":memory:", f"COPY ({query}) TO 'copy.csv'").succeeded()
    assert Path("copy.csv").read_text() == exact
    assert run_cli("sql", ":memory:", query, "--format", "csv").succeeded().out == exact


@pytest.mark.parametrize("error_type", [EOFError, ValueError])
def test_unexpected_exception_exits_with_a_message(error_type, monkeypatch):
    def raise_error(*arguments, **options):
        raise error_type("injected")

    monkeypatch.setattr(ptreedb, "outliers", raise_error)
    result = run_cli("outliers", "orders.csv")
    assert result.status == 1
    assert f"Internal error: {error_type.__name__}: injected" in result.err
