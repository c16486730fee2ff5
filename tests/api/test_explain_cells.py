"""`explain` for `auto` and `context`: each cell beside its expectation, and similar rows."""

import pytest

import ptreedb
from tests.support.monitoring import NOON_ROWID, generate_addresses, generate_metrics, generate_payments


def get_first_cell(explanation):
    return explanation.cells.arrow().to_pylist()[0]


@pytest.mark.parametrize("method", ["auto", "context"])
def test_explain_shows_the_expected_value_and_its_predictors(method):
    frame = generate_payments()
    explanation = ptreedb.outliers(frame, method, top=1).explain(5)
    cell = get_first_cell(explanation)
    assert (cell["column"], float(cell["value"])) == ("total", frame["total"][5])
    assert float(cell["expected"]) == pytest.approx(frame["quantity"][5] * frame["price"][5], rel=0.01)
    assert set(cell["predicted_from"].split(", ")) == {"quantity", "price"}
    assert explanation["total"][1] == pytest.approx(float(cell["expected"]), rel=0.3)
    assert repr(explanation).startswith(explanation.why)


@pytest.mark.parametrize(
    ("generate_table", "options"),
    [
        (generate_payments, {}),
        (generate_payments, {"per": "vendor"}),
        (generate_addresses, {}),
        (generate_metrics, {"per": "host"}),
        (generate_metrics, {"per": "host", "where": "\"at\" >= '2024-01-30'", "reference": "t"}),
    ],
)
def test_explain_agrees_with_the_result(generate_table, options):
    result = ptreedb.connect().load("t", generate_table()).outliers(top=8, **options)
    for row in result.arrow().to_pylist():
        explanation = result.explain(row["rowid"])
        assert explanation.why == row["why"]
        assert max(explanation.shares, key=explanation.shares.get) == row["outlier_column"]
        assert sum(explanation.shares.values()) == pytest.approx(1)
        assert explanation["rowid"].tolist().count(row["rowid"]) == 1
        assert row["expected_value"] in (None, get_first_cell(explanation)["expected"])
        if "per" in options:
            assert set(explanation[options["per"]]) == {row[options["per"]]}


def test_similar_rows_equal_brute_force_on_text():
    frame = generate_addresses()
    frame.loc[20, ["city", "country"]] = ["Porto", "Portugal"]
    explanation = ptreedb.outliers(frame, top=2).explain(20)
    matching = frame.index[(frame["city"] == "Porto") & (frame.index != 20)]
    assert explanation["rowid"].tolist() == [20, *matching[:10]]
    assert get_first_cell(explanation)["value"] is None


def test_explain_maps_categories_to_the_reference():
    history = generate_addresses()[30:]
    new = {"city": ["Porto", "Aarhus"], "country": ["Portugal", "Denmark"], "status": ["lost", "open"]}
    assert set(ptreedb.outliers(new, reference=history).explain(0)["city"]) == {"Porto"}
    unknown_group = ptreedb.outliers(new, reference=history, per="city").explain(1)
    assert (unknown_group["rowid"].tolist(), next(iter(unknown_group.shares))) == ([1], "city")


def test_explain_compares_a_series_with_the_same_hour():
    explanation = ptreedb.outliers(generate_metrics(), per="host", top=1).explain(NOON_ROWID)
    assert sorted(explanation["rowid"][1:3]) == [NOON_ROWID - 24, NOON_ROWID + 24]
    assert float(get_first_cell(explanation)["expected"]) == pytest.approx(180, abs=5)


def test_explain_rejects_rows_without_a_score():
    result = ptreedb.outliers(generate_addresses(), missing="skip", where="city <> 'Oslo' OR status IS NULL")
    for rowid, message in [
        (20, "has no score"),
        (10, "is not among"),
        (5000, "is not among"),
        (-1, "is not among"),
    ]:
        with pytest.raises(ptreedb.Error, match=message):
            result.explain(rowid)


def test_report_fits_the_memory_limit_of_its_query(tmp_path):
    table = ptreedb.connect(memory_limit="1MB").load("t", generate_payments(60_000))
    with pytest.raises(ptreedb.MemoryLimitError):
        table.outliers()
    table.outliers(top=1).report(tmp_path / "r.html")
    assert "Row 5, then" in (tmp_path / "r.html").read_text(encoding="utf-8")
