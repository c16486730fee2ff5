"""Seconds for each detector to score all rows, beside scikit-learn's or PyOD's where they have it.

    python benchmarks/detectors.py FILE... [--methods a,b] [--threads N] [--timeout 3] [--alone]

Ours is the public call on a loaded table with no cached tree. A peer starts from a ready z-scored array, with the same
k and threads. One that would exceed the timeout gets a lower bound, marked >: for LOF and KNN, their neighbor search
alone, extrapolated from some of the queries; for COF and LOCI, which are quadratic and cubic, their time on a few rows
multiplied as if they were linear. PyOD's Sampling makes one draw, so its time counts once for each of our 32.
"""

import statistics
import time
import warnings
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cf import time_pyod
from pyod.models.cof import COF
from pyod.models.knn import KNN
from pyod.models.loci import LOCI
from pyod.models.sampling import Sampling
from search import read_numeric_rows
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from threadpoolctl import threadpool_limits
from timing import create_parser, measure_best_time

import ptreedb
from ptreedb.detectors.registry import DETECTORS
from ptreedb.detectors.sample import ROWS_PER_SAMPLE, SAMPLE_COUNT
from ptreedb.runtime.threads import get_core_count

K, TRIAL_QUERIES = 20, 1000
SUBSAMPLED_PEERS = {"cof": (COF, 500), "loci": (LOCI, 60)}


class Timing(NamedTuple):
    name: str
    seconds: float
    is_bound: bool = False


class Peers:
    def __init__(self, rows, threads, timeout):
        self.rows, self.threads, self.timeout = (
            (rows - rows.mean(axis=0)) / rows.std(axis=0),
            threads,
            timeout,
        )

    def sample_rows(self, count):
        return self.rows[np.sort(np.random.default_rng(0).permutation(len(self.rows))[:count])]

    @cached_property
    def search_seconds(self):
        model, queries = (
            NearestNeighbors(n_neighbors=K + 1, n_jobs=self.threads),
            self.sample_rows(TRIAL_QUERIES),
        )
        build_seconds = measure_best_time(lambda: model.fit(self.rows), 1)
        overhead = measure_best_time(lambda: model.kneighbors(queries[:1]), 2)
        query_seconds = measure_best_time(lambda: model.kneighbors(queries), 1) - overhead
        return build_seconds + query_seconds * len(self.rows) / len(queries)

    @cached_property
    def cblof_seconds(self):
        return time_pyod(self.rows)

    def time_peer(self, method, scores):
        """A peer's `Timing`, or None if there is no peer."""
        if method in SUBSAMPLED_PEERS:
            model, count = SUBSAMPLED_PEERS[method]
            subsample = self.sample_rows(count)
            return Timing(
                "PyOD",
                measure_best_time(lambda: model().fit(subsample), 2) * len(self.rows) / len(subsample),
                True,
            )
        if method == "sample":
            return Timing(
                "PyOD",
                SAMPLE_COUNT
                * measure_best_time(lambda: Sampling(subset_size=ROWS_PER_SAMPLE).fit(self.rows), 2),
            )
        if method in ("cf", "cblof"):
            return Timing("PyOD's CBLOF", self.cblof_seconds)
        if method not in ("lof", "knn", "knn_mean"):
            return None
        name = "scikit-learn" if method == "lof" else "PyOD"
        if self.search_seconds > self.timeout:
            return Timing(name, self.search_seconds, True)
        start_time = time.perf_counter()
        if method == "lof":
            peer_scores = -LocalOutlierFactor(K, n_jobs=self.threads).fit(self.rows).negative_outlier_factor_
        else:
            model = KNN(n_neighbors=K, method="largest" if method == "knn" else "mean", n_jobs=self.threads)
            peer_scores = model.fit(self.rows).decision_scores_
        seconds = time.perf_counter() - start_time
        if method != "lof" or len(np.unique(self.rows, axis=0)) == len(self.rows):
            # Which of two tied neighbors is kept moves a LOF a little.
            np.testing.assert_allclose(scores, peer_scores, 0.1 if method == "lof" else 1e-6, 1e-5)
        return Timing(name, seconds)


def compare_methods(frame, arguments):
    """Yield each method, its seconds, and its peer's `Timing` or None."""
    table = ptreedb.connect(threads=arguments.threads).load("t", frame)
    peers = Peers(np.ascontiguousarray(frame, float), arguments.threads, arguments.timeout)
    for method in arguments.methods:
        load_kernels(method)
        results = []

        def score(method=method, results=results):
            results[:] = [table.outliers(method, scale="standard")]

        seconds = measure_best_time(score, 1 if len(frame) > 100_000 else 3, table._snapshot().cache.clear)
        scores = results[0].arrow()["outlier_score"].to_numpy()
        assert np.isfinite(scores).sum() == len(frame)
        with threadpool_limits(arguments.threads):
            yield method, seconds, None if arguments.alone else peers.time_peer(method, scores)


@cache
def load_kernels(method):
    ptreedb.outliers(np.random.default_rng(0).integers(20, size=(3000, 3)), method=method, scale="standard")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--methods", type=lambda text: text.split(","), default=list(DETECTORS))
    parser.add_argument("--threads", type=int, default=get_core_count())
    parser.add_argument("--timeout", type=float, default=3, help="seconds after which a peer is extrapolated")
    parser.add_argument("--alone", action="store_true", help="run no peers")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    headers, cells, ratios = [], defaultdict(list), defaultdict(list)
    for path in arguments.sources:
        frame = read_numeric_rows(path)
        headers.append(f"{path.stem}, {len(frame):,} x {frame.shape[1]}")
        for method, seconds, peer in compare_methods(frame, arguments):
            cells[method].append(f"{seconds:.3g} s")
            if peer:
                ratios[method].append(peer.seconds / seconds)
                cells[method][-1] += f", {'>' if peer.is_bound else ''}{peer.seconds / seconds:,.1f}x"
    print(f"| method | {' | '.join(headers)} | geometric mean |\n{'| --- ' * (len(headers) + 2)}|")
    for method, row in cells.items():
        mean = f"{statistics.geometric_mean(ratios[method]):,.1f}x" if ratios[method] else ""
        print(f"| `{method}` | {' | '.join(row)} | {mean} |")


if __name__ == "__main__":
    main()
