"""The checks of a query against its data, which all executors share so that they raise the same errors."""

from collections.abc import Sequence

from ptreedb.common.messages import format_list
from ptreedb.detectors.registry import DETECTORS
from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureSpec
from ptreedb.operators.options import OutlierOptions
from ptreedb.storage import Snapshot

MAX_K = 10_000  # The search and the mini-MST take time quadratic in k for each row.
MISSING_HINT = "Exclude a column with NULLs, or use missing='median'."


def validate_training_rows(options: OutlierOptions, row_count: int) -> None:
    """Check the training table before any column is read."""
    k = None if options.per else options.k
    require_rows(row_count, _describe_training_source(options), k, is_external=options.reference is not None)
    validate_k(options.k)
    if options.reference is not None:
        _require_columns(options.reference, "reference", [*(options.columns or ()), *options.per])


def validate_features(snapshot: Snapshot, options: OutlierOptions, features: Sequence[FeatureSpec]) -> None:
    """Check that the scored table has `features`, and that the method supports them."""
    if options.reference is not None:
        _require_columns(snapshot, "table", [*(feature.name for feature in features), *options.per])
    text_names = [feature.name for feature in features if feature.is_category]
    if text_names and not options.detector.supports_text:
        methods = format_list(other.name for other in DETECTORS.values() if other.supports_text)
        raise QueryError(
            f"{options.method} cannot measure on text, such as {text_names[0]!r}. These can: {methods}."
        )


def validate_complete_rows(
    options: OutlierOptions, row_count: int, has_missing_values: bool, varies: bool
) -> None:
    """Check the complete training rows: `row_count` in the largest group, and whether any group `varies`."""
    require_rows(
        row_count,
        "the largest group has" if options.per else _describe_training_source(options),
        options.k,
        is_external=options.reference is not None,
        is_distinct=options.duplicates == "once",
        has_missing_values=has_missing_values,
    )
    if options.reference is None and not varies:
        if options.per:
            raise QueryError(
                "The rows of each group are all equal, so none is an outlier. Group by fewer columns."
            )
        raise QueryError(f"All complete rows are equal. {MISSING_HINT}")


def validate_k(k: int | None) -> None:
    """Refuse a k for which a search of every row's neighbors would not finish."""
    if k is not None and k > MAX_K:
        methods = format_list(other.name for other in DETECTORS.values() if "k" not in other.parameters)
        raise QueryError(
            f"k={k} exceeds the limit of {MAX_K:,}, because the time for each row is quadratic in k. "
            f"Reduce k, or use a method without it: {methods}."
        )


def describe_source(where: object) -> str:
    """Return the subject and verb with which an error states the number of selected rows."""
    return "the table has" if where is None else "the filter keeps"


def require_rows(
    row_count: int,
    source: str,
    k: int | None,
    *,
    is_external: bool = False,
    is_distinct: bool = False,
    has_missing_values: bool = False,
) -> None:
    """Raise unless there are k neighbors for each query. Only an external query can have all rows as neighbors."""
    max_k = row_count if is_external else row_count - 1
    if max_k >= (k or 1):
        return
    words = [f"{row_count:,}" if row_count else "no"]
    words += ["distinct"] if is_distinct else []
    words += ["complete"] if has_missing_values else []
    actual = f"{source} {' '.join(words)} {'row' if row_count == 1 else 'rows'}"
    hints = [MISSING_HINT] if has_missing_values else []
    if k is None or not row_count:
        raise QueryError(" ".join([f"There is nothing to compare: {actual}.", *hints]))
    hints = ["Reduce k.", *hints] if max_k else hints
    raise QueryError(
        " ".join([f"k={k} needs at least {row_count + k - max_k:,} rows, but {actual}.", *hints])
    )


def _describe_training_source(options: OutlierOptions) -> str:
    return describe_source(options.where) if options.reference is None else "the reference has"


def _require_columns(snapshot: Snapshot, role: str, names: list[str]) -> None:
    for name in names:
        try:
            snapshot.get_column(name)
        except QueryError as error:
            raise QueryError(f"The {role} lacks a column that both tables need. {error}") from None
