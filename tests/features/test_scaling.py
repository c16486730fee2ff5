import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptreedb.features import statistics
from tests.support import brute_force
from tests.support.datasets import SHAPES, compute_scores, create_table, generate_rows, get_column


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "every magnitude"])
@pytest.mark.parametrize("scale", ["auto", "standard", "robust", "minmax"])
def test_each_scale_equals_its_definition(shape, scale):
    rows = generate_rows(shape, 700, 3)
    expected, _ = brute_force.compute_scores("knn_mean", rows, 4, brute_force.compute_weights(rows, scale))
    assert compute_scores(rows, "knn_mean", scale, k=4) == pytest.approx(expected, rel=1e-11, abs=0)


@given(
    st.lists(st.floats(-1e100, 1e100) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=200), st.randoms()
)
def test_spreads_do_not_depend_on_row_order(values, random):
    def all_spreads():
        column, offsets = np.array(values), np.array([0, len(values)])
        described, quartiles, clipped = np.empty((1, 4)), np.empty(1), np.empty(1)
        statistics.describe_groups(column, offsets, described)
        statistics.compute_trimmed_spreads(column, offsets, 0.25, False, np.empty(len(values)), quartiles)
        statistics.compute_trimmed_spreads(column, offsets, 0.01, True, np.empty(len(values)), clipped)
        return [*described[0], *quartiles, *clipped]

    before = all_spreads()
    random.shuffle(values)
    assert all_spreads() == before
    assert before[statistics.TWO_VALUED] == (len(set(values)) == 2)
    high, low = np.percentile(values, [75, 25])
    assert before[4] == pytest.approx(high - low, abs=1e-14 * max(map(abs, values)))


def test_one_huge_value_does_not_hide_a_moderate_outlier():
    rows = generate_rows("normal", 1000, 2)
    rows[:2, 0] = 1e9, 8
    top = create_table(rows).outliers("mst", top=2)
    assert get_column(top, "rowid").tolist() == [0, 1]
    assert any(note.startswith("Heavy tails") and note.endswith("x0.") for note in top.notes)


@pytest.mark.parametrize(("constant", "spike", "count"), [(0, 75_000, 1), (0, -900, 3), (0.002, 0.9, 1)])
def test_spike_in_constant_column_ranks_first(constant, spike, count):
    rows = np.column_stack([generate_rows("normal", 400, 8), np.full(400, constant)])
    rows[:count, -1] = spike
    assert set(get_column(create_table(rows).outliers("mst", top=count), "rowid")) == set(range(count))


@pytest.mark.parametrize("constant", [0.0, 0.3])
def test_rounding_error_with_spike_is_not_amplified(constant):
    rows = np.column_stack([generate_rows("normal", 500, 2), np.full(500, constant)])
    rows[0, -1] = 500
    expected = compute_scores(rows, scale="auto")
    rows[1::20, -1] += 2.0**-54
    assert compute_scores(rows, scale="auto") == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["mst", "lof"])
def test_subnormal_column_scores_as_at_any_magnitude(method):
    rows = generate_rows("normal", 200, 2)
    rows[0, 0] = 30
    tiny = create_table(rows * [1e-310, 1])
    assert get_column(tiny.outliers(method)) == pytest.approx(compute_scores(rows, method, "auto"))
    assert get_column(tiny.outliers(method, top=1), "why")[0].startswith("x0 3e-309, ")
    assert get_column(tiny.neighbors({"x0": 3e-309, "x1": 0}, k=1, scale="auto"), "rowid").tolist() == [0]


@pytest.mark.filterwarnings("error")
def test_subnormal_and_normal_values_do_not_overflow():
    rows = generate_rows("normal", 200, 2) * 1e-310
    rows[0] = 1
    assert get_column(create_table(rows).outliers("mst", top=1), "rowid").tolist() == [0]
