"""Converts the records of a partitioned run to the result of `outliers`."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import map_table, text_to_arrow, to_arrow
from ptreedb.operators.outliers.output import build_ranked_result, build_result
from ptreedb.operators.outliers.partitioned.partitioner import get_unscored_file_name
from ptreedb.operators.outliers.partitioned.scan import ScanRange
from ptreedb.operators.outliers.partitioned.scoring import DETECTOR_PREFIX
from ptreedb.operators.outliers.partitioned.shuffle import Shuffle, receive_records
from ptreedb.operators.outliers.partitioned.spill import Arrays
from ptreedb.operators.outliers.partitioned.training_set import PartitionedTrainingSet
from ptreedb.operators.outliers.plan import OutlierPlan, OutputSpec
from ptreedb.operators.outliers.reasons import Reasons
from ptreedb.operators.result import OperatorResult
from ptreedb.runtime.progress import Progress

BATCH_ROWS = 1 << 18


def build_rank_order(
    plan: OutlierPlan, output: OutputSpec, records: Arrays, reasons: Reasons | None
) -> OperatorResult:
    rowids, scores = records["keys"][-1].astype(np.int64), to_arrow(-records["keys"][0])
    return build_ranked_result(plan, output, rowids, scores, reasons, _get_detector_columns(records))


def build_load_order(
    plan: OutlierPlan,
    output: OutputSpec,
    training_set: PartitionedTrainingSet,
    ranks: Shuffle,
    empty_records: Arrays,
) -> OperatorResult:
    """Return all rows. The table is memory-mapped from an unlinked file, which is freed with the table."""
    reader, scan_ranges = training_set.reader, training_set.scan_ranges

    def build_batch(
        rowids: np.ndarray, records: Arrays, entries: pa.Array, unscored: pa.Array
    ) -> OperatorResult:
        batch_ranks, scores = (to_arrow(records[key]).take(entries) for key in ("rank", "score"))
        columns = {name: values.take(entries) for name, values in _get_detector_columns(records).items()}
        rows = plan.snapshot.take(rowids, output.columns)
        return build_result(plan, rowids, rows, batch_ranks, scores, {"unscored": unscored, **columns})

    empty = build_batch(
        np.empty(0, np.int64), empty_records, pa.nulls(0, pa.int64()), pa.nulls(0, pa.string())
    )
    with closing(Progress()) as progress, tempfile.TemporaryFile(dir=reader.spill.path.parent) as file:
        with pa.ipc.new_file(file, empty.table.schema) as writer:
            for number, scan_range in enumerate(scan_ranges):
                progress.update("Writing", number, len(scan_ranges))
                records = receive_records(reader.spill, ranks.get_slices(number)) or empty_records
                ranks.mark_received(number)
                for rowids, entries, unscored in _generate_batches(
                    training_set, scan_range, records["rowid"]
                ):
                    writer.write_table(build_batch(rowids, records, entries, unscored).table)
                plan.snapshot.release_pages(reader.read_selection(scan_range).segment)
        file.flush()
        return replace(empty, table=map_table(file))


def _generate_batches(
    training_set: PartitionedTrainingSet, scan_range: ScanRange, scored_rowids: np.ndarray
) -> Iterator[tuple[np.ndarray, pa.Array, pa.Array]]:
    """Yield rowids, their indices in `scored_rowids`, and `unscored`. Rows that the detector filtered are omitted."""
    reader, external = training_set.reader, training_set.external_queries.get(scan_range)
    rowids, entries = reader.read_rowids(scan_range), np.full(scan_range.row_count, -1)
    order = np.argsort(scored_rowids)
    entries[np.searchsorted(rowids, scored_rowids[order])] = order
    reasons = [reason.text for reason in external.unscored_counts] if external else []
    codes = (
        reader.spill.read(get_unscored_file_name(scan_range))["codes"]
        if reasons
        else np.zeros(len(rowids), np.int32)
    )
    retained, texts = np.flatnonzero((entries >= 0) | (codes > 0)), text_to_arrow(["", *reasons])
    for start in range(0, len(retained), BATCH_ROWS):
        batch = retained[start : start + BATCH_ROWS]
        unscored = texts.take(to_arrow(codes[batch], codes[batch] > 0))
        yield rowids[batch], to_arrow(entries[batch], entries[batch] >= 0), unscored


def _get_detector_columns(records: Arrays) -> dict[str, pa.Array]:
    return {
        key.removeprefix(DETECTOR_PREFIX): to_arrow(values)
        for key, values in records.items()
        if key.startswith(DETECTOR_PREFIX)
    }
