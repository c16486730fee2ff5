"""The multithreaded speedup of the all-rows kNN and of the top 30 by `mst`.

    python benchmarks/threads.py PATH... [--shapes ROWS COLUMNS]... [--integers] [--threads 2 4 8 16] [--simulate]

The calls are those of search.py. Each cell is the time on one thread over the time on that many.

--simulate needs one core. It runs the tasks for that many threads in turn, and reports the serial share (the CPU time
outside parallel steps) and a speedup in which each step lasts its longest task or an equal share, whichever is longer.
That is an upper estimate, because it ignores memory bandwidth, the GIL and the cost of waking threads.
"""

import itertools
import statistics
import time
from functools import partial

import numpy as np
from search import TOP, add_table_arguments, iterate_tables
from timing import create_parser, measure_best_time, print_header, print_row

import ptreedb
from ptreedb.runtime.threads import ThreadPool, get_core_count

CALLS = {
    "kNN": lambda table: table.knn(10, scale="standard"),
    f"top {TOP}": lambda table: table.outliers("mst", k=10, scale="standard", top=TOP),
}


class SimulatedPool(ThreadPool):
    """Runs every task on the calling thread, and estimates the CPU time that its `threads` would save."""

    parallel_seconds = saved_seconds = 0.0

    def map(self, function, items):
        before, results, seconds = (self.parallel_seconds, self.saved_seconds), [], []
        for item in items:
            start_time = time.thread_time()
            results.append(function(item))
            seconds.append(time.thread_time() - start_time)
        if len(results) > 1:
            self._record_step(before, sum(seconds), max(seconds))
        return results

    def map_adaptive(self, function, count, description):
        before, start_time = (self.parallel_seconds, self.saved_seconds), time.thread_time()
        results = ThreadPool(1).map_adaptive(function, count, description)
        self._record_step(before, time.thread_time() - start_time, 0.0)
        return results

    def _record_step(self, before, total, longest):
        """Add a step to the totals from `before` it, which discards its nested steps."""
        self.parallel_seconds = before[0] + total
        self.saved_seconds = before[1] + total - max(total / self.threads, longest)


def measure_speedups(rows, call, threads):
    tables = [ptreedb.connect(threads=count).load("t", rows) for count in (1, threads)]
    rounds = [
        [measure_best_time(partial(call, table), 1, table._snapshot().cache.clear) for table in tables]
        for _ in range(4)
    ]
    serial, parallel = np.min(rounds, axis=0)
    return [serial / parallel]


def simulate_speedups(rows, call, threads):
    """Return the speedup and the serial share in percent, from the second of two runs."""
    table = ptreedb.connect().load("t", rows)
    for _ in range(2):
        table._snapshot().cache.clear()
        pool = table._store.workers = SimulatedPool(threads)
        start_time = time.thread_time()
        call(table)
        seconds = time.thread_time() - start_time
    return [seconds / (seconds - pool.saved_seconds), 100 * (1 - pool.parallel_seconds / seconds)]


if __name__ == "__main__":
    parser = create_parser(__doc__)
    add_table_arguments(parser)
    parser.add_argument("--threads", type=int, nargs="+", default=[get_core_count()])
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_args()

    measure = simulate_speedups if arguments.simulate else measure_speedups
    quantities = ["speedup", "serial %"] if arguments.simulate else ["speedup"]
    runs = list(itertools.product(arguments.threads, CALLS))
    print_header(
        "table", *(f"{call}, {threads} threads: {each}" for threads, call in runs for each in quantities)
    )
    table_values = []
    for name, rows in iterate_tables(arguments):
        table_values.append(
            [value for threads, call in runs for value in measure(rows, CALLS[call], threads)]
        )
        print_row(name, *(f"{value:.2f}" for value in table_values[-1]))
    columns = zip(*table_values, strict=True)
    print_row("geometric mean", *(f"{statistics.geometric_mean(values):.2f}" for values in columns))
