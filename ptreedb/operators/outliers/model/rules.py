"""Findings that need no model. Each rule flags a set of rows with one reason."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ptreedb.common.arrow import get_validity, to_numpy
from ptreedb.common.identifiers import find_unparsed_columns, fold_identifier
from ptreedb.common.messages import truncate_text
from ptreedb.detectors.context import Kind, Role
from ptreedb.detectors.context.findings import MAX_TEXT_LENGTH
from ptreedb.operators.outliers.model.fitting import FittedModel
from ptreedb.operators.outliers.model.reader import TableReader
from ptreedb.operators.outliers.model.series import SeriesSpec
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.ptree import PTree
from ptreedb.storage import Snapshot

MAX_UNPARSED_REPEATS, MAX_UNPARSED_FRACTION = 3, 0.01
MIN_CONSTANT_BATCH_ROWS, MAX_CONSTANT_BATCH_ROWS = 8, 1 << 17
MIN_MULTIPLICITY_RATIO = 3
MAX_SINGLETON_FRACTION, MIN_ROWS_PER_CATEGORY = 2e-4, 30


class Rule(NamedTuple):
    rowids: np.ndarray  # ascending
    column: str
    format_reason: Callable[[int], str]  # takes a rowid


def find_rules(plan: OutlierPlan, fitted: FittedModel, rows: PTree, reader: TableReader) -> list[Rule]:
    """Return the rules that apply to some of the scored `rows`. A later one takes precedence."""
    rules: list[Rule] = []
    if plan.options.reference is not None:
        if fitted.series is None and plan.tests_whole_batch:
            rules += _find_constant_columns(plan.snapshot, fitted, rows, reader)
        rules += _find_unknown_categories(plan, fitted, rows, reader)
    if fitted.series:
        rules += _find_missing_times(plan.snapshot, fitted.series, rows)
    rules += _find_unparsed_cells(plan, rows)
    return [rule for rule in rules if len(rule.rowids)]


def map_categories(reader: TableReader, fitted: FittedModel, index: int) -> np.ndarray:
    """Return the training table's code for each entry of the dictionary of column `index`, or -1 if it has none."""
    codes = pc.index_in(reader.columns[index].dictionary, fitted.reader.columns[index].dictionary)
    is_known = get_validity(codes)
    return (
        to_numpy(codes, np.int32) if is_known is None else np.where(is_known, to_numpy(codes, np.int32), -1)
    )


def _find_unknown_categories(
    plan: OutlierPlan, fitted: FittedModel, rows: PTree, reader: TableReader
) -> Iterator[Rule]:
    """Find the groups that the reference lacks, and likewise the categories of a column with a closed set of values."""
    for index, counts in fitted.counts.entry_counts.items():
        is_group, seen_counts = reader.columns[index].kind is Kind.GROUP, counts[counts > 0]
        # By Good and Turing, a new value is about as likely as the fraction of rows whose value occurs once.
        is_closed = np.count_nonzero(seen_counts == 1) <= MAX_SINGLETON_FRACTION * seen_counts.sum()
        if not is_group and not (is_closed and seen_counts.sum() >= MIN_ROWS_PER_CATEGORY * len(seen_counts)):
            continue
        is_unknown = np.append(np.append(counts, 0)[map_categories(reader, fitted, index)] == 0, False)
        if not is_unknown.any():
            continue
        column_reader = reader.select_column(index)
        codes = column_reader.read_values(plan.snapshot, rows.selections)[0]
        rowids = rows.to_numpy()[is_unknown[np.nan_to_num(codes, nan=-1).astype(np.int64)]]
        is_label = not is_group and not pa.types.is_string(reader.features[index].type)
        is_batch_id = is_label and len(rowids) == rows.root_count and plan.tests_whole_batch
        if not is_batch_id:
            name = plan.options.per[0] if is_group else reader.columns[index].name
            yield Rule(rowids, name, partial(_describe_unknown_category, plan.snapshot, column_reader))


def _describe_unknown_category(snapshot: Snapshot, reader: TableReader, rowid: int) -> str:
    (name, kind, dictionary, _), code = (
        reader.columns[0],
        reader.take_values(snapshot, np.array([rowid]))[0, 0],
    )
    assert dictionary is not None
    text = truncate_text(dictionary[int(code)].as_py(), MAX_TEXT_LENGTH)
    return f"{name} '{text}', a {'group' if kind is Kind.GROUP else 'category'} that the reference lacks"


def _find_constant_columns(
    snapshot: Snapshot, fitted: FittedModel, rows: PTree, reader: TableReader
) -> Iterator[Rule]:
    """Without a time column, a stuck sensor shows as one value in every new row."""
    if not MIN_CONSTANT_BATCH_ROWS <= rows.root_count <= MAX_CONSTANT_BATCH_ROWS:
        return
    indexes = [
        index
        for index, column in enumerate(reader.columns)
        if column.kind is Kind.NUMBER
        and fitted.model.roles[index] is Role.MEASURE
        and rows.root_count > MIN_MULTIPLICITY_RATIO * fitted.max_multiplicities[index]
    ]
    features = [reader.features[index] for index in indexes]
    all_values = TableReader(snapshot, rows, features).read_values(snapshot, rows.selections)
    for index, feature, values in reversed(list(zip(indexes, features, all_values, strict=True))):
        if (values == values[0]).all():
            value = reader.format_value(index, values[0])
            reason = f"{feature.name} {value}, the same in all {len(values):,} rows, unlike in the reference"
            yield Rule(rows.to_numpy(), feature.name, partial(_get_fixed_reason, reason))


def _find_missing_times(snapshot: Snapshot, series: SeriesSpec, rows: PTree) -> Iterator[Rule]:
    for feature in series.time_features:
        reason = f"{feature.name} NULL, expected a time"
        rowids = (snapshot.get_column(feature.name).nulls & rows).to_numpy()
        yield Rule(rowids, feature.name, partial(_get_fixed_reason, reason))


def _get_fixed_reason(reason: str, rowid: int) -> str:
    return reason


def _find_unparsed_cells(plan: OutlierPlan, rows: PTree) -> Iterator[Rule]:
    """A frequent text, such as `<0.05`, is a convention of the table and not a finding."""
    snapshot, selected = plan.snapshot, {fold_identifier(feature.name) for feature in plan.features}
    for name, text_name in find_unparsed_columns(snapshot.schema).items():
        column, text_column = snapshot.get_column(name), snapshot.get_column(text_name)
        unparsed = text_column.exclude_nulls(column.nulls & rows)
        if fold_identifier(name) not in selected or not unparsed.root_count:
            continue
        codes = to_numpy(text_column.read(unparsed).combine_chunks().dictionary_encode().indices, np.int32)
        is_rare = np.bincount(codes)[codes] <= max(
            MAX_UNPARSED_REPEATS, MAX_UNPARSED_FRACTION * rows.root_count
        )

        def format_reason(rowid: int, name: str = name, text_name: str = text_name) -> str:
            text = truncate_text(snapshot.take(np.array([rowid]), [text_name])[0][0].as_py(), MAX_TEXT_LENGTH)
            return f"{name} '{text}' is not {_describe_type(snapshot.get_column(name).type)} like the others"

        yield Rule(unparsed.to_numpy()[is_rare], name, format_reason)


def _describe_type(stored_type: pa.DataType) -> str:
    if pa.types.is_boolean(stored_type):
        return "a boolean"
    if pa.types.is_date(stored_type):
        return "a date"
    return "a time" if pa.types.is_temporal(stored_type) else "a number"
