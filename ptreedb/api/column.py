"""Column: comparisons that return P-trees, and aggregates computed from root counts."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import pyarrow as pa

from ptreedb.errors import QueryError
from ptreedb.planes import PlaneColumn, aggregates, predicates
from ptreedb.ptree import PTree


class Column:
    """A column of a table, obtained with `table["name"]`. Each call reads the table's latest snapshot.

    Comparing it with a value (`== != < <= > >=`) gives the `PTree` of the rows that match. As in SQL, a NULL
    matches nothing, also under `~`. Aggregates skip NULLs, and return None if no value remains.

    Examples
    --------
    >>> import ptreedb
    >>> amount = ptreedb.connect().load("orders", {"amount": [10, 70, None, 90]})["amount"]
    >>> (amount > 60).root_count, (~(amount > 60)).root_count
    (2, 1)
    >>> amount.sum(where=amount > 60)
    160
    """

    __array_ufunc__ = None  # Makes numpy defer `np.float64(60) < column` to `__gt__`.

    def __init__(self, get_column: Callable[[], PlaneColumn]) -> None:
        self._get_column = get_column
        self.name = get_column().name

    @property
    def type(self) -> pa.DataType:
        """The Arrow type of the values."""
        return self._get_column().type

    @property
    def planes(self) -> list[PTree]:
        """For each bit of the column's codes, lowest first, the rows in which it is set."""
        return list(self._get_column().planes)

    @property
    def nulls(self) -> PTree:
        """The rows that are NULL."""
        return self._get_column().nulls

    def __eq__(self, value: object) -> PTree:  # type: ignore[override]
        return self._compare("=", value)

    def __ne__(self, value: object) -> PTree:  # type: ignore[override]
        return self._compare("!=", value)

    def __lt__(self, value: object) -> PTree:
        return self._compare("<", value)

    def __le__(self, value: object) -> PTree:
        return self._compare("<=", value)

    def __gt__(self, value: object) -> PTree:
        return self._compare(">", value)

    def __ge__(self, value: object) -> PTree:
        return self._compare(">=", value)

    def __and__(self, _other: object) -> NoReturn:
        raise QueryError(
            "& and | bind tighter than comparisons. Put each comparison in parentheses: (a > 1) & (b < 2)."
        )

    __rand__ = __or__ = __ror__ = __and__

    def between(self, low: object, high: object) -> PTree:
        """Return the rows with `low <= value <= high`."""
        return predicates.filter_between(self._get_column(), low, high)

    def isin(self, values: Iterable[object]) -> PTree:
        """Return the rows whose value is in `values`."""
        return predicates.filter_in(self._get_column(), values)

    def is_null(self) -> PTree:
        """Return the rows that are NULL."""
        return self.nulls

    def count(self, where: PTree | None = None) -> int:
        """Count the non-NULL values in the rows of `where` (default: all rows)."""
        return self._aggregate("count", where)

    def sum(self, where: PTree | None = None) -> Any:
        """Return the sum over the rows of `where`. It is exact for integers and decimals."""
        return self._aggregate("sum", where)

    def mean(self, where: PTree | None = None) -> Any:
        """Return the mean over the rows of `where`."""
        return self._aggregate("mean", where)

    def std(self, where: PTree | None = None, ddof: int = 1) -> float | None:
        """Return the sample standard deviation, or the population standard deviation with `ddof=0`."""
        return self._aggregate("std", where, ddof)

    def min(self, where: PTree | None = None) -> Any:
        """Return the minimum over the rows of `where`."""
        return self._aggregate("min", where)

    def max(self, where: PTree | None = None) -> Any:
        """Return the maximum over the rows of `where`. NaN is greater than any number."""
        return self._aggregate("max", where)

    def median(self, where: PTree | None = None) -> Any:
        """Return the median over the rows of `where`."""
        return self.quantile(0.5, where)

    def quantile(self, q: float, where: PTree | None = None) -> Any:
        """Return the `q` quantile, linearly interpolated like SQL's `quantile_cont`."""
        return self._aggregate("quantile", where, q)

    def __repr__(self) -> str:
        return f"<Column {self.name!r}: {self.type}>"

    def _compare(self, operator: str, value: object) -> PTree:
        if isinstance(value, Column):
            raise QueryError(
                "A Column can only be compared with a constant. Use db.sql() to compare columns."
            )
        return predicates.filter_comparison(self._get_column(), operator, value)

    def _aggregate(self, function: str, where: PTree | None, parameter: float | None = None) -> Any:
        return aggregates.compute_scalar_aggregate(function, self._get_column(), where, parameter)
