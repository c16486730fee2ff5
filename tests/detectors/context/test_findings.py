"""Each kind of error is found and named, and valid rows are not flagged."""

import numpy as np
import pandas as pd
import pytest

from ptreedb.detectors.auto import AutoModel
from ptreedb.detectors.context import (
    ContextModel,
    Reason,
    Role,
    compute_reference_cutoff,
    format_expected,
    summarize_table,
)
from tests.detectors.context.tables import convert_frame, format_value, make_orders, rank_frame

both_models = pytest.mark.parametrize("model_type", [ContextModel, AutoModel])
VALID_ORDER = {
    "city": "Oslo",
    "country": "Norway",
    "quantity": 4,
    "price": 20,
    "net": 80,
    "shipping": 15,
    "total": 95,
}


@both_models
@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("total", 59.0, "total 59, expected 95 (from net, shipping)"),
        ("net", 8.0, "net 8, expected 80"),
        ("price", 200.0, "price 200, expected 20"),
        ("city", "Olso", "city 'Olso', probably a misspelling of 'Oslo'"),
        ("city", "oslo", "city 'oslo', probably a misspelling of 'Oslo'"),
        ("country", "Austria", "country 'Austria', expected 'Norway' for city 'Oslo'"),
        ("day", pd.Timestamp("2042-01-01"), "day 26298, expected 19"),
        ("reference", "AB 12?", "reference 'AB 12?', expected a format like 'AB-"),
        ("city", None, "city NULL, expected a value"),
    ],
)
def test_wrong_cell_ranks_first_with_its_reason(model_type, column, value, expected):
    frame = make_orders(3000)
    frame.loc[7, list(VALID_ORDER)] = list(VALID_ORDER.values())
    frame.loc[7, column] = value
    ranking = rank_frame(frame, model_type)
    assert ranking.order[0] == 7
    assert ranking.reasons[0].startswith(expected)
    assert ranking.flagged <= {7}


CLEAN_TABLES = {
    "gaussian": lambda random, n: random.normal(size=(n, 6)),
    "correlated": lambda random, n: random.normal(size=(n, 4)) @ random.normal(size=(4, 4)),
    "lognormal": lambda random, n: random.lognormal(size=(n, 3)),
    "student": lambda random, n: random.standard_t(3, (n, 3)),
    "counts": lambda random, n: random.poisson([0.05, 2, 30], (n, 3)),
    "orders": lambda random, n: make_orders(n, random.integers(1000)),
}


@both_models
def test_clean_tables_are_rarely_flagged(model_type):
    random = np.random.default_rng(0)
    rankings = [
        rank_frame(make_table(random, row_count), model_type)
        for make_table in CLEAN_TABLES.values()
        for row_count in (10, 30, 100, 300, 1000, 2000, 3000)
    ]
    assert sum(bool(ranking.flagged) for ranking in rankings) <= len(rankings) / 20
    assert np.mean(np.concatenate([ranking.p_values for ranking in rankings]) < 0.01) < 0.01


@both_models
@pytest.mark.parametrize(("row_count", "column_count"), [(1000, 1), (1000, 6), (10_000, 6)])
def test_value_ten_deviations_out_is_flagged(model_type, row_count, column_count):
    values = np.random.default_rng(0).normal(size=(row_count, column_count))
    values[3, 0] = 10
    assert rank_frame(values, model_type).flagged == {3}


@both_models
def test_repeated_gross_error_is_flagged(model_type):
    values = np.r_[np.full(25, 50.0), np.random.default_rng(0).normal(size=10_000)]
    assert rank_frame(values, model_type).flagged == set(range(25))


def test_distinct_extremes_do_not_tie():
    values = np.r_[1e6, 1e300, 100, np.random.default_rng(0).normal(size=2000)]
    ranking = rank_frame(values)
    assert ranking.order[:3] == [1, 0, 2]
    assert 0 < ranking.p_values[1] < ranking.p_values[0] < ranking.p_values[2]


def test_exception_that_many_rows_share_ranks_below_a_lone_error():
    random = np.random.default_rng(0)
    departure, duration = random.uniform(300, 1200, 60_000), random.uniform(30, 200, 60_000)
    departure[:200] = random.uniform(1420, 1440, 200)
    arrival = (departure + duration + random.normal(0, 3, 60_000)) % 1440
    arrival[500] -= 200
    ranking = rank_frame({"departure": departure, "duration": duration, "arrival": arrival})
    assert ranking.flagged == {500}


@pytest.mark.parametrize("per", [None, "vendor"])
def test_amount_is_judged_by_its_own_vendors_spread(per):
    random = np.random.default_rng(0)
    vendors = np.where(
        random.random(8000) < 0.8, random.integers(15, size=8000), random.integers(15, 900, 8000)
    )
    levels, spreads = random.lognormal(4, 1.5, 900), np.r_[0.1, np.full(899, 0.7)]
    vendors[0], levels[0] = 0, 60
    amounts = (levels[vendors] * random.lognormal(0, spreads[vendors])).round(2)
    amounts[0] = 500
    ranking = rank_frame({"vendor": [f"v{vendor}" for vendor in vendors], "amount": amounts}, per=per)
    assert ranking.flagged == {0}
    assert ranking.reasons[0].startswith("amount 500, expected ")
    assert ranking.reasons[0].endswith(" for vendor 'v0'")


@both_models
def test_per_groups_beyond_the_sample_size_have_their_own_level_and_spread(model_type):
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(2000), 25)
    levels, spreads = random.lognormal(5, 2, 2000), random.lognormal(0, 1, 2000)
    deviations = random.normal(size=len(groups))
    deviations[[0, 20_000, 40_000]] = 30
    frame = {"sensor": groups, "reading": levels[groups] + spreads[groups] * deviations}
    assert rank_frame(frame, model_type, per="sensor").flagged == {0, 20_000, 40_000}


def test_negative_value_is_flagged_in_a_wide_positive_column():
    values = np.random.default_rng(0).exponential(100, 5000).round()
    values[9] = -150
    assert rank_frame(values).flagged == {9}


def test_null_is_found_where_its_group_has_none():
    random = np.random.default_rng(0)
    is_shipped = np.r_[True, random.random(2999) < 0.5]
    weights = np.where(is_shipped, random.normal(20, 2, 3000), np.nan)
    weights[0] = np.nan
    ranking = rank_frame({"status": np.where(is_shipped, "shipped", "open"), "weight": weights})
    assert ranking.order[0] == 0
    assert ranking.reasons[0] in (
        "weight NULL, expected a value for status 'shipped'",
        "status 'shipped', expected 'open' for weight NULL",
    )


def test_numbered_codes_are_not_misspellings_of_each_other():
    numbers = np.random.default_rng(0).zipf(1.3, 5000) % 3000
    assert not rank_frame({"vendor": [f"vendor {number}" for number in numbers]}).flagged


@both_models
def test_columns_that_are_almost_constant_do_not_hide_an_outlier(model_type):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"weight": random.normal(60, 4, 2000), "rate": 0.3, "rounding": 0.0, "flag": 0})
    frame.loc[:4, "rate"] = 0.1 + 0.2
    frame.loc[10:21, "rounding"] = random.integers(1, 5, 12) / 100
    frame.loc[30, "flag"] = 1
    frame.loc[50, "weight"] = 90
    assert rank_frame(frame, model_type).order[0] == 50
    frame.loc[30, "flag"] = 75_000
    assert rank_frame(frame, model_type).flagged == {30, 50}


@both_models
def test_text_table_is_scored(model_type):
    frame = make_orders(1000)[["city", "country"]]
    frame.loc[5] = ["Lisbon", "Norway"]
    assert rank_frame(frame, model_type).flagged == {5}


@both_models
def test_ten_rows_and_many_columns_are_scored(model_type):
    random = np.random.default_rng(0)
    for shape in (10, 3), (300, 120):
        values = random.normal(size=shape)
        values[4, 1] = 60
        ranking = rank_frame(values, model_type)
        assert ranking.order[0] == 4
        assert ranking.reasons[0].startswith("1 60, expected")


def test_keys_and_free_text_are_not_tested_as_values():
    frame = make_orders(200).assign(number=np.arange(200) + 5000)
    model = ContextModel(*summarize_table(*convert_frame(frame)))
    roles = dict(zip(frame, model.roles, strict=True))
    expected = {
        "reference": Role.FREE_TEXT,
        "number": Role.SEQUENCE,
        "city": Role.CATEGORY,
        "is_gift": Role.BINARY,
    }
    assert {name: roles[name] for name in expected} == expected


@both_models
@pytest.mark.parametrize(
    ("changes", "reason", "expected"),
    [
        ({"total": 950.0}, Reason.RANGE, "95"),
        ({"city": "Osloo"}, Reason.SPELLING, "Oslo"),
        ({"failures": 4200}, Reason.RARE_VALUE, "0"),
    ],
)
def test_new_row_is_flagged_against_a_reference(model_type, changes, reason, expected):
    model = model_type(*summarize_table(*convert_frame(make_orders(2000).assign(failures=0))))
    frame = make_orders(2, seed=1).assign(failures=0, **VALID_ORDER)
    frame.loc[1, list(changes)] = list(changes.values())
    for row, is_flagged in enumerate([False, True]):
        columns, values = convert_frame(frame.iloc[[row]])
        p_values = model.score_rows(values, columns).p_values
        assert (
            p_values[0] <= compute_reference_cutoff(p_values, 1, 0.05, model.sample_p_values, 2000)
        ) == is_flagged
    (finding,) = model.explain_rows(values, columns)
    assert (columns[finding.column].name, finding.reason) == (*changes, reason)
    assert format_expected(finding, format_value) == expected


def test_explain_cells_lists_each_tested_column_once_by_evidence():
    frame = make_orders(2000)
    frame.loc[0, "shipping"] += 40
    columns, values = convert_frame(frame)
    findings = ContextModel(*summarize_table(columns, values)).explain_cells(values[:, :1])
    evidence = [finding.evidence for finding in findings]
    assert sorted(finding.column for finding in findings) == list(range(len(columns)))
    assert evidence == sorted(evidence, reverse=True)
    shipping = next(finding for finding in findings if columns[finding.column].name == "shipping")
    assert shipping.value == frame.shipping[0]
    assert shipping.expected == pytest.approx(frame.shipping[0] - 40, abs=0.5)
