"""Optimizer rules. Each maps a plan to an equivalent plan, and leaves to DuckDB what it cannot prove equivalent."""

from ptreedb.sql.optimizer.aggregate_pushdown import push_down_aggregates
from ptreedb.sql.optimizer.expose_rowid import expose_rowid
from ptreedb.sql.optimizer.filter_pushdown import push_down_filters
from ptreedb.sql.optimizer.limit_pushdown import push_down_limit
from ptreedb.sql.optimizer.projection_pushdown import push_down_projections
from ptreedb.sql.optimizer.subquery_merging import merge_subqueries

RULES = (
    merge_subqueries,
    push_down_aggregates,
    push_down_filters,
    push_down_projections,
    push_down_limit,
    expose_rowid,
)
