"""The value that an operator returns to Python, SQL and the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow
from ptreedb.common.identifiers import deduplicate_names


@dataclass(frozen=True)
class OperatorResult:
    table: pa.Table
    notes: Sequence[str] = ()
    key_columns: Sequence[str] = ()
    """The columns that a narrow display retains, in order of priority."""
    counters: Mapping[str, int] = field(default_factory=dict)
    """The work done and pruned, for EXPLAIN ANALYZE."""
    index_name: str | None = None
    """The stored index that was used."""


def get_result_names(names: Sequence[str], added_names: Sequence[str]) -> dict[str, str]:
    """Map a table's column names to their names in a result. One that collides with an added column gets a suffix."""
    unique_names = deduplicate_names(["rowid", *added_names, *names])
    return dict(zip(names, unique_names[len(added_names) + 1 :], strict=True))


def build_result_table(
    rowids: np.ndarray, rows: pa.Table, added_columns: Mapping[str, pa.Array], names: Mapping[str, str]
) -> pa.Table:
    """Return a table of `rowid`, the columns of `rows` renamed by `names`, and `added_columns`."""
    columns = [to_arrow(rowids), *rows.columns, *added_columns.values()]
    return pa.Table.from_arrays(
        columns, ["rowid", *(names[name] for name in rows.column_names), *added_columns]
    )
