"""The `evaluate` operator: run several methods on one table, and measure each ranking against a label column.

An unlabeled row is scored, but is not counted in the metrics. A row that a method leaves unscored ranks last, so that
all methods are measured on the same rows.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import get_validity, text_to_arrow, to_arrow, to_numpy
from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import format_list
from ptreedb.common.options import Option, check_options
from ptreedb.detectors.registry import DEFAULT_METHOD, DETECTORS
from ptreedb.errors import Error, QueryError
from ptreedb.operators.labels import Labels, read_labels
from ptreedb.operators.options import EVALUATE_OPTIONS, SHARED_OPTIONS, EvaluateOptions, OutlierOptions
from ptreedb.operators.outliers.in_memory import load_training_set
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.plan import OutlierPlan, OutputSpec
from ptreedb.operators.outliers.planner import IN_MEMORY, MODEL, plan_outliers
from ptreedb.operators.result import OperatorResult
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot

M_ITEM = Option("m", "integer", "", minimum=1)
WARM_UP_ROWS = 200


def evaluate_methods(snapshot: Snapshot, arguments: Mapping[str, Any], workers: ThreadPool) -> OperatorResult:
    """Validate a user's `arguments`, and return one row of metrics for each method and each m."""
    values = check_options(EVALUATE_OPTIONS, arguments)
    shared = OutlierOptions(**{option.name: values.pop(option.name) for option in SHARED_OPTIONS})
    options = EvaluateOptions(**values)
    if options.label is None:
        raise QueryError("evaluate needs label, the column that says which rows are true outliers.")
    label_column = snapshot.get_column(options.label)
    shared = _exclude_label(shared, label_column.name)
    check_method = OutlierOptions.get_options()["method"].check
    requested = list(dict.fromkeys(map(check_method, _split_items(options.methods))))
    if requested and shared.k is not None and not any(map(_has_k, requested)):
        raise QueryError(
            f"None of these methods has the option k. It belongs to {', '.join(filter(_has_k, DETECTORS))}."
        )
    rows = snapshot.rows.resolve_row_filter(shared.where)
    labels = read_labels(label_column, rows, _to_list(options.outlier_values))
    m_values = _parse_m_values(_split_items(options.m), labels)

    runner, metrics, method_notes, errors = _MethodRunner(snapshot, shared, workers), {}, {}, {}
    runner.warm_up(requested or DETECTORS, rows)
    for method in sorted(requested or DETECTORS, key=_shares_search):
        try:
            result, seconds = runner.run_method(method)
        except Error as error:
            if requested:
                raise
            errors[method] = error
            continue
        is_outlier, scores = _sort_by_rank(result.table, labels)
        overall = {**compute_auc_and_average_precision(is_outlier, scores), "seconds": seconds}
        metrics[method] = [{"m": m, **compute_top_metrics(is_outlier, m), **overall} for m in m_values]
        method_notes[method] = result.notes
    if not metrics:
        raise errors[DEFAULT_METHOD]

    methods = [method for method in requested or DETECTORS if method in metrics]
    records = [record for method in methods for record in metrics[method]]
    columns = {name: to_arrow(np.array([record[name] for record in records])) for name in records[0]}
    columns = {"method": text_to_arrow([method for method in methods for _ in m_values]), **columns}
    notes = [
        labels.note,
        *_merge_notes({method: method_notes[method] for method in methods}),
        *(f"Left out {method}: {error}" for method, error in errors.items()),
    ]
    table = pa.Table.from_arrays(list(columns.values()), list(columns))
    return OperatorResult(table, notes, ["method", "m", "found", "roc_auc", "average_precision"])


def compute_top_metrics(is_outlier: np.ndarray, m: int) -> dict[str, float]:
    """Return the hit count, precision, recall and rank power at m. `is_outlier` is in rank order."""
    ranks = np.flatnonzero(is_outlier[:m]) + 1
    hit_count = len(ranks)
    return {
        "found": hit_count,
        "precision": hit_count / m,
        "recall": hit_count / np.count_nonzero(is_outlier),
        "rank_power": hit_count * (hit_count + 1) / (2 * int(ranks.sum())) if hit_count else 0.0,
    }


def compute_auc_and_average_precision(is_outlier: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Return the ROC AUC and the average precision of rows in rank order. Equal `scores` form one threshold."""
    row_counts = np.append(np.flatnonzero(scores[1:] != scores[:-1]) + 1, len(scores))
    hit_counts = np.cumsum(is_outlier)[row_counts - 1]
    recall_steps = np.diff(hit_counts, prepend=0) / hit_counts[-1]
    false_positive_rates = np.append(0, row_counts - hit_counts) / (row_counts[-1] - hit_counts[-1])
    return {
        "roc_auc": float(
            1 - (recall_steps * (false_positive_rates[1:] + false_positive_rates[:-1])).sum() / 2
        ),
        "average_precision": float((recall_steps * hit_counts / row_counts).sum()),
    }


class _MethodRunner:
    """Reports the time that each method would take alone, although the methods with a k share one search."""

    def __init__(self, snapshot: Snapshot, options: OutlierOptions, workers: ThreadPool) -> None:
        self._snapshot, self._options, self._workers = snapshot, options, workers
        self._search_seconds: float | None = None

    def warm_up(self, methods: Iterable[str], rows: PTree) -> None:
        """Run each method on a few rows, so that no timing includes loading or compiling kernels."""
        sample = PTree.from_rowids(rows.layout, rows.to_numpy()[:: rows.root_count // WARM_UP_ROWS + 1])
        options = replace(self._options, k=None, where=sample, per=(), reference=None)
        for method in methods:
            with suppress(Error):
                self._plan_query(replace(options, method=method)).execute(OutputSpec(columns=()))

    def run_method(self, method: str) -> tuple[OperatorResult, float]:
        options = replace(self._options, method=method, k=self._options.k if _has_k(method) else None)
        options.validate_combination()
        shares_search = _shares_search(method)
        if not shares_search or self._search_seconds is None:
            get_index_cache(options.reference or self._snapshot).clear()
        if shares_search and self._search_seconds is None:
            self._search_seconds = self._time_search(options)
        start = time.perf_counter()
        result = self._plan_query(options).execute(OutputSpec(columns=()))
        seconds = time.perf_counter() - start
        return result, seconds + (self._search_seconds or 0.0) if shares_search else seconds

    def _time_search(self, options: OutlierOptions) -> float:
        """Build the index and find the training rows' neighbors, both of which stay cached."""
        start = time.perf_counter()
        training_set = load_training_set(plan := self._plan_query(options))
        if plan.options.reference is None:
            for group_index in training_set.group_indexes:
                index = group_index.index
                index.find_nearest_points(
                    index.self_queries, options.k or group_index.default_k, self._workers
                )
        return time.perf_counter() - start

    def _plan_query(self, options: OutlierOptions) -> OutlierPlan:
        return plan_outliers(self._snapshot, options, self._workers, [IN_MEMORY, MODEL])


def _merge_notes(method_notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each distinct note once, prefixed with its methods unless all have it."""
    methods_by_note = defaultdict(list)
    for method, (summary, *details) in method_notes.items():
        for note in ("Ran" + summary.removeprefix(method), *details):
            methods_by_note[note].append(method)
    return [
        note if len(methods) == len(method_notes) else f"{format_list(methods)}: {note}"
        for note, methods in methods_by_note.items()
    ]


def _has_k(method: str) -> bool:
    return "k" in DETECTORS[method].parameters


def _shares_search(method: str) -> bool:
    return _has_k(method) and not DETECTORS[method].is_model_based


def _exclude_label(options: OutlierOptions, label: str) -> OutlierOptions:
    for option_name, names in (("columns", options.columns or ()), ("per", options.per)):
        if fold_identifier(label) in map(fold_identifier, names):
            raise QueryError(f"A method must not see the label {label!r}. Remove it from {option_name}.")
    return replace(options, exclude=(*options.exclude, label))


def _to_list(argument: Any) -> list[Any]:
    """Convert None, one value or an iterable of values to a list without None."""
    is_collection = isinstance(argument, Iterable) and not isinstance(argument, str)
    return [item for item in (argument if is_collection else [argument]) if item is not None]


def _split_items(argument: Any) -> list[Any]:
    """Like `_to_list`, and split each string at its commas."""
    items: list[Any] = []
    for item in _to_list(argument):
        items += map(str.strip, item.split(",")) if isinstance(item, str) else [item]
    return items


def _parse_m_values(items: list[Any], labels: Labels) -> list[int]:
    m_values = {M_ITEM.check(int(m) if isinstance(m, str) and m.isdecimal() else m) for m in items}
    if max(m_values, default=0) > (row_count := np.count_nonzero(labels.is_labeled)):
        raise QueryError(
            f"m={max(m_values):,} is more than the {row_count:,} rows that have a label. Reduce m."
        )
    return sorted(m_values) or [int(np.count_nonzero(labels.is_outlier))]


def _sort_by_rank(result: pa.Table, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each labeled row is a true outlier, and its score, in rank order."""
    ranks, scores = (result[name].combine_chunks() for name in ("outlier_rank", "outlier_score"))
    validity = get_validity(ranks)
    is_scored = np.ones(len(ranks), bool) if validity is None else validity
    # Unscored true outliers sort last, so that load order cannot turn one into a hit.
    order = np.argsort(np.where(is_scored, to_numpy(ranks, np.int64), len(ranks) + 1 + labels.is_outlier))
    order = order[labels.is_labeled[order]]
    return labels.is_outlier[order], np.where(is_scored, to_numpy(scores, np.float64), -np.inf)[order]
