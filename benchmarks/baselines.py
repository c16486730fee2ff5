"""Baselines: exact neighbor searches from other libraries, and a top-n scan on a plain array."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pandas as pd
import scipy.spatial
import sklearn.neighbors
from threadpoolctl import threadpool_info, threadpool_limits
from timing import measure_best_time
lazy import faiss
lazy import pykdtree.kdtree

# faiss bundles an old OpenBLAS, which falls back to SSE on recent CPUs. Give it the core type that numpy's detected.
for library in threadpool_info():
    if library["internal_api"] == "openblas":
        os.environ.setdefault("OPENBLAS_CORETYPE", library["architecture"])

CHUNK_ROWS, ESTIMATE_CHUNK_ROWS = 2048, 512
MIN_DUPLICATE_FRACTION = 0.01  # Removing fewer rows cannot make a search measurably faster.
PYKDTREE_MAX_COLUMNS = 127


def _build_scipy(rows, k, threads):
    tree = scipy.spatial.cKDTree(rows, balanced_tree=False)
    return lambda queries: tree.query(queries, k, workers=threads)


def _build_pykdtree(rows, k, threads):
    tree = pykdtree.kdtree.KDTree(rows)
    return lambda queries: tree.query(queries, k)


def _build_faiss(rows, k, threads):
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(rows.astype(np.float32))
    return lambda queries: index.search(queries.astype(np.float32), k)


def _build_scikit_learn(rows, k, threads):
    model = sklearn.neighbors.NearestNeighbors(n_neighbors=k, algorithm="brute").fit(rows)
    return lambda queries: model.kneighbors(queries)


PEERS = {
    "scipy": _build_scipy,
    "pykdtree": _build_pykdtree,
    "faiss": _build_faiss,
    "scikit-learn": _build_scikit_learn,
}


def find_fastest_peer(rows, k, threads, timeout):
    """Return the name and seconds of the fastest all-rows search, including its index build.

    Duplicate rows slow a k-d tree by orders of magnitude, so each library also runs in a script that hashes the rows,
    searches the distinct ones and copies their lists back. The script omits a row's duplicates from its list, which
    saves it some work. A search that exceeds `timeout` seconds is extrapolated from random chunks of consecutive rows.
    """
    with threadpool_limits(threads):
        distinct, inverse = _remove_duplicates(rows)
        inputs = {
            "": (rows, 0.0)
        }  # by the suffix of the name: the rows to search, and the additional seconds
        if len(distinct) < (1 - MIN_DUPLICATE_FRACTION) * len(rows):
            lists = [np.ones((len(distinct), k + 1), dtype) for dtype in (np.float64, np.uint32)]
            seconds = measure_best_time(lambda: _remove_duplicates(rows), 3)
            seconds += measure_best_time(lambda: [array.take(inverse, axis=0) for array in lists], 3)
            inputs[" on distinct rows"] = distinct, seconds

        def time_peer(name, suffix, timeout, chunk_rows):
            searched, additional_seconds = inputs[suffix]
            return (
                _time_search(PEERS[name], searched, min(k, len(searched) - 1), threads, timeout, chunk_rows)
                + additional_seconds
            )

        names = [name for name in PEERS if name != "pykdtree" or rows.shape[1] <= PYKDTREE_MAX_COLUMNS]
        estimates = {
            pair: time_peer(*pair, timeout / 8, ESTIMATE_CHUNK_ROWS)
            for pair in itertools.product(names, inputs)
        }
        finalists = [pair for pair, seconds in estimates.items() if seconds < 2 * min(estimates.values())]
        timings = {"".join(pair): time_peer(*pair, timeout, CHUNK_ROWS) for pair in finalists}
    return min(timings.items(), key=lambda pair: pair[1])


def _remove_duplicates(rows):
    """Return the distinct rows, and each row's index among them. Rows with equal hashes are taken to be equal."""
    inverse, hashes = pd.factorize(rows @ np.random.default_rng(0).normal(size=rows.shape[1]))
    representatives = np.empty(len(hashes), np.int64)
    representatives[inverse] = np.arange(len(rows))
    return rows.take(representatives, axis=0), inverse


def _time_search(peer, rows, k, threads, timeout, chunk_rows):
    start_time = time.perf_counter()
    search = peer(rows, k + 1, threads)
    build_seconds = time.perf_counter() - start_time
    search_seconds, query_count = 0.0, 0
    for start in np.random.default_rng(0).permutation(np.arange(0, len(rows), chunk_rows)):
        chunk = rows[start : start + chunk_rows]
        search_seconds += measure_best_time(partial(search, chunk), 1)
        query_count += len(chunk)
        if search_seconds > timeout:
            return build_seconds + search_seconds * len(rows) / query_count
    return min(build_seconds + search_seconds, measure_best_time(lambda: peer(rows, k + 1, threads)(rows), 2))


def find_top_by_scan(rows, k, n, threads):
    """Return the `n` largest k-th distances by ORCA: scan shuffled rows, pruning each below the cutoff.

    Bay and Schwabacher, KDD 2003, doi:10.1145/956750.956758.
    """
    shuffled = rows[np.random.default_rng(0).permutation(len(rows))]
    top, start = np.zeros(n), 0
    with ThreadPoolExecutor(threads) as pool:
        while start < len(rows):
            boundaries = np.minimum(start + np.arange(threads + 1) * (n + start // 8), len(rows))
            scans = [
                pool.submit(_scan_rows, shuffled, a, b, k, top[0]) for a, b in itertools.pairwise(boundaries)
            ]
            top, start = (
                np.sort(np.concatenate([top, *(scan.result() for scan in scans)]))[-n:],
                boundaries[-1],
            )
    return np.sqrt(top[::-1])


@numba.njit(nogil=True, fastmath={"reassoc", "contract"})
def _scan_rows(rows, start, stop, k, cutoff):
    kth = np.zeros(stop - start)
    for row in range(start, stop):
        nearest = np.full(k + 1, np.inf)  # The row itself is among them.
        for other in range(len(rows)):
            squared_distance = 0.0
            for j in range(rows.shape[1]):
                squared_distance += (rows[row, j] - rows[other, j]) ** 2
            index = k
            if squared_distance < nearest[k]:
                while index and nearest[index - 1] > squared_distance:
                    nearest[index] = nearest[index - 1]
                    index -= 1
                nearest[index] = squared_distance
                if nearest[k] < cutoff:
                    break
        else:
            kth[row - start] = nearest[k]
    return kth
