"""First-run kernel compilation: a notice for the user and, on the command line, a second compiler process.

numba compiles serially. A subprocess therefore compiles the method's kernels into the cache while the main process
compiles those that load and decode a table. The main process compiles any kernel that is not cached when it is called.
"""

import atexit
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache

import numpy as np

from ptreedb.detectors.registry import DETECTORS
from ptreedb.runtime.kernel_cache import CACHE_ROOT, on_first_compile
from ptreedb.runtime.progress import is_interactive
from ptreedb.runtime.threads import get_core_count
lazy from ptreedb.detectors.algorithms.spanning_tree import Edges, build_spanning_trees
lazy from ptreedb.detectors.auto import AutoModel
lazy from ptreedb.detectors.context import Column, Kind, summarize_table
lazy from ptreedb.search.knn_kernel import Neighbors, Searcher
lazy from ptreedb.search.queries import Queries
lazy from ptreedb.search.tree import create_empty_tree

NOTICE = "Compiling kernels for this machine. This takes a few seconds on the first run only."


def register_compile_notice() -> None:
    """Announce the first compilation, if a terminal or a notebook shows it."""
    on_first_compile(lambda: print_compile_notice() if is_interactive() else None)


@cache
def print_compile_notice() -> None:
    """Print the compilation notice, once per process."""
    print(NOTICE, file=sys.stderr, flush=True)


def start_compiler_process(method: str) -> None:
    """Compile the kernels of `method` in a subprocess. Only the command line calls this."""
    with suppress(OSError):
        CACHE_ROOT.mkdir(parents=True, exist_ok=True)
    if get_core_count() > 1 and os.access(CACHE_ROOT, os.W_OK):
        command, devnull = [sys.executable, "-P", "-m", __name__, method], subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=devnull, stdout=devnull, stderr=devnull)
        atexit.register(process.wait)
        atexit.register(process.kill)


def _compile_model_kernels() -> None:
    """Score a small generated table in which one column predicts the other."""
    values = np.random.default_rng(0).normal(size=(2, 200)).cumsum(axis=0)
    AutoModel(*summarize_table([Column(name, Kind.NUMBER) for name in "xy"], values)).score_rows(values)


def _compile_search_kernels() -> None:
    """Compile the two largest kernels by calling them with no queries on an empty tree."""
    tree, neighbors = create_empty_tree(), Neighbors.allocate(0, 1)
    queries = Queries(tree.points, np.empty((0, 6), np.int64), True)
    Searcher(tree, queries, 1).fill(neighbors, queries)
    build_spanning_trees(tree.points, tree.metric, queries.values, neighbors, 0.0, Edges.allocate(neighbors))


if __name__ == "__main__":
    if DETECTORS[sys.argv[1]].is_model_based:
        _compile_model_kernels()
    else:
        _compile_search_kernels()
