"""The flags for scripts: the exit status, and silence on a clean run."""

import numpy as np
import pandas as pd
import pytest

from tests.support.cli import run_cli

CHECK = ("--flagged-only", "--quiet", "--fail-on-outliers")


@pytest.fixture(autouse=True)
def clean_file(working_directory):
    pd.DataFrame(np.random.default_rng(0).normal(size=(500, 2)), columns=["a", "b"]).to_csv(
        "clean.csv", index=False
    )


@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
def test_quiet_clean_run_prints_nothing(output_format):
    assert run_cli("outliers", "clean.csv", *CHECK, "--format", output_format) == (0, "", "")


def test_quiet_run_prints_flagged_rows_and_no_notes():
    status, out, err = run_cli("outliers", "orders.csv", *CHECK)
    assert (status, err) == (3, "")
    assert "amount 2499" in out


def test_quiet_run_prints_errors():
    assert (
        "no rows"
        in run_cli("outliers", "clean.csv", *CHECK, "--where", "a > 9", "--reference", "clean.csv").failed()
    )


def test_quiet_clean_run_replaces_the_output_file(working_directory):
    (working_directory / "found.csv").write_text("stale\nrow\n")
    assert run_cli("outliers", "clean.csv", *CHECK, "--output", "found.csv") == (0, "", "")
    assert pd.read_csv("found.csv").empty


def test_quiet_load_prints_nothing():
    assert run_cli("load", "shop.ptree", "orders", "orders.csv", "--quiet") == (0, "", "")
    assert run_cli("sql", "shop.ptree", "SELECT count(*) n FROM orders", "--format", "csv").records() == [
        {"n": "1000"}
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [
        (["clean.csv"], 0),
        (["orders.csv", "--top", 0], 3),
        (["orders.csv", "--threshold", 1e9], 3),
        (["orders.csv", "--method", "cf", "--top", 0], 3),
        (["orders.csv", "--method", "knn", "--threshold", 3], 3),
        (["orders.csv", "--method", "knn", "--threshold", 3, "--top", 0], 3),
        (["orders.csv", "--method", "knn", "--threshold", 1e9], 0),
        (["orders.csv", "--method", "knn"], 1),
    ],
)
def test_fail_on_outliers_sets_the_exit_status(arguments, expected_status):
    assert run_cli("outliers", *arguments, "--fail-on-outliers").status == expected_status


@pytest.mark.parametrize("width", [30, 45, 80])
def test_narrow_terminal_marks_flagged_rows(width, monkeypatch):
    flags = [row["is_outlier"] for row in run_cli("outliers", "orders.csv", "--format", "csv").records()]
    monkeypatch.setenv("COLUMNS", str(width))
    lines = run_cli("outliers", "orders.csv").succeeded().out.splitlines()
    row_lines = [line for line in lines if line.endswith((" true", " false"))]
    assert [line.startswith("! ") for line in row_lines] == [flag == "true" for flag in flags]
    assert {"true", "false"} == set(flags)
    assert max(map(len, lines)) <= width
