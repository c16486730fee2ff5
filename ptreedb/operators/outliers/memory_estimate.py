"""Estimates the memory of in-memory execution, so that a query that cannot keep to the limit never starts."""

import threading
from typing import NamedTuple

from ptreedb.common.messages import format_count
from ptreedb.errors import MemoryLimitError
from ptreedb.operators.options import OutlierOptions
from ptreedb.runtime.memory import format_size
from ptreedb.storage import Snapshot

PROGRAM_BYTES = (
    400_000_000  # Reserved for Python, its libraries, the kernels, and one segment being read or written.
)
DEFAULT_K = 20
NEIGHBOR_BYTES = 12
RANKED_ROW_BYTES = 80
MODEL_RECORD_BYTES = 100  # for each row of a full result of a model-based method, while it is ranked
REASON_BYTES = 500  # for each row of a result in rank order, including intermediate copies


class MemoryEstimate(NamedTuple):
    task: str  # the subject of an error message
    min_bytes: int
    max_result_bytes: int = 0  # the additional bytes if as many rows as possible pass the result's limits

    @property
    def max_bytes(self) -> int:
        return self.min_bytes + self.max_result_bytes

    def require(self, memory_limit: int, hint: str = "") -> None:
        """Raise MemoryLimitError if `min_bytes` exceeds what `memory_limit` leaves for data."""
        if self.min_bytes > get_available_bytes(memory_limit):
            raise make_memory_error(self.task, self.max_bytes, memory_limit, hint)


class MemoryBudget:
    """Counts the memory that depends on the data, such as the rows that pass a threshold. Thread-safe."""

    def __init__(self, estimate: MemoryEstimate, memory_limit: int) -> None:
        self._estimate, self._memory_limit = estimate, memory_limit
        self._reserved_bytes, self._lock = estimate.min_bytes, threading.Lock()

    def reserve_bytes(self, byte_count: int) -> None:
        """Raise MemoryLimitError if `byte_count` more bytes exceed the limit."""
        with self._lock:
            self._reserved_bytes += byte_count
            if self._reserved_bytes > get_available_bytes(self._memory_limit):
                # The recommended limit includes the worst case, so that a retry with it succeeds.
                required_bytes = self._reserved_bytes + self._estimate.max_result_bytes
                raise make_memory_error(self._estimate.task, required_bytes, self._memory_limit)

    def reserve_neighbors(self, neighbor_count: int) -> None:
        """Reserve neighbors that are retained in batches, and so are held twice during concatenation."""
        self.reserve_bytes(2 * NEIGHBOR_BYTES * neighbor_count)


def estimate_memory(
    task: str,
    snapshot: Snapshot,
    options: OutlierOptions,
    row_count: int,
    training_count: int,
    feature_count: int,
) -> MemoryEstimate:
    """Return the estimate for scoring `row_count` rows of `snapshot` against `training_count` rows."""
    detector, k = options.detector, options.k or DEFAULT_K
    if detector.is_model_based:  # The model and the batches have a bounded size.
        if not options.has_limit:
            return MemoryEstimate(f"{task} on all {row_count:,} rows", row_count * MODEL_RECORD_BYTES)
        row_bytes = estimate_result_row_bytes(snapshot)
        top_count = min(options.top or 0, row_count)
        return MemoryEstimate(f"{task} on {row_count:,} rows", top_count * row_bytes, row_count * row_bytes)
    list_multiple = detector.row_list_multiple or int("k" in detector.parameters)
    list_bytes = NEIGHBOR_BYTES * k * list_multiple

    training_row_bytes = estimate_tree_row_bytes(feature_count) + (24 if options.per else 0)
    external_bytes, rows = 0, f"{row_count:,} rows"
    if options.reference is not None:
        external_bytes, rows = row_count * 32 * feature_count, f"{rows} against {training_count:,}"
        training_row_bytes += 0 if detector.supports_shared_tree else list_bytes

    result_count = min(options.top or 0, row_count) if options.has_limit else row_count
    searched_count = result_count if options.can_prune else row_count
    result_bytes = searched_count * (list_bytes + RANKED_ROW_BYTES) + result_count * get_decoded_row_bytes(
        snapshot
    )
    plane_bytes = min(snapshot.stored_bytes, row_count * 8 * len(options.columns or snapshot.schema))
    min_bytes = training_count * training_row_bytes + external_bytes + int(result_bytes + plane_bytes)

    max_result_bytes = 0
    if options.has_limit:
        max_count = row_count if options.top is None else min(options.top, row_count)
        max_result_bytes = max_count * estimate_result_row_bytes(snapshot)
        if options.can_prune:  # The self queries and the external queries each retain their top lists.
            max_result_bytes += min(2 * max_count, row_count) * 2 * NEIGHBOR_BYTES * k
    task = f"{task} on {rows} of {format_count(feature_count, 'column')}"
    if options.threshold is not None and options.top is None:
        task += f", if all pass threshold={options.threshold:g},"
    return MemoryEstimate(task, min_bytes, max_result_bytes)


def estimate_knn_memory(row_count: int, feature_count: int, k: int | None) -> MemoryEstimate:
    row_bytes = estimate_tree_row_bytes(feature_count) + (NEIGHBOR_BYTES + 16) * (k or DEFAULT_K)
    task = f"knn() on {row_count:,} rows of {format_count(feature_count, 'column')}"
    return MemoryEstimate(task, row_count * row_bytes)


def estimate_tree_row_bytes(feature_count: int) -> int:
    """Return the peak memory for each row while a tree is built."""
    return 14 * feature_count + 48


def estimate_result_row_bytes(snapshot: Snapshot) -> int:
    """Return the peak memory for one row of a result in rank order."""
    return int(REASON_BYTES + 2 * get_decoded_row_bytes(snapshot))


def get_decoded_row_bytes(snapshot: Snapshot) -> float:
    """Return the mean size of a decoded row."""
    segments = snapshot.descriptor.entry.segments
    return sum(each.decoded_bytes for each in segments) / max(sum(each.row_count for each in segments), 1)


def get_available_bytes(memory_limit: int) -> int:
    """Return the bytes that `memory_limit` leaves for data, which is at least half."""
    return max(memory_limit - PROGRAM_BYTES, memory_limit // 2)


def make_memory_error(task: str, required_bytes: int, memory_limit: int, hint: str = "") -> MemoryLimitError:
    """Return an error that names the smallest `memory_limit` that leaves `required_bytes` for data."""
    required_limit = min(required_bytes + PROGRAM_BYTES, 2 * required_bytes)
    return MemoryLimitError(
        f"{task} needs a memory_limit of about {format_size(required_limit * 1.01)}, and it is "
        f"{format_size(memory_limit)}. Increase it, or select fewer rows or columns. {hint}".rstrip()
    )
