"""The result of the model-based methods: columns, flag, limits and options."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptreedb
from ptreedb.operators.outliers.model import tasks
from ptreedb.storage import batching

WRONG_TOTAL, WRONG_CITY = 17, 40


def generate_orders(row_count=3000, seed=0):
    rng = np.random.default_rng(seed)
    quantity, price = rng.integers(1, 20, row_count), rng.lognormal(3, 0.4, row_count).round(2)
    return pd.DataFrame(
        {
            "order_id": np.arange(row_count),
            "store_id": rng.choice([101, 205, 990], row_count),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, row_count), "D"),
            "city": rng.choice(["Bergen", "Vienna", "Porto"], row_count),
            "quantity": quantity,
            "price": price,
            "total": (quantity * price).round(2),
        }
    )


@pytest.fixture(scope="module")
def orders():
    frame = generate_orders()
    frame.loc[WRONG_TOTAL, ["quantity", "price", "total"]] = 10, 20.0, 320.0
    frame.loc[WRONG_CITY, "city"] = "Viena"
    return frame


def test_clean_table_has_no_flag():
    result = ptreedb.outliers(generate_orders(), flagged_only=True)
    assert len(result) == 0
    assert result.notes[-1] == "No row is flagged as an outlier."


@pytest.mark.parametrize("method", ["auto", "context"])
def test_wrong_cells_are_flagged_with_column_and_expected_value(orders, method):
    flagged = ptreedb.outliers(orders, method, flagged_only=True).df().set_index("rowid")
    assert set(flagged.index) == {WRONG_TOTAL, WRONG_CITY}
    assert flagged.loc[WRONG_CITY, ["outlier_column", "expected_value"]].tolist() == ["city", "Vienna"]
    assert flagged.loc[WRONG_TOTAL, "outlier_column"] in ("quantity", "price", "total")
    assert all(
        why.startswith(column) for why, column in zip(flagged.why, flagged.outlier_column, strict=True)
    )


def test_full_result_has_why_only_for_flagged_rows(orders):
    result = ptreedb.outliers(orders).df()
    assert result.rowid.tolist() == list(range(len(orders)))
    assert sorted(result.outlier_rank) == list(range(1, len(orders) + 1))
    assert result.why.notna().tolist() == result.is_outlier.tolist()
    assert result.p_value.between(0, 1).all()


def test_flag_equals_benjamini_hochberg(orders):
    result = ptreedb.outliers(orders, false_discovery_rate=0.2).df()
    ordered = np.sort(result.p_value)
    cutoff = ordered[ordered <= 0.2 * np.arange(1, len(ordered) + 1) / len(ordered)].max()
    assert result.is_outlier.tolist() == (result.p_value <= cutoff).tolist()


@pytest.mark.parametrize(
    "limits", [{"top": 7}, {"top": 0}, {"threshold": 1.2}, {"top": 1, "flagged_only": True}, {"top_per": 2}]
)
def test_limits_select_from_the_full_ranking(orders, limits):
    per = {"per": "store_id"} if "top_per" in limits else {}
    expected = ptreedb.outliers(orders, **per).df().sort_values("outlier_rank")
    expected = expected[expected.outlier_score > limits.get("threshold", -np.inf)]
    expected = expected.groupby("store_id").head(2) if per else expected[: limits.get("top")]
    actual = ptreedb.outliers(orders, **per, **limits).df()
    assert actual.rowid.tolist() == expected.rowid.tolist()
    assert actual.outlier_column.tolist() == expected.outlier_column.tolist()
    assert actual.why.notna().all()


def test_sql_limit_pushdown_preserves_the_result(orders):
    db = ptreedb.connect()
    expected = db.load("orders", orders).outliers().arrow().sort_by("outlier_rank")[:5]
    assert db.sql("FROM outliers(orders) ORDER BY outlier_score DESC LIMIT 5").arrow() == expected


@pytest.mark.parametrize("options", [{}, {"per": ["city", "store_id"]}, {"where": "quantity > 3"}])
def test_result_is_independent_of_row_order_batches_and_threads(orders, options, monkeypatch):
    def rank_rows(frame, threads):
        result = ptreedb.connect(threads=threads).load("t", frame).outliers(**options).df()
        return result.drop(columns="rowid").sort_values("order_id", ignore_index=True)

    expected = rank_rows(orders, 1)
    monkeypatch.setattr(tasks, "MAX_BATCH_ROWS", 700)
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 1024)
    shuffled = orders.sample(frac=1, random_state=1).reset_index(drop=True)
    pd.testing.assert_frame_equal(rank_rows(shuffled, 2), expected, check_exact=True)


def test_full_result_beyond_the_memory_limit_is_equal(monkeypatch):
    monkeypatch.setattr("ptreedb.operators.outliers.model.run.BATCH_ROWS", 1000)
    frame = generate_orders()
    frame.loc[[5, 1500], "price"] = np.nan
    expected = ptreedb.outliers(frame, missing="skip").arrow()
    assert expected["unscored"].drop_null().to_pylist() == ["price is NULL"] * 2
    assert ptreedb.outliers(frame, missing="skip", memory_limit="800kB").arrow() == expected


def test_score_against_a_reference_is_independent_of_the_batch(orders):
    history = ptreedb.connect().load("history", generate_orders(seed=1))
    together = ptreedb.outliers(orders[:50], reference=history)["outlier_score"]
    alone = [
        ptreedb.outliers(orders[row : row + 1], reference=history)["outlier_score"][0] for row in (3, 17, 40)
    ]
    assert together[[3, 17, 40]].tolist() == alone


def test_later_dates_are_not_outliers():
    history, new = generate_orders(), generate_orders(50, seed=2)
    history["shipped"], new["day"] = history.day + pd.Timedelta(days=2), pd.Timestamp("2026-01-01")
    new["shipped"] = new.day + pd.Timedelta(days=2)
    new.loc[7, "shipped"] += pd.Timedelta(days=365)
    flagged = ptreedb.outliers(new, reference=history, flagged_only=True)
    assert flagged["rowid"].tolist() == [7]
    assert "202" in flagged["why"][0]
    assert "2024" not in flagged["why"][0]


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        ({"errors": 5000}, {}, "errors 5000, never seen before, expected 0"),
        ({"memory": np.nan}, {}, "memory NULL, expected a value"),
        ({"host": "gamma"}, {}, "host 'gamma', a category that the reference lacks"),
        ({"host": "gamma"}, {"per": "host"}, "host 'gamma', a group that the reference lacks"),
        ({"cpu": 50.0}, {}, "cpu 50, the same in all 24 rows, unlike in the reference"),
    ],
)
def test_outage_without_a_time_column_is_flagged(change, options, reason):
    rng = np.random.default_rng(0)
    readings = {"cpu": rng.normal(50, 5, 2024), "memory": rng.normal(60, 5, 2024), "errors": 0}
    frame = pd.DataFrame({"host": rng.choice(["alpha", "beta"], 2024), **readings})
    history, new = frame[:2000], frame[2000:]
    assert len(ptreedb.outliers(new, reference=history, flagged_only=True, **options)) == 0
    flagged = ptreedb.outliers(new.assign(**change), reference=history, flagged_only=True, **options)
    assert flagged["why"].tolist() == [reason] * 24


def test_unparsed_cell_is_flagged(tmp_path):
    sizes = [f"{size} MB" for size in np.random.default_rng(0).integers(100, 900, 200)]
    sizes[30] = "4 GB"
    (tmp_path / "files.csv").write_text("name,size\n" + "".join(f"file,{size}\n" for size in sizes))
    flagged = ptreedb.outliers(tmp_path / "files.csv", flagged_only=True)
    assert flagged.arrow().select(["rowid", "outlier_column", "why"]).to_pylist() == [
        {"rowid": 30, "outlier_column": "size", "why": "size '4 GB' is not a number like the others"}
    ]


def test_null_is_named_instead_of_the_formula_that_it_breaks():
    frame = generate_orders()
    frame.loc[77, ["quantity", "price", "total"]] = 19, np.nan, 1900.0
    assert ptreedb.outliers(frame, top=1)["why"][0] == "price NULL, expected a value"


def test_null_does_not_make_a_row_far_in_another_column():
    rng = np.random.default_rng(0)
    quantities = rng.integers(1, 9, 400)
    frame = pd.DataFrame({"quantity": quantities, "weight": 10 * quantities + rng.normal(0, 1, 400)})
    frame.loc[7] = 1, np.nan
    result = ptreedb.outliers(frame, top=400).df()
    assert result.why[7] == "weight NULL, expected a value"


def test_boolean_group_key_against_integers_is_refused(orders):
    history = orders.assign(is_online=orders.index % 2)
    with pytest.raises(ptreedb.QueryError, match="'is_online' is bool here, but int64 in the reference"):
        ptreedb.outliers(history[:20].astype({"is_online": bool}), reference=history, per="is_online")


def test_total_rows_are_unscored():
    amounts = np.random.default_rng(0).normal(100, 10, 60).round(2)
    frame = pd.DataFrame(
        {"item": [*map("item {}".format, range(60)), "Total"], "amount": [*amounts, amounts.sum()]}
    )
    result = ptreedb.outliers(frame).arrow()
    assert result["unscored"].to_pylist() == [None] * 60 + ["a total of other rows"]
    assert result["outlier_score"].null_count == 1


@pytest.mark.parametrize("method", ["cf", "cblof", "two_phase"])
def test_flagged_only_applies_to_other_flagging_methods(orders, method):
    expected = ptreedb.outliers(orders, method).df().query("is_outlier").sort_values("outlier_rank")
    assert ptreedb.outliers(orders, method, flagged_only=True)["rowid"].tolist() == expected.rowid.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mst", "flagged_only": True}, "mst flags no rows"),
        ({"duplicates": "once"}, "does not support duplicates='once'"),
        ({"missing": "median"}, "does not impute"),
        ({"time_column": "city"}, "time_column 'city' has type string"),
        ({"time_column": ["day", "price"]}, "a date and a time of day"),
        ({"false_discovery_rate": 1}, "below 1"),
        ({"columns": ["price"], "exclude": ["price"]}, "no column to measure on"),
    ],
)
def test_invalid_option_is_refused(orders, options, message):
    with pytest.raises(ptreedb.QueryError, match=message):
        ptreedb.outliers(orders, **options)


CELL_STRATEGIES = [
    (pa.float64(), st.floats()),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.int8(), st.integers(0, 2)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text("ab ,'1", max_size=3)),
    (pa.date32(), st.dates()),
    (
        pa.timestamp("us", "Europe/Oslo"),
        st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)),
    ),
    (pa.time64("us"), st.times()),
    (pa.duration("s"), st.integers(0, 10**6)),
    (pa.decimal128(10, 2), st.decimals(-1000, 1000, places=2)),
]


@st.composite
def draw_tables(draw):
    row_count, kinds = (
        draw(st.integers(4, 70)),
        draw(st.lists(st.sampled_from(CELL_STRATEGIES), min_size=1, max_size=4)),
    )
    columns = [
        pa.array(draw(st.lists(st.none() | cells, min_size=row_count, max_size=row_count)), arrow_type)
        for arrow_type, cells in kinds
    ]
    return pa.table(columns, [f"c{index}" for index in range(len(columns))])


@settings(max_examples=120)
@given(draw_tables(), st.sampled_from(["alone", "reference", "per", "series"]))
@pytest.mark.filterwarnings("error")
def test_any_table_gets_finite_scores_or_a_query_error(table, mode):
    options = {
        "alone": {},
        "reference": {"reference": table[2:]},
        "per": {"per": "c0"},
        "series": {"time_column": "c0"},
    }
    try:
        result = ptreedb.outliers(table, top=100, **options[mode]).arrow()
    except ptreedb.QueryError:
        return
    assert len(result) == len(table)
    assert np.isfinite(result["outlier_score"].to_numpy()).all()
    assert all(row["why"].startswith(row["outlier_column"]) for row in result.to_pylist())
