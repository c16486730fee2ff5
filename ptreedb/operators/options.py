"""The options of each operator, as frozen dataclasses.

A field is the only declaration of an option. Validation, command-line flags, SQL arguments, docstrings and the index
cache key are derived from it. This module imports nothing heavy, so that `--help` stays fast.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from ptreedb.common.messages import format_list
from ptreedb.common.option_set import OptionSet, declare_option, reuse_option
from ptreedb.detectors.parameters import DetectorParameters
from ptreedb.detectors.registry import DEFAULT_METHOD, DETECTORS, DetectorSpec
from ptreedb.errors import QueryError

if TYPE_CHECKING:  # `dataclass` evaluates annotations, which would resolve a lazy import.
    from ptreedb.ptree import PTree
    from ptreedb.storage import Snapshot


@dataclass(frozen=True, kw_only=True)
class OutlierOptions(DetectorParameters):
    """The validated options of `outliers`.

    A field is part of the index cache key unless it is declared with `affects_index=False`. The key covers `where`
    and `reference` through the training rows.
    """

    method: str = declare_option(
        "choice", "The detector.", DEFAULT_METHOD, choices=tuple(DETECTORS), affects_index=False
    )
    columns: tuple[str, ...] | None = declare_option(
        "columns", "The feature columns. By default all for auto and context, otherwise the numeric ones."
    )
    exclude: tuple[str, ...] = declare_option("columns", "Columns to exclude from the features.", ())
    scale: str = declare_option(
        "choice",
        "What a column's differences are divided by.",
        "auto",
        choices=("auto", "standard", "robust", "minmax", "none"),
    )
    metric: str = declare_option(
        "choice",
        "The distance. cosine is 1 minus the cosine of two rows.",
        "euclidean",
        choices=("euclidean", "cosine"),
    )
    top: int | None = declare_option(
        "integer", "Only this many rows, the most outlying first.", minimum=0, affects_index=False
    )
    threshold: float | None = declare_option(
        "number", "Only rows that score above this, the most outlying first.", affects_index=False
    )
    flagged_only: bool = declare_option(
        "boolean",
        "Only the rows that are flagged as outliers, the most outlying first.",
        False,
        affects_index=False,
    )
    where: PTree | None = declare_option(
        "rows", "Only the rows that this filter selects.", affects_index=False
    )
    missing: str = declare_option(
        "choice",
        "A row with NULL, NaN or an infinity is scored on its other columns, left unscored, or imputed.",
        "available",
        choices=("available", "skip", "median"),
    )
    duplicates: str = declare_option(
        "choice", "Whether equal rows each count, or count once.", "each", choices=("each", "once")
    )
    per: tuple[str, ...] = declare_option(
        "columns", "Columns to group by. Rows are compared only within their group.", ()
    )
    top_per: int | None = declare_option(
        "integer",
        "Only this many rows of each group, the most outlying first.",
        minimum=1,
        affects_index=False,
    )
    reference: Snapshot | None = declare_option(
        "table", "Another table to score the rows against, matched by column name.", affects_index=False
    )
    reference_table: str | None = declare_option(
        "text", "The table to read, if reference is a database.", affects_index=False
    )

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate `arguments`. The caller replaces `where` and `reference` with a PTree and a Snapshot afterwards."""
        options = super().parse(arguments)
        detector = options.detector
        for name in DetectorParameters.get_options():
            if arguments.get(name) is not None and name not in detector.parameters:
                methods = format_list(other.name for other in DETECTORS.values() if name in other.parameters)
                raise QueryError(f"{detector.name} has no option {name}. It belongs to {methods}.")
        options.validate_combination()
        return options

    def validate_combination(self) -> None:
        """Raise if the options are valid individually but not together."""
        if self.top_per and not self.per:
            raise QueryError("top_per needs per, the columns to group by. Without groups, use top.")
        if self.flagged_only and not self.detector.has_flag:
            methods = format_list(other.name for other in DETECTORS.values() if other.has_flag)
            raise QueryError(
                f"{self.method} flags no rows, so it has no flagged_only. Use threshold, or one of: {methods}."
            )
        if self.reference_table is not None and self.reference is None:
            raise QueryError(
                f"reference_table={self.reference_table!r} requires reference, the database that has the table. "
                "For a table in the same database, pass its name as reference."
            )
        validate_metric(self.metric, self.scale)
        if self.metric == "cosine" and not self.detector.supports_cosine:
            methods = format_list(other.name for other in DETECTORS.values() if other.supports_cosine)
            raise QueryError(f"{self.method} does not support metric='cosine'. These do: {methods}.")
        if self.reference is not None and self.detector.query_support != "reference":
            methods = format_list(
                other.name for other in DETECTORS.values() if other.query_support == "reference"
            )
            raise QueryError(f"{self.method} cannot score against a reference. These can: {methods}.")

    @property
    def detector(self) -> DetectorSpec:
        return DETECTORS[self.method]

    @property
    def has_limit(self) -> bool:
        """Whether the result has the leading rows in rank order, rather than all rows in load order."""
        return self.flagged_only or any(
            limit is not None for limit in (self.top, self.top_per, self.threshold)
        )

    @property
    def can_prune(self) -> bool:
        """Whether the neighbor search can skip the rows that cannot reach the result."""
        return self.detector.is_bounded_by_k_distance and self.has_limit

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each common option, and of each parameter that the method has."""
        names = [*(option.name for option in COMMON_OPTIONS), *self.detector.parameters]
        return {name: getattr(self, name) for name in names}

    def to_index_options(self) -> Self:
        """Return these options with the default for each one that does not affect the index."""
        defaults: dict[str, Any] = {
            field.name: field.default
            for field in fields(self)
            if field.name in DetectorParameters.get_options() or not field.metadata.get("affects_index", True)
        }
        if self.per:  # k decides which groups are large enough to be indexed.
            del defaults["k"]
        return replace(self, **defaults)


def validate_metric(metric: str, scale: str) -> None:
    if metric == "cosine" and scale not in ("auto", "none"):
        raise QueryError(
            f"metric='cosine' compares directions, which scale={scale!r} would change. Omit scale."
        )


_OUTLIERS = OutlierOptions.get_options()
_UNSCALED = replace(_OUTLIERS["scale"], default="none")


@dataclass(frozen=True, kw_only=True)
class KnnOptions(OptionSet):
    k: int | None = reuse_option(_OUTLIERS["k"])
    columns: tuple[str, ...] | None = reuse_option(_OUTLIERS["columns"])
    exclude: tuple[str, ...] = reuse_option(_OUTLIERS["exclude"])
    scale: str = reuse_option(_UNSCALED)
    metric: str = reuse_option(_OUTLIERS["metric"])
    where: PTree | None = reuse_option(_OUTLIERS["where"])


@dataclass(frozen=True, kw_only=True)
class NeighborsOptions(OptionSet):
    k: int | None = reuse_option(_OUTLIERS["k"])
    scale: str = reuse_option(_UNSCALED)
    metric: str = reuse_option(_OUTLIERS["metric"])
    where: PTree | None = reuse_option(_OUTLIERS["where"])


@dataclass(frozen=True, kw_only=True)
class NeighborhoodOptions(OptionSet):
    radius: float | None = declare_option(
        "number", "The maximum distance of a row from the point.", minimum=0
    )
    hobit: int | None = declare_option(
        "integer", "How many low bits may differ from the point's.", minimum=-1100, maximum=1100
    )
    metric: str = declare_option(
        "choice", "The shape that a radius gives: a box or a ball.", "box", choices=("box", "euclidean")
    )
    scale: str = reuse_option(_UNSCALED)


@dataclass(frozen=True, kw_only=True)
class RegionOptions(OptionSet):
    delta: float = reuse_option(_OUTLIERS["delta"])
    hobit: int | None = reuse_option(
        NeighborhoodOptions.get_options()["hobit"],
        help="The cell to start from. By default the widest with few rows.",
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(OptionSet):
    """The options of `evaluate`, apart from the SHARED_OPTIONS that it passes to each method."""

    label: str | None = declare_option(
        "text", "The column that says which rows are true outliers. It is never a feature."
    )
    outlier_values: Any = declare_option(
        "list", "The labels of true outliers. By default 1 or true, or the rarer of two labels."
    )
    methods: Any = declare_option("list", "The detectors to compare. By default all.")
    m: Any = declare_option(
        "list", "How many of the top rows to evaluate. By default as many as there are true outliers."
    )


METHOD_OPTIONS = tuple(DetectorParameters.get_options().values())
COMMON_OPTIONS = tuple(option for option in _OUTLIERS.values() if option not in METHOD_OPTIONS)
OUTLIERS_OPTIONS = COMMON_OPTIONS + METHOD_OPTIONS
SHARED_OPTIONS = (
    _OUTLIERS["k"],
    *(
        option
        for option in COMMON_OPTIONS
        if option.name not in ("method", "top", "top_per", "threshold", "flagged_only")
    ),
)
EVALUATE_OPTIONS = (*EvaluateOptions.get_options().values(), *SHARED_OPTIONS)
KNN_OPTIONS = tuple(KnnOptions.get_options().values())
NEIGHBORS_OPTIONS = tuple(NeighborsOptions.get_options().values())
NEIGHBORHOOD_OPTIONS = tuple(NeighborhoodOptions.get_options().values())
REGION_OPTIONS = tuple(RegionOptions.get_options().values())
