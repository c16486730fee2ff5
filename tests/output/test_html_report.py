"""The report, in a real Chromium."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import ptreedb
from tests.support.cli import run_cli
from tests.support.monitoring import generate_metrics

ORDERS = Path(__file__).parents[2] / "examples" / "orders.csv"
HEADLESS_FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for argument in [*HEADLESS_FLAGS, *OFFLINE_FLAGS, *(["--no-sandbox"] if is_root else [])]:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(element => element.textContent)"
    return browser.execute_script(script, selector)


def test_report_shows_the_ranking_and_is_self_contained(browser, tmp_path):
    run_cli("outliers", ORDERS, "--top", 5, "--k", 10, "--report", tmp_path / "r.html").succeeded()
    browser.get((tmp_path / "r.html").as_uri())
    expected = ptreedb.outliers(ORDERS, top=5, k=10)
    assert browser.title == "Outliers in orders.csv"
    assert get_texts(browser, ".ranking td:nth-child(3)") == [str(row[0]) for row in expected.fetchall()]
    assert get_texts(browser, ".ranking td:nth-child(4)")[0] == expected.arrow()["why"][0].as_py()
    assert dict(zip(get_texts(browser, "dt"), get_texts(browser, "dd"), strict=True))["k"] == "10"
    assert {"amount (log scale)", "days_to_ship", "outliers, by rank"} <= set(get_texts(browser, "svg text"))
    assert [svg.size["height"] > 50 for svg in browser.find_elements(By.TAG_NAME, "svg")] == [True] * 2
    assert browser.get_log("browser") == []  # The CSP would block and log any request.

    last = browser.find_elements(By.CSS_SELECTOR, ".case tbody")[-1]
    assert not last.is_displayed()
    browser.find_element(By.LINK_TEXT, "5").click()
    rowids = [int(line.split()[0]) for line in last.text.splitlines()]
    assert rowids == expected.explain(expected.fetchall()[4][0]).arrow()["rowid"].to_pylist()[: len(rowids)]
    assert len(rowids) > 5


def test_report_escapes_markup(browser, tmp_path):
    name, other, title = "<b>$x^$</b> & 東京", "</text></svg><img src=x>", "</title><i>t"
    value = "<script>document.title = 1</script>\"'&amp;"
    columns = {name: [0, 1, 2, 3, 50], other: [1, 0, 1, 2, 9], "note": [value] * 4 + [value + "\x1b"]}
    ptreedb.connect().load(title, columns).outliers(top=2, columns=list(columns)).report(tmp_path / "r.html")
    browser.get((tmp_path / "r.html").as_uri())
    assert browser.title == f"Outliers in {title}"
    assert {name, other} <= set(get_texts(browser, ".ranking th")) & set(get_texts(browser, "svg text"))
    assert {value, value + "\\x1b"} <= set(get_texts(browser, "td"))
    assert get_texts(browser, "script, img, i, td b, th b, li b") == []


def test_report_size_is_bounded(tmp_path):
    rows = 12_000
    numbers = np.random.default_rng(0).random((3, rows))
    columns = {f"x{i}": column for i, column in enumerate(numbers)}
    columns |= {f"note{i}": ['"' * 200] * rows for i in range(35)}
    ptreedb.outliers(columns, top=5000).report(tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 5_000_000


def test_report_of_a_large_top_n_estimates_the_score_distribution(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 120_000))
    values[0, 7] = 40
    ptreedb.outliers({"x": values[0], "y": values[1]}, "knn", top=3).report(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "rows, from a sample" in page
    assert "3 of 120,000 rows" in page
    assert "Row 7, then" in page


@pytest.mark.parametrize(
    "query",
    [
        "FROM outliers(orders)",
        "FROM outliers(orders, threshold => 1000)",
        "FROM outliers(orders, per => [city], top_per => 1, columns => [day, amount])",
        "FROM outliers(orders, columns => [city], top => 2)",
        "FROM outliers((FROM orders LIMIT 50), reference => (SELECT amount::INT AS amount FROM orders))",
        "SELECT rowid, outlier_rank, outlier_score FROM outliers(orders) WHERE city = 'Oslo'",
        "FROM outliers((SELECT range * 1e307 AS x, 'infinity'::DATE AS d FROM range(9)), top => 1)",
    ],
)
@pytest.mark.filterwarnings("error")
def test_report_renders_for_any_ranking(query, tmp_path):
    db = ptreedb.connect()
    db.load("orders", ORDERS)
    result = db.sql(query)
    result.report(tmp_path / "r.html")
    page, ranked = (tmp_path / "r.html").read_text(encoding="utf-8"), result.arrow().sort_by("outlier_rank")
    assert (f"Row {ranked['rowid'][0]}, then" if len(ranked) else "No rows match the limit options") in page


def test_report_of_a_series_shows_groups_cells_and_the_band(browser, tmp_path):
    frame = generate_metrics()
    for index in range(12):
        frame.insert(0, f"constant_column_{index}", "some constant text")
    ptreedb.outliers(frame, per="host", flagged_only=True).report(tmp_path / "r.html")
    browser.get((tmp_path / "r.html").as_uri())
    assert get_texts(browser, ".ranking th")[3:6] == ["host", "why", "flagged"]
    assert get_texts(browser, ".cells td")[:2] == ["load", "20.0"]
    assert {"host 'a'", "host 'b'", "expected range"} <= set(get_texts(browser, "svg text"))
