"""The flag: the Benjamini-Hochberg step-up rule. J. R. Stat. Soc. B 1995, doi:10.1111/j.2517-6161.1995.tb02031.x."""

import numpy as np

MAX_FLAGGED_FRACTION = 0.1  # No p-value above this fraction of the false discovery rate is flagged.
RANKING_DISCOVERY_RATE = 0.05  # Fixed, so that `false_discovery_rate` does not change the ranking.


def compute_cutoff(p_values: np.ndarray, row_count: int, false_discovery_rate: float) -> float:
    """Return the largest flagged p-value among `row_count` rows, or 0 if none is flagged.

    `p_values` may omit those above `MAX_FLAGGED_FRACTION * false_discovery_rate`.
    """
    return _find_cutoff(p_values, np.ones(len(p_values)), row_count, false_discovery_rate)


def compute_reference_cutoff(
    p_values: np.ndarray,
    row_count: int,
    false_discovery_rate: float,
    sample_p_values: np.ndarray,
    reference_count: int,
) -> float:
    """Return the cutoff for `row_count` new rows: the one that they would get if appended to the reference.

    A lone new row is then held to the same standard as the reference's rows. Those are represented by the sample.
    """
    weights = np.repeat([1.0, reference_count / len(sample_p_values)], [len(p_values), len(sample_p_values)])
    pooled = np.concatenate([p_values, sample_p_values])
    return _find_cutoff(pooled, weights, row_count + reference_count, false_discovery_rate)


def _find_cutoff(
    p_values: np.ndarray, weights: np.ndarray, row_count: int, false_discovery_rate: float
) -> float:
    indexes = np.flatnonzero(p_values <= MAX_FLAGGED_FRACTION * false_discovery_rate)
    indexes = indexes[np.lexsort((weights[indexes], p_values[indexes]))]
    ordered = p_values[indexes]
    return float(
        ordered[ordered <= false_discovery_rate * weights[indexes].cumsum() / row_count].max(initial=0.0)
    )
