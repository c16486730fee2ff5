from collections import Counter

import pyarrow as pa

from tests.sql.differential import describe_difference, find_differences
from tests.sql.differential_writes import find_write_difference


def test_generated_statements_match_duckdb():
    routes = Counter()
    assert list(find_differences(0, routes)) == []
    # The comparison is worth little unless every route is taken.
    answered = [count for route, count in routes.items() if "root counts" in route or "filter" in route]
    assert len(answered) == 4
    assert min(answered) >= 10


def test_generated_writes_match_duckdb(tmp_path):
    counts = Counter()
    assert [find_write_difference(seed, counts, tmp_path / str(seed)) for seed in range(2)] == [None, None]
    assert counts.keys() >= {"INSERT", "UPDATE", "ALTER", "CREATE", "BEGIN", "ROLLBACK"}


def test_comparison_detects_changed_name_type_value_or_order():
    table = pa.table({"a": [1.0, 2.0]})
    assert describe_difference(table, pa.table({"a": [2.0, 1.0]})) is None
    assert describe_difference(table, pa.table({"a": [2.0, 1.0]}), is_ordered=True)
    for other in ({"A": [1.0, 2.0]}, {"a": [1, 2]}, {"a": [1.0, 2.00001]}, {"a": [1.0, None]}, {"a": [1.0]}):
        assert describe_difference(table, pa.table(other))
