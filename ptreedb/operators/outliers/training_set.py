"""The training set: the rows that others are scored against, decoded, grouped, scaled and indexed."""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ptreedb.common.identifiers import fold_identifier
from ptreedb.features import imputation
from ptreedb.features.feature import read_features
from ptreedb.features.grouping import Grouping, concatenate_ranges, sort_by_group
from ptreedb.features.model_selection import select_model_features
from ptreedb.features.scaling import Scaling, format_scaling_notes
from ptreedb.features.selection import FeatureSelection, select_features
from ptreedb.features.vectors import normalize_rows
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.comparison import Sample
from ptreedb.operators.outliers.group_index import FeatureMatrix, GroupIndex, build_group_indexes
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot


@dataclass(frozen=True)
class TrainingSetKey:
    """Everything that a training set depends on, by value.

    The set is built from the key and not from the query's options, so it cannot depend on anything outside the key.
    """

    options: OutlierOptions  # from `to_index_options`
    column_mapping: Hashable  # distinguishes the views of a snapshot
    rows_digest: bytes | None  # None for all rows
    keeps_constants: bool  # Constant columns and groups of equal rows matter to queries from outside the set.
    is_model_based: bool
    models_vectors: bool
    shares_trees: bool  # whether small groups are indexed together, as a forest
    scored_columns: frozenset[str]  # case-folded; empty unless this set is the scored table's reference

    @classmethod
    def from_options(cls, snapshot: Snapshot, training_rows: PTree, options: OutlierOptions) -> Self:
        """Return the key for scoring `snapshot` under `options`."""
        index_options, reference = options.to_index_options(), options.reference
        if reference is not None:  # An excluded column needs to exist in only one of the two tables.
            reference_columns = set(map(fold_identifier, reference.schema.names))
            for name in options.exclude:
                if fold_identifier(name) not in reference_columns:
                    snapshot.get_column(name)  # Raises for an unknown name.
            exclude = tuple(name for name in options.exclude if fold_identifier(name) in reference_columns)
            index_options = replace(index_options, exclude=exclude)
        training_snapshot = reference or snapshot
        is_filtered = training_rows is not training_snapshot.rows
        return cls(
            index_options,
            training_snapshot.column_mapping,
            hashlib.sha256(training_rows.materialize().words).digest() if is_filtered else None,
            keeps_constants=reference is not None,
            is_model_based=options.detector.is_model_based,
            models_vectors=options.detector.is_model_based and options.detector.supports_cosine,
            shares_trees=bool(options.per) and options.detector.supports_shared_tree,
            scored_columns=frozenset(
                () if reference is None else map(fold_identifier, snapshot.schema.names)
            ),
        )

    def names_text_column(self, snapshot: Snapshot) -> bool:
        return any(snapshot.get_column(name).is_text for name in self.options.columns or ())

    def select_features(self, snapshot: Snapshot, rows: PTree) -> FeatureSelection:
        excluded = self.options.exclude + self.options.per
        if self.is_model_based:
            return select_model_features(
                snapshot, rows, self.options.columns, excluded, self.scored_columns, self.models_vectors
            )
        return select_features(
            snapshot,
            rows,
            self.options.columns,
            excluded,
            self.keeps_constants,
            self.scored_columns,
            self.options.metric == "cosine",
        )


class TrainingSet:
    """Complete rows are in `group_indexes`, and the others in `incomplete`. A position is an index into `rows`."""

    # These are set if a stored index has pruned rows, so that they cannot be derived from the remaining ones.
    sample: Sample | None = None
    pruned_incomplete_count = 0

    def __init__(
        self,
        snapshot: Snapshot,
        rows: PTree,
        key: TrainingSetKey,
        selection: FeatureSelection,
        workers: ThreadPool,
        scaling: Scaling | None = None,
    ) -> None:
        options, features = key.options, selection.features
        self.selection, self.grouping = selection, Grouping(snapshot, rows, options.per)
        matrix = FeatureMatrix(read_features(features, snapshot, rows, workers), self.grouping.groups, None)

        self._fill_values = None
        if options.missing == "median":
            self._fill_values = imputation.compute_fill_values(
                features, matrix.values, matrix.groups, self.grouping.group_count
            )
            imputation.fill_missing(matrix.values, matrix.groups, self._fill_values)
        self._is_cosine = options.metric == "cosine"
        if self._is_cosine:
            normalize_rows(features, matrix.values, workers)
        is_incomplete = np.zeros(0, bool)
        if selection.has_missing_values or self._is_cosine:
            is_incomplete = imputation.mark_incomplete_rows(matrix.values)
        self.incomplete = matrix.select_rows(np.flatnonzero(is_incomplete), workers)
        if is_incomplete.any():
            matrix = matrix.select_rows(np.flatnonzero(~is_incomplete), workers)

        self.group_sizes, self.group_indexes = build_group_indexes(
            features,
            matrix,
            self.incomplete,
            self.grouping.group_count,
            options,
            workers,
            keeps_constants=key.keeps_constants,
            shares_trees=key.shares_trees,
            known_scaling=scaling,
        )
        scalings = [group_index.scaling for group_index in self.group_indexes]
        self.notes = selection.notes + format_scaling_notes(features, scalings)

    def read_rows(self, snapshot: Snapshot, rows: PTree, workers: ThreadPool) -> FeatureMatrix:
        """Decode, group and impute `rows` of any table in the same way as the training rows."""
        values = read_features(self.selection.features, snapshot, rows, workers)
        groups = self.grouping.find_groups(snapshot, rows)
        if self._fill_values is not None:
            imputation.fill_missing(values, groups, self._fill_values)
        if self._is_cosine:
            normalize_rows(self.selection.features, values, workers)
        return FeatureMatrix(values, groups, None)

    def split_by_group(
        self, rows: FeatureMatrix, workers: ThreadPool
    ) -> Iterator[tuple[GroupIndex, FeatureMatrix]]:
        """Yield each group index with those of `rows` that are in its groups, renumbered as in its tree."""
        order, offsets = sort_by_group(rows.groups, self.grouping.group_count + 1)
        for group_index in self.group_indexes:
            starts, stops = offsets[group_index.groups], offsets[group_index.groups + 1]
            subset = rows.select_rows(order[concatenate_ranges(starts, stops)], workers)
            yield group_index, subset._replace(groups=np.repeat(np.arange(len(starts)), stops - starts))
