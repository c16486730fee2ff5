"""The interface of a cell test, what a test says about one cell, and that as text."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from ptreedb.detectors.context.encoding import Rows
from ptreedb.detectors.context.schema import Column

type Value = float | str | None  # A number, time or boolean as in the input matrix; text; or NULL.
type ValueFormatter = Callable[[int, float], str]  # Takes a column index and a value that is not text.

MAX_TEXT_LENGTH = 60


class Reason(Enum):
    RANGE = auto()  # A number is compared with its expected range.
    RARE_VALUE = auto()
    SPELLING = auto()
    PATTERN = auto()
    COMBINATION = auto()  # A category is improbable in its group.
    NULL = auto()  # A NULL where a value is expected.
    NOT_NULL = auto()
    FAR_ROW = auto()  # The row is far from its neighbors, most of all in this column.
    FAR_GROUP = auto()  # The row and its neighbors are far from the other rows, most of all in this column.


class Finding(NamedTuple):
    """One cell beside its context."""

    column: int
    reason: Reason
    value: Value
    expected: Value = None
    low: float | None = None  # For RANGE, about 99% of valid values are in [low, high].
    high: float | None = None
    inputs: tuple[int, ...] = ()  # The columns whose values predict the cell.
    groups: tuple[tuple[int, Value], ...] = ()  # The row's categories that predict it, as (column, value).
    row_count: int | None = None  # The reference's rows with this value.
    example: str | None = None  # For PATTERN, a value with the most frequent pattern.
    evidence: float = 0.0  # -log(tail probability) of the cell.


class CellTest(Protocol):
    """A test of the cells of one column. A row's result must not depend on the other rows of `rows`."""

    column: int
    weight: float  # How many hypotheses it counts as, in the correction for multiple tests.

    def compute_odds(self, rows: Rows) -> np.ndarray:
        """Return float64[n]: the reciprocal of each cell's tail probability."""

    def repair_cells(self, rows: Rows, span: slice) -> np.ndarray | float:
        """Replace the cells in `span` by their expected values, if any. Return -log of the confidence in each."""

    def explain_cells(self, rows: Rows) -> list[Finding]:
        """Return a finding for each row."""


def format_expected(finding: Finding, format_value: ValueFormatter) -> str | None:
    """Return the text of `expected_value`."""
    expected = finding.expected
    return (
        expected if expected is None or isinstance(expected, str) else format_value(finding.column, expected)
    )


def format_reason(finding: Finding, columns: Sequence[Column], format_value: ValueFormatter) -> str:
    """Return the text of `why`, which starts with the column's name."""

    def format_cell(value: Value, column: int = finding.column) -> str:
        if isinstance(value, str):
            return f"'{value}'" if len(value) <= MAX_TEXT_LENGTH else f"'{value[:MAX_TEXT_LENGTH]}...'"
        return columns[column].null_text if value is None else format_value(column, value)

    expected = format_cell(finding.expected)
    if finding.low is not None and (low := format_cell(finding.low)) != (high := format_cell(finding.high)):
        expected = f"{low} to {high}"
    match finding.reason:
        case Reason.RARE_VALUE:
            detail = (
                f"in {finding.row_count:,} row{'s' * (finding.row_count != 1)}"
                if finding.row_count
                else "never seen before"
            )
            if finding.expected is not None:
                detail += f", expected {expected}"
        case Reason.SPELLING:
            detail = f"probably a misspelling of {expected}"
        case Reason.PATTERN:
            detail = f"expected a format like {format_cell(finding.example)}"
        case Reason.COMBINATION if finding.expected is None:
            detail = "rare"
        case Reason.NULL:
            detail = "expected a value"
        case Reason.FAR_ROW:
            detail = f"the nearest rows have {expected}"
        case Reason.FAR_GROUP:
            detail = f"most rows have {expected}"
        case _:
            detail = f"expected {expected}"
    if finding.groups:
        cells = (f"{columns[column].name} {format_cell(value, column)}" for column, value in finding.groups)
        detail += f" for {' and '.join(cells)}"
    if finding.inputs:
        detail += f" (from {', '.join(columns[column].name for column in finding.inputs)})"
    return f"{columns[finding.column].name} {format_cell(finding.value)}, {detail}"


def get_value(rows: Rows, column: int, row: int) -> Value:
    if rows.codes[column, row] == 0:
        return None
    value = float(rows.values[column, row])
    return rows.text[column].dictionary[int(value)].as_py() if column in rows.text else value
