"""The options that belong to particular methods. `DetectorSpec.parameters` names those of each method."""

from dataclasses import dataclass

from ptreedb.common.option_set import OptionSet, declare_option


@dataclass(frozen=True, kw_only=True)
class DetectorParameters(OptionSet):
    """Validated values. The index is built without them, so they are not part of its cache key."""

    k: int | None = declare_option(
        "integer", "Number of neighbors. By default 20, or a quarter of a small table.", minimum=1
    )
    false_discovery_rate: float = declare_option(
        "number",
        "The expected fraction of valid rows among the flagged ones.",
        0.05,
        exclusive_minimum=0,
        exclusive_maximum=1,
    )
    time_column: tuple[str, ...] | None = declare_option(
        "columns",
        "The column that orders a series, or a date and a time column. By default it is detected; false disables it.",
        accepts_false=True,
    )
    som: float | None = declare_option(
        "number", "Keep rows whose edge lengths have a standard deviation over mean above this.", minimum=0
    )
    sweep: bool = declare_option("boolean", "Give each row its highest score over all k from 2 up.", False)
    search: str = declare_option(
        "choice",
        "How neighbors are found. dhca is approximate, and slower.",
        "exact",
        choices=("exact", "dhca"),
    )
    seed: int = declare_option("integer", "The seed of the random number generator.", 0, minimum=0)
    r: float | None = declare_option(
        "number", "The smallest spacing, after scaling. By default half the median one.", exclusive_minimum=0
    )
    delta: float = declare_option(
        "number", "The largest consistent factor at which two cells merge.", 0.3, minimum=0, maximum=1
    )
    distance_factor: float | None = declare_option(
        "number", "The outlier distance, in spacings. By default 1.5 + 2 / columns.", minimum=1
    )
    size_factor: float = declare_option(
        "number", "The size of a small cluster relative to a large one.", 0.05, minimum=0, exclusive_maximum=1
    )
    radius: float | None = declare_option(
        "number", "The neighborhood radius, after scaling. By default the median k-distance.", minimum=0
    )
    ranges: int = declare_option(
        "integer", "Number of equi-depth ranges in each column.", 5, minimum=2, maximum=100
    )
    dimensions: int = declare_option("integer", "Number of columns in a cube.", 2, minimum=2, maximum=8)
    clusters: int | None = declare_option(
        "integer",
        "Initial number of clusters. By default 8, or fewer in a small table.",
        minimum=2,
        maximum=256,
    )
    contamination: float = declare_option(
        "number", "The fraction of the rows to flag.", 0.1, exclusive_minimum=0, maximum=0.5
    )
    use_weights: bool = declare_option("boolean", "Multiply a row's score by the size of its cluster.", False)
