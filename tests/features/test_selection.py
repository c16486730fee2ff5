import datetime as dt
from decimal import Decimal

import numpy as np
import pytest

from tests.support.datasets import compute_scores, create_table, get_column

X = [0, 1, 3, 7, 50]


@pytest.mark.parametrize(
    "name",
    ["id", "ID", "order_id", "OrderID", "Order Id", "orderid", "index", "Unnamed: 0", "__index_level_0__"],
)
def test_key_column_is_excluded(name):
    table = create_table({name: [5, 4, 3, 2, 1], "x": X})
    assert f"Left out {name} (a key)." in table.outliers("mst").notes
    assert f"Measured on {name}, x." in table.outliers("mst", columns=[name, "x"]).notes


@pytest.mark.parametrize(
    ("name", "values"),
    [("price_index", [1, 1, 2, 3, 9]), ("lines_of_code", X), ("paid", X), ("id", [0.5, 1, 2, 3, 4])],
)
def test_non_key_column_is_retained(name, values):
    assert f"Measured on {name}, x." in create_table({name: values, "x": X}).outliers("mst").notes


def test_default_columns_depend_on_selected_rows():
    table = create_table(
        {"x": [*X, 9], "half": [1, 2, 3, None, np.nan, np.inf], "late": [0] * 5 + [1], "none": [None] * 6}
    )
    assert table.outliers("mst").notes[1:4] == [
        "Measured on x, late.",
        "Left out half (half or more NULL).",
        "Left out none (no values).",
    ]
    assert table.outliers("mst", where=table["late"] == 0).notes[1:3] == [
        "Measured on x, half.",
        "Left out late (constant).",
    ]


def test_unscored_distinguishes_null_from_non_finite():
    result = create_table([*X, None, np.nan, -np.inf]).outliers("mst", missing="skip")
    assert get_column(result, "unscored")[5:].tolist() == ["x is NULL", "x is not finite", "x is not finite"]


@pytest.mark.parametrize(
    ("values", "why"),
    [
        (
            [dt.date(2024, 1, 1) + dt.timedelta(x) for x in X],
            "x 2024-02-20, neighbors mostly 2024-01-02 to 2024-01-04",
        ),
        (
            [dt.datetime(2024, 1, 1) + dt.timedelta(seconds=x) for x in X],
            "x 2024-01-01 00:00:50, neighbors mostly 2024-01-01 00:00:01 to 2024-01-01 00:00:03",
        ),
        ([dt.time(9, 0, x) for x in X], "x 09:00:50, neighbors mostly 09:00:01 to 09:00:03"),
        ([Decimal(x) + Decimal("0.25") for x in X], "x 50.25, neighbors mostly 1.25 to 3.25"),
        ([x + 1_700_000_000.0 for x in X], "x 1700000050, neighbors mostly 1700000001 to 1700000003"),
    ],
)
def test_other_types_are_scored_as_numbers(values, why):
    assert compute_scores(values, "knn", k=1, columns="x") == pytest.approx([1, 1, 2, 4, 43])
    assert get_column(create_table(values).outliers("knn", k=1, columns="x", top=1), "why").tolist() == [why]


def test_text_mismatch_equals_flag_distance():
    cities = ["Oslo"] * 4 + ["Porto"]
    as_text, as_flag = (
        create_table({"x": [1, 2, 3, 4, 2], "city": c}) for c in (cities, [c == "Oslo" for c in cities])
    )
    assert np.array_equal(
        get_column(as_text.outliers("mst", columns=["x", "city"])), get_column(as_flag.outliers("mst"))
    )
    assert get_column(as_text.outliers("mst", columns=["x", "city"], top=1), "why") == [
        "city Porto, neighbors mostly Oslo"
    ]


def test_sentinel_value_gets_note():
    marked = {
        "a": [-200, -200, *X],
        "b": [*X, -200, -200],
        "c": [9999, 9999, *X],
        "near": [-200, -200, -150, *X[1:]],
    }
    notes = [
        note.split(".")[0] for note in create_table(marked).outliers("mst").notes if "missing value" in note
    ]
    assert notes == ["-200 may stand for a missing value in a, b", "9999 may stand for a missing value in c"]


@pytest.mark.parametrize(
    "name", ["customer_id", "CustomerID", "userid", "id_shop", "zip", "Postal Code", "account_number", "sku"]
)
@pytest.mark.parametrize("values", [[7, 7, 8, 8, 90210], [7.0, 7.0, 8.0, np.nan, 90210.0]])
def test_label_column_is_excluded_by_default(name, values):
    table = create_table({name: values, "x": X})
    assert f"Left out {name} (a label; name it in columns to use it)." in table.outliers("mst").notes
    assert f"Measured on {name}, x." in table.outliers("mst", columns=[name, "x"]).notes


def test_label_column_is_used_if_no_other_column_is():
    assert (
        "Measured on status_code."
        in create_table({"status_code": [200, 200, 201, 204, 500]}).outliers("mst").notes
    )


@pytest.mark.parametrize(
    "values",
    [
        [0.3, 0.1 + 0.2, 0.3, 0.7 - 0.4, 0.3],
        [0.0, 0.1 + 0.2 - 0.3, 0.0, 0.7 - 0.4 - 0.3, 0.0],
        [1e20, np.nextafter(1e20, 0), 1e20, 1e20, 1e20],
        np.array([1, 1 + 2**-23, 1, 1, 1], np.float32),
    ],
)
def test_rounding_error_is_not_variation(values):
    table, expected = create_table({"x": X, "rate": values}), compute_scores(X, scale="auto")
    assert "Left out rate (constant)." in table.outliers("mst").notes
    assert get_column(table.outliers("mst", columns=["x", "rate"])) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("values", [np.array(X) * 1.6e-19, np.array(X) + 2**52, np.array(X) * 1e-3 + 1.7e9])
def test_small_relative_or_absolute_variation_is_kept(values):
    assert "Measured on x, y." in create_table({"x": X, "y": values}).outliers("mst").notes
