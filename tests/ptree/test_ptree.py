"""The pure-1 tree and the P-tree operators, compared with numpy's boolean arrays."""

import operator

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.errors import QueryError
from ptreedb.planes.predicates import filter_comparison
from ptreedb.ptree.plane_format import LEAF_ROWS
from tests.support.columns import build_column, select_rows, store_columns

SIZES = [0, 1, 63, 64, 65, LEAF_ROWS, 3 * LEAF_ROWS + 5]
OPERATORS = [
    (operator.and_, operator.and_),
    (operator.or_, operator.or_),
    (operator.xor, operator.xor),
    (operator.sub, lambda a, b: a & ~b),
]


def generate_mask(random, rows):
    """Return a mask with empty, sparse, child-full, dense and full ranges, to cover every kind of node."""
    densities = random.choice([0, 0, 0.001, 0.5, 0.999, 1, 1], 8)
    return random.random(rows) < densities[np.arange(rows) // random.choice([30_000, LEAF_ROWS])]


def assert_tree_matches(node, mask):
    assert (node.row_count, node.cardinality) == (len(mask), mask.sum())
    if node.is_pure:
        assert (node.children, node.bitmap) == ((), None)
    elif node.children:
        for child, child_mask in zip(
            node.children, np.split(mask, [node.children[0].row_count]), strict=True
        ):
            assert_tree_matches(child, child_mask)
    else:
        assert np.array_equal(node.bitmap.to_array(), np.flatnonzero(mask))


@settings(max_examples=30)
@given(st.sampled_from(SIZES), st.sampled_from([70_000, 1 << 20]), st.booleans(), st.integers(0, 999))
def test_operators_match_numpy_on_programs_and_trees(rows, segment_rows, as_trees, seed):
    random = np.random.default_rng(seed)
    a, b = generate_mask(random, rows), generate_mask(random, rows)
    snapshot = store_columns({"a": a, "b": b}, segment_rows)
    for operation, reference in [*OPERATORS, (lambda p, q: ~p, lambda a, b: ~a)]:
        p, q = (filter_comparison(column, "=", True) for column in snapshot.columns)
        if as_trees:
            assert (p.root.cardinality, q.root.cardinality) == (a.sum(), b.sum())
        actual, expected = operation(p, q), reference(a, b)
        assert actual.root_count == expected.sum()
        assert np.array_equal(actual.to_numpy(), np.flatnonzero(expected))
        assert np.array_equal(actual.to_roaring().to_array(), np.flatnonzero(expected))
        assert_tree_matches(actual.root, expected)


@pytest.mark.parametrize("density", [0.001, 0.5, 1])
@pytest.mark.parametrize("count", [0, 5, 5000])
def test_get_rowids_at_matches_indexing(density, count):
    random = np.random.default_rng(count)
    snapshot, mask = store_columns(np.zeros(150_000), 70_000), random.random(150_000) < density
    rows = snapshot.rows if density == 1 else select_rows(snapshot, mask)
    positions = random.integers(0, mask.sum(), count)
    assert np.array_equal(rows.get_rowids_at(positions), np.flatnonzero(mask)[positions])


def test_repr_shows_the_tree():
    assert repr(filter_comparison(build_column([1, 1, 1, 1, 0, 0, 1, 0]), "=", 1)).splitlines() == [
        "PTree of t: root count 5 of 8 rows",
        "[0, 8) mixed, count 5",
        "├─ [0, 4) pure-1",
        "└─ [4, 8) mixed, count 1",
        "   ├─ [4, 6) pure-0",
        "   └─ [6, 8) mixed, count 1",
        "      ├─ [6, 7) pure-1",
        "      └─ [7, 8) pure-0",
    ]


def test_repr_of_a_large_tree_is_truncated():
    lines = repr(filter_comparison(build_column(np.arange(1_000_000) % 3), "=", 1)).splitlines()
    assert lines[0] == "PTree of t: root count 333,333 of 1,000,000 rows"
    assert len(lines) == 32


@pytest.mark.parametrize("is_materialized", [False, True])
def test_repr_does_not_change_later_programs(is_materialized):
    column = build_column(np.arange(100))
    p, q = filter_comparison(column, ">", 10), filter_comparison(column, "<", 20)
    if is_materialized:
        p.materialize(), q.materialize()

    def list_operation_types():
        return [list(map(type, rows.true_program)) for rows in (p, q, p & q, p | q, ~p)]

    expected = list_operation_types()
    assert "root count 89 " in repr(p)
    assert "root count 20 " in repr(q)
    assert list_operation_types() == expected


def test_condition_built_in_a_long_loop_is_correct():
    column = build_column(pa.array([None, *range(3000)]))
    actual = filter_comparison(column, "=", 0)
    for value in range(2, 2000, 2):
        actual = ~(~actual & filter_comparison(column, "!=", value))
    assert (actual.root_count, (~actual).root_count) == (1000, 2000)


@pytest.mark.parametrize(
    ("misuse", "hint"),
    [
        (lambda p, x: p and p, r"\(a\) & \(b\)"),
        (lambda p, x: p & 1, "in parentheses"),
        (lambda p, x: np.ones(1, bool) | p, "only with another P-tree"),
        (lambda p, x: p & store_columns([1], name="other").rows, "columns of one table"),
        (lambda p, x: p | store_columns([1]).rows, "another table named 't'"),
        (lambda p, x: x.read(store_columns([1], name="other").rows), "columns of one table"),
    ],
)
def test_misuse_raises_an_error_with_a_hint(misuse, hint):
    column = build_column([1])
    with pytest.raises(QueryError, match=hint):
        misuse(filter_comparison(column, ">", 0), column)
