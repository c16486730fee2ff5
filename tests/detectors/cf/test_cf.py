"""CF on tables with injected outliers, on edge cases, and against its reference implementation."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ptreedb
from ptreedb.detectors.cf.regions import build_grid, get_seed_row_count, merge_cells
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import Metric
from ptreedb.search.tree import build_tree
from tests.detectors.cf import reference
from tests.detectors.cf.datasets import DATASETS
from tests.support.datasets import SHAPES, create_table, generate_rows, get_column

CF_COLUMNS = ["outlier_score", "is_outlier", "status", "region", "cluster", "outlier_group"]


def compute_flags(rows, **options):
    return get_column(create_table(rows).outliers("cf", **options), "is_outlier")


def build_test_grid(rows):
    workers = ThreadPool()
    return build_grid(
        build_tree(rows.T.copy(), Metric.from_weights(np.ones(rows.shape[1])), workers), workers
    )


def assert_invariants(rows, **options):
    """Assert that the result columns are consistent and independent of row order and thread count."""
    result = create_table(rows).outliers("cf", **options)
    scores, flagged, status, region, cluster, group = (get_column(result, name) for name in CF_COLUMNS)
    assert np.isfinite(scores).all()
    assert (scores[flagged] > 1.5).all()
    assert ((scores[~flagged] >= 0) & (scores[~flagged] <= 1)).all()
    assert np.array_equal(flagged, status == "outlier")
    assert np.array_equal(np.isnan(region), flagged | (status == "boundary"))
    assert np.array_equal(np.isnan(cluster), flagged)
    assert np.array_equal(np.isnan(group), ~flagged)
    for numbers in (region, cluster, group):
        numbers = np.unique(numbers[~np.isnan(numbers)])
        assert np.array_equal(numbers, np.arange(len(numbers)))
    order = np.random.default_rng(1).permutation(len(rows))
    shuffled = create_table(rows[order], threads=1).outliers("cf", **options)
    assert shuffled.arrow().select(CF_COLUMNS) == result.arrow().select(CF_COLUMNS).take(order)
    return result


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", DATASETS)
def test_cf_flags_injected_outliers(name, seed):
    dataset = DATASETS[name]
    rows = dataset.generate(seed)
    result, inlier_count = assert_invariants(rows), len(rows) - dataset.outlier_count
    flagged = get_column(result, "is_outlier")
    assert flagged[inlier_count:].all()
    assert flagged[:inlier_count].sum() <= dataset.max_false_positives
    assert np.nanmax(get_column(result, "cluster")) + 1 == dataset.cluster_count
    assert (get_column(result, "status") == "pruned").mean() >= dataset.min_pruned_fraction
    if name in ("far5", "far40"):
        assert (get_column(result, "outlier_group")[inlier_count:] == 0).all()


@pytest.mark.parametrize("d", [1, 3, 12])
@pytest.mark.parametrize("shape", SHAPES)
def test_invariants_hold_on_edge_case_shapes(shape, d):
    assert_invariants(generate_rows(shape, 1500, d), scale="none" if d == 3 else "auto")


@settings(max_examples=60)
@given(
    arrays(
        float, st.tuples(st.integers(2, 60), st.integers(1, 3)), elements=st.sampled_from([0, 1, 2, 3, 90])
    )
)
def test_invariants_hold_with_ties(rows):
    rows[0, 0] = rows[1, 0] + 1
    assert_invariants(rows)


@pytest.mark.parametrize("size", [1e-300, 1e-170, 1e170, 1e307])
def test_invariants_hold_at_extreme_magnitudes(size):
    assert_invariants(generate_rows("normal", 300, 2) * size, scale="none")


@pytest.mark.parametrize(
    ("shape", "n", "d", "options"),
    [
        ("normal", 3000, 2, {}),
        ("normal", 1000, 9, {"delta": 0}),
        ("clustered", 2000, 3, {"delta": 1}),
        ("clustered", 2000, 2, {"size_factor": 0.95}),
        ("heavy tails", 2500, 2, {"size_factor": 0.005}),
    ],
)
def test_cf_equals_reference(shape, n, d, options):
    rows = generate_rows(shape, n, d)
    grid = build_test_grid(rows)
    scores, statuses, cluster_count = reference.cf(
        grid.points.T, grid.offsets, grid.levels, get_seed_row_count(n), **options
    )
    result = create_table(grid.points.T.copy()).outliers("cf", scale="none", **options)
    assert np.array_equal(get_column(result, "status"), statuses)
    assert np.nanmax(get_column(result, "cluster")) + 1 == cluster_count
    np.testing.assert_allclose(get_column(result), scores, rtol=1e-5)  # A cell's mean is rounded.


@pytest.mark.parametrize("shape", SHAPES)
def test_cells_are_small_and_merge_by_root_counts(shape):
    grid = build_test_grid(generate_rows(shape, 400, 4))
    sizes = np.array([grid.counts[a:b].sum() for a, b in pairwise(grid.offsets)])
    assert sizes.sum() == 400
    assert ((sizes < 16) | (np.diff(grid.offsets) == 1)).all()
    expected = np.full(len(sizes), -1)
    for start, stop in reference.find_regions(sizes, grid.levels, 8, 0.2):
        expected[start:stop] = start
    assert np.array_equal(merge_cells(grid, 0.2), expected)


def test_large_distant_group_is_one_outlier_group():
    rng = np.random.default_rng(0)
    dense_groups = rng.normal(9, 0.02, (100, 3)).repeat(20, axis=0) + rng.normal(0, 1e-6, (2000, 3))
    result = assert_invariants(np.vstack([rng.normal(size=(60_000, 3)), dense_groups]))
    assert (get_column(result, "outlier_group")[-2000:] == 0).all()


def test_small_cluster_is_compared_with_nearest_large_cluster():
    rng = np.random.default_rng(0)
    inliers = [rng.uniform(0, 10, (4000, 2)), rng.uniform(100, 104, (600, 2))]
    flagged = compute_flags(
        np.vstack([*inliers, rng.uniform(20, 22, (100, 2)), rng.uniform(110, 112, (100, 2))])
    )
    assert np.flatnonzero(flagged).tolist() == list(range(4600, 4700))


def test_small_clusters_use_local_spacing():
    rng = np.random.default_rng(0)
    centers = np.array([(x, y) for x in range(0, 100, 23) for y in range(0, 100, 27)])
    flagged = compute_flags(np.vstack([centers.repeat(50, axis=0) + rng.normal(0, 0.1, (1000, 2)), [[4, 0]]]))
    assert np.flatnonzero(flagged).tolist() == [1000]


@pytest.mark.parametrize("scale", ["auto", "standard", "none"])
@pytest.mark.parametrize("huge", [1e12, -1e12, 1e100])
def test_extreme_value_does_not_mask_moderate_outlier(huge, scale):
    values = [*np.random.default_rng(0).uniform(size=1000), 3.0, huge]
    assert np.flatnonzero(compute_flags(values, scale=scale)).tolist() == [1000, 1001]


@pytest.mark.parametrize(
    ("values", "flagged"),
    [
        ([0, 1], []),
        ([0, 1, 3, 7, 50], [50]),
        ([*range(10)], []),
        ([0] * 1000 + [5], [5]),
        ([0] * 1000 + [5, 10**12], [5, 10**12]),
        ([0] * 500 + [1] * 500, []),
        ([0] * 1000 + [*range(1000, 1100), 1500], [1500]),
    ],
)
def test_flags_are_correct_on_small_and_duplicated_tables(values, flagged):
    assert np.array(values)[compute_flags(values)].tolist() == flagged


def test_most_frequent_row_ranks_last():
    scores = get_column(create_table([0] * 1000 + [*range(1000, 1100)]).outliers("cf"))
    assert scores[0] < scores[1000:].min()


def test_options_change_flags():
    rows = DATASETS["far40"].generate()
    assert not compute_flags(rows, size_factor=0.01)[-40:].any()
    assert not compute_flags(rows, distance_factor=100).any()
    assert not compute_flags(rows, r=5).any()
    coarse, fine = (
        np.nanmax(get_column(create_table(rows).outliers("cf", delta=delta), "region")) for delta in (1, 0)
    )
    assert coarse < fine


@pytest.mark.parametrize(("duplicate_count", "expected"), [(3, 3), (20, 20), (50, 50), (200, 0), (1000, 0)])
def test_second_value_is_flagged_if_within_size_factor(duplicate_count, expected):
    flags = compute_flags([0] * 1000 + [5] * duplicate_count)
    assert (flags[:1000].sum(), flags[1000:].sum()) == (0, expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("r", 0), ("delta", -0.1), ("delta", 1.1), ("distance_factor", 0.9), ("size_factor", 1)],
)
def test_out_of_range_option_is_rejected(name, value):
    with pytest.raises(ptreedb.Error, match=f"{name} must be"):
        create_table([0, 1, 3]).outliers("cf", **{name: value})


def test_note_and_ptrees_match_result_columns():
    rows = DATASETS["far5"].generate()
    table = create_table(rows)
    result = table.outliers("cf")
    regions, pruned = (
        int(np.nanmax(get_column(result, "region"))) + 1,
        result.ptree(status="pruned").root_count,
    )
    assert result.notes[-1] == (
        f"{regions} regions in 1 cluster; {pruned * 100 // 1005}% of the rows were pruned. "
        "5 rows are flagged as outliers."
    )
    assert (result.ptree(is_outlier=True) & (table["x0"] > 8)).root_count == (rows[:, 0] > 8).sum()
    assert result.ptree(cluster=0).root_count == 1000
    assert create_table([*range(100)]).outliers("cf").notes[-1].endswith("No row is flagged as an outlier.")


def test_column_constant_in_group_is_ignored_there():
    rows = generate_rows("heavy tails", 400, 1)[:, 0]
    table = create_table({"g": [0] * 400 + [1] * 3, "x": [*rows, 1, 2, 3], "y": [0] * 400 + [1, 2, 3]})
    assert np.array_equal(
        get_column(table.outliers("cf", per="g"))[:400], get_column(create_table([*rows]).outliers("cf"))
    )


def test_duplicates_do_not_lower_score_outside_clusters():
    result = create_table([*np.linspace(0, 1, 2000), *[3.0] * 40]).outliers(
        "cf", scale="none", distance_factor=1e6
    )
    assert get_column(result, "status")[-1] == "boundary"
    assert get_column(result)[-1] > get_column(result)[:2000].max()


def test_note_sums_all_groups():
    result = create_table({"g": [0] * 100 + [1] * 101, "x": [*range(100), *range(100), 900]}).outliers(
        "cf", per="g"
    )
    assert [note.partition(" in ")[2] for note in result.notes if "flagged" in note] == [
        "2 clusters; 99% of the rows were pruned. 1 row is flagged as an outlier."
    ]
