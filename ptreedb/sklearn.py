"""ptreedb's detectors as a scikit-learn estimator."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from ptreedb.api.database import connect
from ptreedb.api.table import Table
from ptreedb.common.messages import make_missing_extra_error
from ptreedb.common.options import Option
from ptreedb.detectors.context.flags import MAX_FLAGGED_FRACTION
from ptreedb.detectors.registry import DEFAULT_METHOD
from ptreedb.errors import QueryError
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.plan import OutputSpec
from ptreedb.operators.outliers.planner import plan_outliers
from ptreedb.operators.result import OperatorResult
from ptreedb.output.formatting import is_number
from ptreedb.runtime.threads import get_core_count

try:
    from sklearn.base import BaseEstimator, OutlierMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:
    raise make_missing_extra_error("scikit-learn", "sklearn") from None

CONTAMINATION = Option(
    "contamination", "number", "The share of outliers.", 0.1, exclusive_minimum=0, maximum=0.5
)
UNSUPPORTED_OPTIONS: tuple[str, ...] = (
    "top",
    "top_per",
    "threshold",
    "where",
    "per",
    "reference",
    "reference_table",
)
UNSUPPORTED_OPTIONS += ("flagged_only", "time_column")
NULL_KEY = -1  # As a float, these bits are a NaN.


class ParameterError(QueryError, ValueError):
    """A QueryError that is also the ValueError that scikit-learn expects from `fit`."""


class OutlierDetector(OutlierMixin, BaseEstimator):
    """Find outliers among the training rows, or among new rows, with any of ptreedb's methods.

    A new row is scored against the training rows, so its score is the same in any batch. A training row keeps
    the score that it had in `fit`, where it was not its own neighbor. So `fit_predict(X)` equals
    `fit(X).predict(X)`, and there is no `novelty` switch. NaN is a missing value. A data frame may have text
    and date columns.

    Parameters
    ----------
    method : str, default="auto"
    k : int, optional
        Neighbors of each row. The default depends on the method and on the number of rows.
    scale : {"auto", "standard", "robust", "minmax", "none"}, default="auto"
    contamination : float or "auto", default=0.1
        The fraction of the training rows to label as outliers, above 0 and at most 0.5. With "auto", the methods
        `auto` and `context` label the rows that they flag, and `score_samples` is the log of the p-value.
    options : dict, optional
        Further options of `Table.outliers`, such as `{"false_discovery_rate": 0.01}`.
    threads : int, optional
        By default one for each core. As with `n_jobs`, -1 is every core and -2 is all but one.

    Attributes
    ----------
    outlier_scores_ : ndarray of shape (n_samples,)
        The training rows' scores as ptreedb gives them: higher is more outlying, and NaN is unscored.
    offset_ : float
        `decision_function` is `score_samples` minus this.
    notes_ : list of str
        What `fit` chose or left out, such as the columns that it used.
    n_features_in_ : int
    feature_names_in_ : ndarray of str

    Examples
    --------
    >>> from ptreedb.sklearn import OutlierDetector
    >>> detector = OutlierDetector("knn", k=2, contamination=0.2)
    >>> detector.fit_predict([[0], [1], [3], [7], [50]]).tolist()
    [1, 1, 1, 1, -1]
    >>> detector.predict([[2], [-40]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        method: str = DEFAULT_METHOD,
        *,
        k: int | None = None,
        scale: str = "auto",
        contamination: float | Literal["auto"] = 0.1,
        options: Mapping[str, Any] | None = None,
        threads: int | None = None,
    ) -> None:
        self.method, self.k, self.scale = method, k, scale
        self.contamination, self.options, self.threads = contamination, options, threads

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Keep and score the rows of X, of shape (n_samples, n_features). y is ignored."""
        uses_flag = isinstance(self.contamination, str) and self.contamination == "auto"
        try:
            options = self._parse_options(uses_flag)
            contamination = None if uses_flag else CONTAMINATION.check(self.contamination)
            table = self._load_rows(X, reset=True)
            self._training = training = _TrainingSet(table, options, self._resolve_thread_count(), uses_flag)
        except QueryError as error:
            raise ParameterError(str(error)) from None
        self.outlier_scores_, self.notes_ = training.outlier_scores, training.notes
        if contamination is None:
            self.offset_ = training.compute_flag_offset()
        else:
            self.offset_ = float(np.nanpercentile(training.scores, 100 * contamination))
        return self

    def fit_predict(self, X: ArrayLike, y: object = None) -> np.ndarray:
        """Fit, and return -1 for each outlier among the rows of X and 1 for the others."""
        return _to_labels(self.fit(X)._training.scores - self.offset_)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return each row's negated outlier score, or its log p-value: lower is more outlying."""
        check_is_fitted(self, "offset_")
        return self._training.score_rows(self._load_rows(X, reset=False))

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return `score_samples`, shifted so that outliers are negative."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return -1 for each outlier and 1 for every other row, including unscored rows."""
        return _to_labels(self.decision_function(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _parse_options(self, uses_flag: bool) -> OutlierOptions:
        arguments = {"method": self.method, "k": self.k, "scale": self.scale, **(self.options or {})}
        if unsupported := [name for name in UNSUPPORTED_OPTIONS if name in arguments]:
            raise QueryError(f"OutlierDetector does not support the option {unsupported[0]}. Remove it.")
        options = OutlierOptions.parse(arguments)
        # In a time series, a score would depend on the other rows of the batch.
        if options.detector.is_model_based:
            return OutlierOptions.parse(arguments | {"time_column": False})
        if uses_flag:
            raise QueryError(
                f"contamination='auto' needs p-values, which {options.method} lacks. "
                "Pass a fraction, or use the method auto."
            )
        return options

    def _resolve_thread_count(self) -> int | None:
        if isinstance(self.threads, int | np.integer) and self.threads < 0:
            return max(get_core_count() + 1 + self.threads, 1)
        return self.threads

    def _load_rows(self, X: ArrayLike, reset: bool) -> Table:
        """Return a copy of X. A frame keeps the types of its columns, and any other input is converted to floats."""
        has_names = hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)
        if has_names and (reset or hasattr(self, "feature_names_in_")):
            frame = validate_data(self, X, reset=reset, skip_check_array=True)
            columns = {name: frame[name] for name in self.feature_names_in_}
        else:
            rows = validate_data(
                self,
                X,
                reset=reset,
                dtype=np.float64,
                ensure_all_finite="allow-nan",
                ensure_min_samples=1 + reset,
            )
            names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(rows.shape[1])])
            columns = dict(zip(names, rows.T, strict=True))
        return _load_table(columns, self._resolve_thread_count())


class _TrainingSet:
    """The training rows and their results. The table and the lookup keys are cached and not pickled."""

    def __init__(self, table: Table, options: OutlierOptions, threads: int | None, uses_flag: bool) -> None:
        self._table, self.rows = table, pa.table(table)
        self.options, self.threads, self.uses_flag = options, threads, uses_flag
        result = _find_outliers(table, options)
        self.outlier_scores, self.notes = result.table["outlier_score"].to_numpy(), result.notes
        self.scores = self._get_scores(result.table)
        self.flagged_count = pc.sum(result.table["is_outlier"]).as_py() if uses_flag else 0

    def compute_flag_offset(self) -> float:
        """Return the log of the largest p-value at which one more row would be flagged among the training rows."""
        fraction = (self.flagged_count + 1) / (np.count_nonzero(~np.isnan(self.scores)) + 1)
        return math.log(self.options.false_discovery_rate * min(fraction, MAX_FLAGGED_FRACTION))

    def score_rows(self, table: Table) -> np.ndarray:
        (order, training_keys), keys = self._sorted_keys, _to_row_keys(pa.table(table))
        indices = np.searchsorted(training_keys, keys).clip(max=len(training_keys) - 1)
        scores = self.scores[order[indices]]
        if (is_new := training_keys[indices] != keys).any():
            options = replace(self.options, reference=self._table._snapshot())
            scores[is_new] = self._get_scores(_find_outliers(table, options).table)[is_new]
        return scores

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _table(self) -> Table:
        return _load_table(self.rows, self.threads)

    @cached_property
    def _sorted_keys(self) -> tuple[np.ndarray, np.ndarray]:
        keys = _to_row_keys(self.rows)
        order = np.argsort(keys)
        return order, keys[order]

    def _get_scores(self, result: pa.Table) -> np.ndarray:
        """Return the values of `score_samples`."""
        if self.uses_flag:
            return np.log(np.maximum(result["p_value"].to_numpy(), np.finfo(float).tiny))
        return -result["outlier_score"].to_numpy()


def _load_table(source: Any, threads: int | None) -> Table:
    return connect(threads=threads).load("X", source)


def _find_outliers(table: Table, options: OutlierOptions) -> OperatorResult:
    plan = plan_outliers(table._snapshot(), options, table._store.workers)
    return replace(plan, tests_whole_batch=False).execute(OutputSpec(columns=[], includes_why=False))


def _to_row_keys(rows: pa.Table) -> np.ndarray:
    """Return a key for each row. Equal rows have equal keys, also if their columns have different numeric types."""
    keys = np.column_stack([_to_cell_keys(column.combine_chunks()) for column in rows.columns])
    return keys.view(f"V{keys.shape[1] * keys.itemsize}").ravel()


def _to_cell_keys(values: pa.Array) -> np.ndarray:
    if is_number(values.type) or pa.types.is_boolean(values.type):
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        numbers = numbers + 0.0  # -0.0 becomes 0.0.
        return np.where(np.isnan(numbers), NULL_KEY, numbers.view(np.int64))
    if pa.types.is_nested(values.type):
        entries, codes = values, np.arange(len(values))
    else:
        encoded = values.dictionary_encode(null_encoding="encode")
        entries, codes = encoded.dictionary, encoded.indices.to_numpy()
    hashes = [NULL_KEY if entry is None else hash(str(entry)) for entry in entries.to_pylist()]
    return np.array(hashes, np.int64)[codes]


def _to_labels(decisions: np.ndarray) -> np.ndarray:
    return np.where(decisions < 0, -1, 1)
