import re

import numpy as np
import pytest

import ptreedb
from tests.operators.outliers.partitioned.assertions import compare_executors, store_table
from tests.support.datasets import create_table, generate_rows, get_column


def parse_reason(text):
    """Return each column that `why` names, with its range."""
    matches = re.findall(r"(\w+) \S+, neighbors mostly ([^ ;]+)(?: to ([^ ;]+))?", text)
    return {name: (float(low), float(high or low)) for name, low, high in matches}


def generate_delays(row_count):
    """Return uniform columns and a delay whose first 15 values form a distant group."""
    random = np.random.default_rng(0)
    delays = np.append(random.normal(900, 5, 15), random.exponential(20, row_count - 15))
    return {"delay": delays, **{name: random.random(row_count) for name in "abcdef"}}


@pytest.mark.parametrize("row_count", [400, 5000])
@pytest.mark.parametrize("price", [9999, 1500])
def test_range_contains_true_value(row_count, price):
    random = np.random.default_rng(0)
    quantities = np.append(20, random.integers(1, 101, row_count))
    prices = np.append(price, quantities[1:] * random.normal(10, 0.2, row_count))
    [why] = get_column(create_table({"quantity": quantities, "price": prices}).outliers("mst", top=1), "why")
    [(name, (low, high))] = parse_reason(why).items()
    assert name == "price"
    assert 170 < low <= 200 <= high < 230


def test_range_of_tied_rows_is_their_interquartile_range():
    amounts, flags = np.append(1e6, np.arange(202.0)), np.append(1, np.arange(202) % 2)
    [why] = get_column(create_table({"flag": flags, "amount": amounts}).outliers("mst", top=1), "why")
    assert parse_reason(why) == {"amount": tuple(np.percentile(amounts[2::2], [25, 75]))}


@pytest.mark.parametrize("row_count", [600, 6000])
def test_group_of_outliers_is_compared_with_rows_beyond_it(row_count):
    result = create_table(generate_delays(row_count)).outliers("mst", top=15)
    for why in get_column(result, "why"):
        [(name, (_, high))] = parse_reason(why).items()
        assert name == "delay"
        assert high < 80


def test_row_near_unsampled_cluster_is_compared_with_that_cluster():
    rows = generate_rows("normal", 50_000, 2)
    rows[:41] = rows[:41] / 10 + [50, 0]
    rows[0, 1] = 9
    [why] = get_column(create_table(rows).outliers("mst", top=1), "why")
    assert list(parse_reason(why)) == ["x1"]


def test_value_between_two_modes_is_outside_its_range():
    values = [45, *np.linspace(0, 1, 50), *np.linspace(99, 100, 50)]
    [why] = get_column(create_table(values).outliers("mst", top=1), "why")
    assert parse_reason(why)["x"][1] <= 1


@pytest.mark.parametrize("options", [{}, {"per": "g"}, {"duplicates": "once"}])
def test_explain_leads_with_first_column_of_why(options):
    columns = generate_delays(3000) | {"g": np.arange(3000) % 4}
    result = create_table(columns).outliers("mst", top=30, **options)
    for rowid, why in zip(get_column(result, "rowid").tolist(), get_column(result, "why"), strict=True):
        explanation = result.explain(rowid)
        assert next(iter(explanation.shares)) == why.split()[0]
        assert rowid not in get_column(explanation, "rowid")[1:]


@pytest.mark.parametrize("shape", ["normal", "mostly equal"])
def test_reasons_are_independent_of_load_order(shape):
    rows = generate_rows(shape, 5000, 3)
    shuffled = np.random.default_rng(1).permutation(rows)
    expected, actual = (
        get_column(create_table(each).outliers("mst", top=40), "why") for each in (rows, shuffled)
    )
    assert actual.tolist() == expected.tolist()


def test_reasons_are_equal_out_of_core(tmp_path):
    columns = generate_delays(4000)
    columns["a"][::7] = np.nan
    assert compare_executors(store_table(tmp_path, columns), {"method": "mst", "top": 40}, limit="300kB") > 1


def test_longest_flight_delays_are_attributed_to_delay(data):
    result = ptreedb.outliers(data / "large" / "flights.parquet", method="mst", top=14)
    assert {why.split()[0] for why in get_column(result, "why")} <= {"dep_delay", "arr_delay"}
