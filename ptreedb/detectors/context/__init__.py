"""The `context` method: how improbable each cell is, given the rest of its row.

Each column has a few tests. A test gives each cell its *odds*, the reciprocal of a tail probability, and
*evidence* is the logarithm of odds. A row's p-value is the harmonic mean of its tests' p-values, which stays
valid, near 0, however the tests depend on each other. Wilson, PNAS 2019, doi:10.1073/pnas.1814092116.

The package works on arrays, in three phases. Results are bit-identical for any row order, batching and threads:

    schema = Schema(columns)
    counts = reduce(merge_counts, (count_rows(schema, batch) for batch in batches))
    rows = reduce(partial(merge_samples, schema, counts), (sample_rows(schema, counts, batch) for batch in batches))
    model = ContextModel(schema, counts, build_sample(schema, counts, rows))
    scores = model.score_rows(batch)  # or model.score_rows(new_values, new_columns)

`compute_cutoff` then flags rows by their p-values, and `model.explain_rows` gives reasons for the requested rows.

| Modules | Job |
| --- | --- |
| `schema`, `sampling` | The input, exact counts and the sample |
| `encoding`, `vocabulary`, `text` | Each column's role; codes and features; statistics of text |
| `numbers`, `formulas`, `effects`, `tails` | The test of a number or time |
| `frequencies`, `pairs` | The tests of categories and NULLs |
| `model`, `attribution`, `flags`, `findings` | From cells to rows: the p-value, the column, the flag and the reason |
| `totals` | Rows that are sums of other rows |

A new kind of evidence is a class with the `CellTest` protocol, which `ContextModel._fit_tests` yields.
"""

from ptreedb.detectors.context.encoding import Role
from ptreedb.detectors.context.findings import Finding, Reason, format_expected, format_reason
from ptreedb.detectors.context.flags import compute_cutoff, compute_reference_cutoff
from ptreedb.detectors.context.model import ContextModel, Scores, fit_model
from ptreedb.detectors.context.sampling import (
    build_sample,
    count_rows,
    merge_counts,
    merge_samples,
    sample_rows,
    summarize_table,
)
from ptreedb.detectors.context.schema import Column, Kind, Schema
from ptreedb.detectors.context.totals import find_total_rows, has_total_label

__all__ = [
    "Column",
    "ContextModel",
    "Finding",
    "Kind",
    "Reason",
    "Role",
    "Schema",
    "Scores",
    "build_sample",
    "compute_cutoff",
    "compute_reference_cutoff",
    "count_rows",
    "find_total_rows",
    "fit_model",
    "format_expected",
    "format_reason",
    "has_total_label",
    "merge_counts",
    "merge_samples",
    "sample_rows",
    "summarize_table",
]
