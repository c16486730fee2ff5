"""Reads the ground truth of `evaluate` from a label column."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ptreedb.common.arrow import text_to_arrow, to_numpy
from ptreedb.common.messages import format_list
from ptreedb.errors import QueryError
from ptreedb.planes import PlaneColumn
from ptreedb.ptree import PTree


class Labels(NamedTuple):
    is_labeled: np.ndarray  # bool[row_count], in rowid order
    is_outlier: np.ndarray
    note: str


def read_labels(column: PlaneColumn, rows: PTree, outlier_values: Sequence[Any]) -> Labels:
    """Return the labels of `rows`.

    An item of `outlier_values` may be text, such as '2,6,7'. If there is none, the column must have two labels.
    """
    column.require_measurable("labels")
    column.require_sortable("labels")
    labels = column.read(rows)
    is_labeled = pc.invert(pc.is_null(labels, nan_is_null=True))
    distinct, counts = pc.value_counts(labels.filter(is_labeled)).flatten()
    texts, sizes = distinct.cast(pa.string()).to_pylist(), counts.to_pylist()
    if len(distinct) < 2:
        raise QueryError(
            f"Column {column.name!r} has {'one label' if texts else 'no labels'} in these rows. "
            "To compare methods, it must distinguish outliers from other rows."
        )
    by_frequency = sorted(range(len(texts)), key=lambda index: (-sizes[index], texts[index]))
    label_list = format_list(f"{texts[index]!r} ({sizes[index]:,})" for index in by_frequency)

    def find_indices(value: Any) -> list[int]:
        text = str(int(value) if isinstance(value, bool) and not column.is_text else value)
        with suppress(pa.ArrowException):
            if (index := pc.index(distinct, text_to_arrow([text]).cast(distinct.type)[0]).as_py()) >= 0:
                return [index]
        if isinstance(value, float) and value.is_integer():
            return find_indices(int(value))
        if "," in text:
            return [index for part in text.split(",") for index in find_indices(part.strip())]
        raise QueryError(f"No row has the label {value!r} in {column.name!r}. Its labels are {label_list}.")

    outlier_indices = sorted(
        {index for value in outlier_values for index in find_indices(value)}
    ) or _select_default_labels(distinct, sizes)
    if not outlier_indices:
        raise QueryError(
            f"Say with outlier_values which labels in {column.name!r} are outliers: {label_list}."
        )
    if len(outlier_indices) == len(distinct):
        raise QueryError(f"outlier_values has every label in {column.name!r}. Remove the labels of inliers.")
    is_outlier = pc.is_in(
        labels, pa.concat_arrays([distinct[index : index + 1] for index in outlier_indices])
    )
    note = (
        f"True outliers: {sum(sizes[index] for index in outlier_indices):,} of {sum(sizes):,} labeled rows, "
        f"where {column.name} is {format_list(sorted(texts[index] for index in outlier_indices))}."
    )
    return Labels(
        to_numpy(is_labeled.combine_chunks(), bool), to_numpy(is_outlier.combine_chunks(), bool), note
    )


def _select_default_labels(distinct: pa.Array, sizes: list[int]) -> list[int]:
    if len(distinct) != 2:
        return []
    if set(values := distinct.to_pylist()) == {0, 1}:
        return [values.index(1)]
    return [] if sizes[0] == sizes[1] else [sizes.index(min(sizes))]
