"""StatementResult: what the SQL layer returns. The API layer wraps it in a `Result`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow
from ptreedb.sql.table_functions import FunctionCall


@dataclass
class StatementResult:
    """The rows of a statement. `outliers_call` is set if the statement called `outliers` exactly once."""

    table: pa.Table
    notes: list[str] = field(default_factory=list)
    key_columns: list[str] = field(default_factory=list)
    outliers_call: FunctionCall | None = None
    written_row_count: int | None = None


def build_empty_result(notes: Iterable[str] = ()) -> StatementResult:
    """Return the result of a statement that returns no rows."""
    return StatementResult(pa.Table.from_arrays([], []), list(notes))


def build_count_result(row_count: int, notes: Iterable[str]) -> StatementResult:
    """Return the result of a statement that wrote `row_count` rows."""
    return StatementResult(
        pa.Table.from_arrays([to_arrow(np.array([row_count], np.int64))], ["Count"]),
        list(notes),
        written_row_count=row_count,
    )
