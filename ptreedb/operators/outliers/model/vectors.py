"""Vector columns in `auto`: samples each one, and adds the evidence of `detectors.far_vectors` to scored rows.

In the matrix of the cell tests, a vector column only says whether it has a direction.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ptreedb.detectors import context
from ptreedb.detectors.context import Column, Kind, Schema
from ptreedb.detectors.context.sampling import Counts, DistinctRows, SampleIndex
from ptreedb.detectors.far_vectors import FarVectorModel, VectorScores
from ptreedb.features.feature import FeatureSpec
from ptreedb.features.vectors import normalize_rows, read_vector_column, split_vector_rows
from ptreedb.operators.outliers.model.reader import TableReader
from ptreedb.operators.outliers.model.tasks import Batch, Tables, TaskRunner, split_batches
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.ptree import PTree
from ptreedb.storage import Snapshot

NEAREST_ROW_COUNT = 3


class VectorReader(NamedTuple):
    """Reads a vector column as unit vectors, followed by the group code if there is `per`."""

    feature: FeatureSpec
    groups: TableReader | None
    schema: Schema

    @classmethod
    def from_table_reader(cls, reader: TableReader, column: int, has_groups: bool) -> VectorReader:
        feature = reader.features[column]
        groups = reader.select_column(len(reader.features)) if has_groups else None
        columns = [Column(feature.name, Kind.NUMBER)] * feature.dimension
        return cls(feature, groups, Schema(columns + (groups.columns if groups else [])))

    def read_values(self, snapshot: Snapshot, rowids: np.ndarray) -> np.ndarray:
        """`rowids` are ascending. A vector that has no direction is NaN."""
        values = read_vector_column(self.feature, snapshot, rowids)
        normalize_rows([self.feature], values, snapshot.layout.workers)
        return np.vstack([values, self.groups.take_values(snapshot, rowids)]) if self.groups else values

    def read_batch(self, snapshot: Snapshot, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the rowids and the values of the rows of `batch` that have a direction."""
        rowids = np.concatenate([snapshot.layout.get_rowids(selection) for selection in batch])
        values = self.read_values(snapshot, rowids)
        has_direction = ~np.isnan(values[0])
        return rowids[has_direction], values.compress(has_direction, axis=1)

    def split_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors and the group codes."""
        groups = values[-1] if self.groups else np.zeros(values.shape[1])
        return values[: self.feature.dimension], groups.astype(np.int64)


class VectorTest(NamedTuple):
    """The fitted model of one vector column. Picklable."""

    column: int  # in `TableReader.columns`
    reader: VectorReader  # of the scored table
    model: FarVectorModel
    lookup: SampleIndex
    rowids: np.ndarray  # of each sampled row: the first training row that equals it
    is_complete: bool  # whether the sample has every vector
    group_map: np.ndarray | None = None  # for new rows: the training table's code for each of their groups

    def bind_new_rows(self, reader: TableReader, group_map: np.ndarray | None) -> VectorTest:
        """Return the test for the rows of `reader`, whose table has the training table as its reference."""
        vector_reader = VectorReader.from_table_reader(reader, self.column, group_map is not None)
        return self._replace(
            reader=vector_reader, group_map=np.zeros(1, int) if group_map is None else group_map
        )

    def score_rows(self, snapshot: Snapshot, rowids: np.ndarray) -> VectorScores:
        parts = snapshot.layout.workers.map(
            lambda part: self.model.score_vectors(*self._read_queries(snapshot, part)),
            split_vector_rows(self.reader.feature, rowids),
        )
        return VectorScores(*map(np.concatenate, zip(*parts, strict=True)))

    def find_nearest_rows(
        self, snapshot: Snapshot, rowids: np.ndarray, count: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the `count` nearest sampled rowids, and their cosine distances, for each of the ascending `rowids`."""
        results = []
        for part in split_vector_rows(self.reader.feature, rowids):
            vectors, groups, positions = self._read_queries(snapshot, part)
            for nearest, distances in map(self.model.find_nearest, vectors.T, groups, positions, strict=True):
                results.append((self.rowids[nearest[:count]], distances[:count].copy()))
        return results

    def format_reasons(self, snapshot: Snapshot, rowids: np.ndarray) -> list[str]:
        """Return the reason for each of the ascending `rowids`."""
        name, rows = self.reader.feature.name, "rows" if self.is_complete else "sampled rows"
        return [
            f"{name} far from its nearest {rows}: {', '.join(map(str, nearest.tolist()))}"
            if len(nearest)
            else f"{name} has the same direction as the other {rows}"
            for nearest, _ in self.find_nearest_rows(snapshot, rowids, NEAREST_ROW_COUNT)
        ]

    def _read_queries(self, snapshot: Snapshot, rowids: np.ndarray) -> tuple[np.ndarray, ...]:
        values = self.reader.read_values(snapshot, rowids)
        vectors, groups = self.reader.split_values(values)
        if self.group_map is not None:
            return vectors, self.group_map[groups], np.full(len(rowids), -1)
        return vectors, groups, self.lookup.find_positions(self.reader.schema.hash_rows(values))


def fit_vector_test(
    plan: OutlierPlan, runner: TaskRunner, table_reader: TableReader, column: int, rows: PTree
) -> VectorTest | None:
    """Return None if no group of `rows` has two vectors with a direction."""
    reader = VectorReader.from_table_reader(table_reader, column, bool(plan.options.per))
    schema = reader.schema
    calls = [(reader, batch) for batch in split_batches(rows, len(schema.columns), plan.workers.threads)]
    counts = reduce(context.merge_counts, runner.run_tasks(_count_batch, calls, "Counting", len(calls)))
    if not counts.row_count:
        return None

    def merge_parts(left: _SampledPart, right: _SampledPart) -> _SampledPart:
        hashes, rowids = np.append(left.rows.hashes, right.rows.hashes), np.append(left.rowids, right.rowids)
        return _attach_rowids(context.merge_samples(schema, counts, left.rows, right.rows), hashes, rowids)

    parts = runner.run_tasks(_sample_batch, [(*call, counts) for call in calls], "Sampling", len(calls))
    distinct, rowids = reduce(merge_parts, parts)
    sample = context.build_sample(schema, counts, distinct)
    vectors, groups = reader.split_values(sample.values)
    if np.bincount(groups).max() < 2:
        return None
    model = FarVectorModel(sample._replace(values=vectors), groups, table_reader.group_count, plan.options.k)
    rowids = rowids[distinct.hashes.searchsorted(schema.hash_rows(sample.values))]
    return VectorTest(column, reader, model, sample.lookup, rowids, len(rowids) == counts.row_count)


def find_directionless_rows(snapshot: Snapshot, rows: PTree, reader: TableReader) -> dict[str, PTree]:
    """Return, by reason, the `rows` in which none of the vector columns of `reader` has a direction."""
    feature, has_direction = reader.features[0], []
    for batch in split_batches(rows, len(reader.columns), threads=1):
        flags = reader.read_values(snapshot, batch)[: len(reader.features)]
        has_direction.append((flags == 1).any(axis=0))
    rowids, name = rows.to_numpy()[~np.concatenate(has_direction)], feature.name
    parts = split_vector_rows(feature, rowids)
    is_missing = np.concatenate([read_vector_column(feature, snapshot, part).any(axis=0) for part in parts])
    zeros, missing = (PTree.from_rowids(rows.layout, rowids[mask]) for mask in (~is_missing, is_missing))
    nulls = snapshot.get_column(name).nulls
    reasons = {
        f"{name} is a zero vector, which has no cosine": zeros,
        f"{name} is NULL": missing & nulls,
        f"{name} is not finite": missing - nulls,
    }
    return {reason: each for reason, each in reasons.items() if each.root_count}


class VectorEvidence(NamedTuple):
    """Arrays over rows, for all vector columns together."""

    evidence: np.ndarray  # the logarithm of the mean odds
    ranking: np.ndarray  # asinh of the highest far-row score; -inf if no vector has neighbors
    columns: np.ndarray  # the column with the most evidence


def compute_vector_evidence(
    tests: Sequence[VectorTest], snapshot: Snapshot, rowids: np.ndarray
) -> VectorEvidence:
    scores, odds = np.array([test.score_rows(snapshot, rowids) for test in tests]).transpose(1, 0, 2)
    columns = np.array([test.column for test in tests])[np.lexsort((scores, odds), axis=0)[-1]]
    return VectorEvidence(np.log(sum(odds)) - math.log(len(tests)), np.arcsinh(scores.max(axis=0)), columns)


class _SampledPart(NamedTuple):
    rows: DistinctRows
    rowids: np.ndarray


def _attach_rowids(rows: DistinctRows, hashes: np.ndarray, rowids: np.ndarray) -> _SampledPart:
    """Find the smallest of `rowids` that has the hash of each of `rows`."""
    order = np.lexsort((rowids, hashes))
    return _SampledPart(rows, rowids[order[hashes[order].searchsorted(rows.hashes)]])


def _count_batch(tables: Tables, reader: VectorReader, batch: Batch) -> Counts:
    return context.count_rows(reader.schema, reader.read_batch(tables.training, batch)[1])


def _sample_batch(tables: Tables, reader: VectorReader, batch: Batch, counts: Counts) -> _SampledPart:
    rowids, values = reader.read_batch(tables.training, batch)
    rows = context.sample_rows(reader.schema, counts, values)
    return _attach_rowids(rows, reader.schema.hash_rows(values), rowids)
