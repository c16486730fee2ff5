"""The counts that a clustering method reports. The counts of all groups are summed into one note."""

from collections.abc import Sequence
from typing import NamedTuple

from ptreedb.common.messages import format_count


class ClusterSummary(NamedTuple):
    """Only `cf` has regions and pruned rows."""

    row_count: int
    outlier_count: int
    cluster_count: int
    region_count: int = 0
    pruned_count: int = 0


def format_cluster_note(summaries: Sequence[ClusterSummary]) -> str:
    """Report the number of flagged rows, because the top rows of a ranking are not necessarily flagged."""
    total = ClusterSummary(*map(sum, zip(*summaries, strict=True)))
    text = format_count(total.cluster_count, "cluster")
    if total.region_count:
        percent = total.pruned_count * 100 // total.row_count
        text = f"{format_count(total.region_count, 'region')} in {text}; {percent}% of the rows were pruned"
    if total.outlier_count > 1:
        return f"{text}. {total.outlier_count:,} rows are flagged as outliers."
    return f"{text}. {total.outlier_count or 'No'} row is flagged as an outlier."
