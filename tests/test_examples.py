import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import ptreedb

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_make_orders_reproduces_the_committed_file(tmp_path):
    runpy.run_path(shutil.copy(EXAMPLES / "make_orders.py", tmp_path), run_name="__main__")
    assert (tmp_path / "orders.csv").read_bytes() == (EXAMPLES / "orders.csv").read_bytes()


@pytest.mark.parametrize(
    ("script", "file", "expected"),
    [
        ("flights_by_carrier.py", "large/flights.parquet", "dep_delay 1301, neighbors"),
        ("december_flights.py", "large/flights.parquet", "dep_delay 896, neighbors"),
        ("nba_seasons.py", "sports/nba_player_seasons.csv", "blk 456, neighbors"),
        ("air_quality.py", "wild/air_quality.csv", "PT08.S1(CO) NULL, for 76 consecutive rows"),
    ],
)
def test_example_finds_the_known_outlier(script, file, expected, data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, str(data / file)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert expected in " ".join(capsys.readouterr().out.split())


def test_daily_check_is_silent_on_a_clean_day_and_fails_on_an_empty_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setattr(sys, "argv", ["make_metrics.py", "."])
    runpy.run_path(str(EXAMPLES / "make_metrics.py"), run_name="__main__")
    ptreedb.connect("m.ptree").load("metrics", "history.csv")

    def run_check(day):
        command = ["sh", EXAMPLES / "daily_check.sh", "m.ptree", "2024-02-12.csv", day]
        process = subprocess.run(command, capture_output=True, text=True)
        return process.returncode, process.stdout + process.stderr

    assert run_check("2024-02-12") == (0, "")
    status, output = run_check("2024-02-14")
    assert status == 1
    assert "the filter keeps no rows" in output
