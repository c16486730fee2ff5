"""The explanation of one row: its values and those of its neighbors, and for a model its cells."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow
from ptreedb.common.messages import format_list

MIN_REPORTED_SHARE = 0.005


class NeighborTable(NamedTuple):
    """`table` holds the row, then its neighbors. Columns: `rowid`, `scaled_distance`, those in `shares`, the rest."""

    table: pa.Table
    shares: Mapping[str, float]  # of the evidence if there are `cells`, and otherwise of the squared distance
    axis_weights: Mapping[str, float]  # how much each column contributes to showing the row in a plot
    in_reference: bool
    neighbor_description: str
    reason: str | None = None
    cells: pa.Table | None = None

    def format_caption(self) -> str:
        """Describe the rows and, unless `cells` has the evidence, each column's share of the distance."""
        location = " in the reference" if self.in_reference else ""
        if len(self.table) == 1:
            return f"Row {self.table['rowid'][0]}. No other row{location} is comparable."
        summary = f"Row {self.table['rowid'][0]}, then {self.neighbor_description}{location}."
        if self.cells is not None:
            return summary
        share_texts = [
            f"{name} {share:.0%}" for name, share in self.shares.items() if share >= MIN_REPORTED_SHARE
        ]
        return (
            f"{summary} Share of the distance: {format_list(share_texts)}."
            if share_texts
            else f"{summary} They are all equal."
        )


def fill_missing_details(cells: pa.Table) -> pa.Table:
    """Return `NeighborTable.cells` for display. Only a NULL in `value` is data, so the others become empty text."""
    for name in ("expected", "expected_range", "predicted_from"):
        texts = text_to_arrow([text or "" for text in cells[name].to_pylist()])
        cells = cells.set_column(cells.column_names.index(name), name, texts)
    return cells
