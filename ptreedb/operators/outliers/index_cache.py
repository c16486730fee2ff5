"""A least-recently-used cache of a snapshot's training sets, with their trees and the neighbors found in them."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from ptreedb.features.scaling import Scaling
from ptreedb.features.selection import FeatureSelection
from ptreedb.operators.outliers.memory_estimate import MemoryEstimate, get_available_bytes
from ptreedb.operators.outliers.training_set import TrainingSet, TrainingSetKey
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot

MAX_ENTRIES = 4


class _Entry(NamedTuple):
    training_set: TrainingSet
    byte_count: int  # An upper bound: the largest estimate of any query that used it.


class IndexCache:
    """Thread-safe. Two threads that miss the same key both build it, so that no query waits for another."""

    def __init__(self) -> None:
        self._entries: dict[TrainingSetKey, _Entry] = {}  # least recently used first
        self._models: dict[Hashable, Any] = {}  # likewise; a model's size is bounded
        self._lock = threading.Lock()

    def get_features(self, snapshot: Snapshot, rows: PTree, key: TrainingSetKey) -> FeatureSelection:
        """Return the features of the cached training set, or select them."""
        if key.is_model_based:
            return self.get_model(key, partial(key.select_features, snapshot, rows))
        entry = self._entries.get(key)
        return entry.training_set.selection if entry else key.select_features(snapshot, rows)

    def has_training_set(self, key: TrainingSetKey) -> bool:
        return key in self._entries

    def get_training_set(
        self,
        snapshot: Snapshot,
        rows: PTree,
        key: TrainingSetKey,
        selection: FeatureSelection,
        memory: MemoryEstimate,
        workers: ThreadPool,
    ) -> TrainingSet:
        """Return the cached training set or build it, after evicting the entries that do not fit with the query."""
        with self._lock:
            entry = self._entries.pop(key, None)
            cached_bytes = entry.byte_count if entry else 0
            self._evict_entries(
                get_available_bytes(workers.memory_limit) - max(memory.max_bytes, cached_bytes)
            )
            if entry:
                self._entries[key] = entry._replace(byte_count=max(memory.min_bytes, cached_bytes))
                return entry.training_set
        training_set = TrainingSet(snapshot, rows, key, selection, workers, self._models.get((Scaling, key)))
        with self._lock:
            self._entries[key] = _Entry(training_set, memory.min_bytes)
        return training_set

    def get_scaling(self, key: TrainingSetKey, compute: Callable[[], Scaling]) -> Scaling:
        """Return the cached scaling of the training rows, or compute it. A later training set reuses it."""
        return self.get_model((Scaling, key), compute)

    def get_model[Model](self, key: Hashable, build: Callable[[], Model]) -> Model:
        """Return a cached value of bounded size, such as a model or a scaling, or build it."""
        model: Model = self._models.get(key) or build()
        with self._lock:
            self._models.pop(key, None)
            self._models[key] = model
            if len(self._models) > 2 * MAX_ENTRIES:
                del self._models[next(iter(self._models))]
        return model

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._models.clear()

    def _evict_entries(self, max_bytes: int) -> None:
        """Evict until one more entry can be added, and the others take at most `max_bytes`."""
        entries = self._entries
        while entries and (
            len(entries) >= MAX_ENTRIES or sum(entry.byte_count for entry in entries.values()) > max_bytes
        ):
            del entries[next(iter(entries))]


def get_index_cache(snapshot: Snapshot) -> IndexCache:
    """Return the cache that `snapshot` shares with its views. A commit creates a new snapshot, and so a new cache."""
    cache: IndexCache = snapshot.cache.setdefault(IndexCache, IndexCache())
    return cache
