"""Generated tables whose last rows are injected outliers, with CF's expected results for any seed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Dataset(NamedTuple):
    generate_blocks: Callable
    outlier_count: int
    max_false_positives: int
    cluster_count: int
    min_pruned_fraction: float

    def generate(self, seed=0):
        return np.vstack(self.generate_blocks(np.random.default_rng(seed))).astype(float)


def _generate_ring(rng):
    angle = rng.uniform(0, 2 * np.pi, 1000)
    return np.c_[np.cos(angle), np.sin(angle)] * rng.normal(5, 0.15, (1000, 1))


def _make_far_group(inlier_count, group_size):
    return lambda rng: [rng.normal(0, 1, (inlier_count, 2)), rng.normal(8, 0.1, (group_size, 2))]


DATASETS = {
    "local": Dataset(
        lambda rng: [rng.normal(0, 0.3, (500, 2)), rng.normal(10, 2, (500, 2)), [[2, 0]]], 1, 5, 2, 0.91
    ),
    "far5": Dataset(_make_far_group(1000, 5), 5, 4, 1, 0.95),
    "far40": Dataset(_make_far_group(2000, 40), 40, 9, 1, 0.95),
    "far200": Dataset(_make_far_group(2000, 200), 0, 9, 2, 0.97),
    "touching": Dataset(
        lambda rng: [rng.uniform(0, 10, (1000, 2)), rng.normal([10.4, 5], 0.15, (20, 2))], 0, 0, 1, 0.97
    ),
    "uniform": Dataset(lambda rng: [rng.uniform(0, 1, (5000, 2))], 0, 0, 1, 0.995),
    "gaussian": Dataset(lambda rng: [rng.normal(0, 1, (5000, 2))], 0, 19, 1, 0.99),
    "ring": Dataset(lambda rng: [_generate_ring(rng), [[0, 0]]], 1, 0, 1, 0.98),
    "lattice": Dataset(lambda rng: [rng.integers(0, 5, (2000, 2)), [[12, 12]]], 1, 0, 1, 0.995),
    "wide60": Dataset(lambda rng: [rng.normal(0, 1, (2000, 60)), rng.normal(0, 4, (10, 60))], 10, 0, 1, 0.73),
    "far60": Dataset(lambda rng: [rng.normal(0, 1, (2000, 60)), rng.normal(4, 1, (60, 60))], 60, 0, 1, 0.6),
}
