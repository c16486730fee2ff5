"""A plan is the SQL text that DuckDB runs, and an input node for each table name in that text.

The initial plan scans whole tables. Each optimizer rule returns an equivalent plan that leaves DuckDB less
work. Plans refer to tables by name and hold no rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.planner.aggregates import Aggregate
from ptreedb.sql.planner.predicates import Condition
from ptreedb.sql.table_functions import TableFunction

ROWID_COLUMN = "#rowid"  # The last column of a plan that carries the rowids of a stored table.


class TopRows(NamedTuple):
    """The first `limit` rows in the order of `column`, with NULL last, and any that tie with the last."""

    column: str
    is_descending: bool
    limit: int

    def __str__(self) -> str:
        return f"top {self.limit} by {self.column}{' DESC' if self.is_descending else ''}"


@dataclass(frozen=True, eq=False)
class Scan:
    """Read `columns` of the rows of a stored table that match `filter`.

    `rowid_column` names an extra column with the rowids. With `is_rowid_hidden`, the rows are instead copied to
    a DuckDB table at the same rowids, because only there does `*` omit `rowid`. With `top`, other matching rows
    may be omitted.
    """

    table: str
    columns: tuple[str, ...]
    filter: Condition | None = None
    rowid_column: str | None = None
    is_rowid_hidden: bool = False
    top: TopRows | None = None


@dataclass(frozen=True, eq=False)
class SourceScan:
    """Read a file or an external database as `Database.load` does.

    `location` and each option may be a Plan that computes the value. `target_schema` is the schema of the table
    that the rows are inserted into.
    """

    location: Any
    options: Mapping[str, Any]
    target_schema: pa.Schema | None = None


@dataclass(frozen=True, eq=False)
class Mask:
    """A filtered and projected view of a stored table, which a table function reads without a copy.

    `columns` pairs each output name with a stored column name. `rows` is a condition, or a plan that returns
    rowids.
    """

    table: str
    columns: tuple[tuple[str, str], ...]
    rows: Condition | Plan


@dataclass(frozen=True, eq=False)
class Projection:
    """Columns computed from a stored table. `plan` returns them and `ROWID_COLUMN`, sorted by rowid."""

    plan: Plan


type TableArgument = str | Mask | Projection | Plan


@dataclass(frozen=True, eq=False)
class TableFunctionScan:
    """Call a ptreedb table function. If `argument` is a Plan, the result's rowids are row positions.

    `table_options` holds the options whose value is a table, such as `reference`. `referenced_names` is a
    superset of the result columns that the query reads, or None for all. With `limit`, only the top rows are
    read.
    """

    function: TableFunction
    argument: TableArgument
    options: Mapping[str, Any]
    table_options: Mapping[str, TableArgument]
    referenced_names: frozenset[str] | None = None
    limit: int | None = None


@dataclass(frozen=True, eq=False)
class AggregateScan:
    """Compute aggregates from root counts: one row per group, with the keys and then the aggregates.

    `region` is a table function call that selects rows in addition to `filter`.
    """

    table: str
    filter: Condition | None
    keys: tuple[str, ...]
    aggregates: tuple[Aggregate, ...]
    region: TableFunctionScan | None = None


@dataclass(frozen=True, eq=False)
class MaterializedCte:
    """A CTE that is evaluated once for all the plans that read it.

    If it only filters and projects the stored `table`, `plan` also returns `ROWID_COLUMN`. An input exposes
    that column only if its name ends with `ROWID_COLUMN`.
    """

    plan: Plan
    table: str | None = None


PlanInput = Scan | SourceScan | TableFunctionScan | AggregateScan | MaterializedCte
type PlanNode = Plan | PlanInput | Mask | Projection


@dataclass(frozen=True, eq=False)
class Plan:
    """A DuckDB query over named inputs.

    With `is_direct`, the rows of the only input are the result and DuckDB is bypassed. `schema` is then the
    schema that DuckDB would return, if it differs from the input's.
    """

    text: TokenizedSql
    inputs: Mapping[str, PlanInput]
    is_direct: bool = False
    schema: pa.Schema | None = None

    def replace_inputs(self, inputs: Mapping[str, PlanInput]) -> Plan:
        return replace(self, inputs={**self.inputs, **inputs})

    def get_source_scans(self) -> dict[str, SourceScan]:
        return {name: input_ for name, input_ in self.inputs.items() if isinstance(input_, SourceScan)}

    def get_table_scans(self) -> dict[str, Scan]:
        return {name: input_ for name, input_ in self.inputs.items() if isinstance(input_, Scan)}

    def get_function_scans(self) -> dict[str, TableFunctionScan]:
        return {name: input_ for name, input_ in self.inputs.items() if isinstance(input_, TableFunctionScan)}
