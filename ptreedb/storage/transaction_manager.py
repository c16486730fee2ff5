"""TransactionManager: the namespaces of one connection, and the transaction of each thread that uses it.

Every write runs in a transaction; outside an explicit one, it gets its own. Locks are taken in a fixed order: first
the temporary namespace's, which excludes the connection's other threads, then the stored namespace's.
"""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from ptreedb.errors import QueryError, StorageError
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.backends import MemoryBackend, StorageBackend
from ptreedb.storage.catalog import Catalog, Relations
from ptreedb.storage.namespace import Namespace
from ptreedb.storage.transaction import Transaction

LOCK_TIMEOUT_SECONDS = 30.0


class ThreadState(threading.local):
    transaction: Transaction | None = None


class TransactionManager:
    def __init__(self, backend: StorageBackend, read_only: bool, workers: ThreadPool) -> None:
        self.backend, self.read_only, self.workers = backend, read_only, workers
        self.lock_timeout = LOCK_TIMEOUT_SECONDS
        self._stored = Namespace(backend, workers)
        self._temporary = Namespace(MemoryBackend(workers, backend.label), workers)
        self._thread_state = ThreadState()
        self._get_lock_holder: Callable[[], Transaction | None] = lambda: None
        self._publish_locks = defaultdict[int, threading.Lock](threading.Lock)
        self._is_closed = False

    @property
    def in_transaction(self) -> bool:
        """Whether the calling thread has an open transaction."""
        return self._find_transaction() is not None

    def get_catalog(self) -> Catalog:
        """Return the latest commit or, in a transaction, its snapshot with its own writes."""
        if transaction := self._find_transaction():
            with self._guard_transaction(transaction):
                transaction.flush_buffers()
        return self._get_unflushed_catalog()

    def begin(self) -> None:
        """Begin a transaction in the calling thread. This takes no lock."""
        if self.in_transaction:
            raise QueryError("A transaction is already open. End it with COMMIT or ROLLBACK before BEGIN.")
        self._thread_state.transaction = Transaction(self._read_snapshot())

    def commit(self) -> None:
        """Publish the calling thread's transaction. If that fails, the transaction is rolled back."""
        transaction = self._require_transaction("COMMIT")
        try:
            with self._guard_transaction(transaction):
                transaction.flush_buffers()
                modified = transaction.modified_namespaces
                with self._get_publish_lock() if len(modified) > 1 else nullcontext():
                    for namespace in self._stored, self._temporary:  # Only the first can fail.
                        if namespace in modified:
                            transaction.publish_writes(namespace)
        finally:
            self._end_transaction(transaction)

    def rollback(self) -> None:
        self._end_transaction(self._require_transaction("ROLLBACK"))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the body in a transaction, or in a savepoint if one is open. An exception undoes its writes."""
        if transaction := self._find_transaction():
            with transaction.create_savepoint():
                yield
            return
        try:
            self.begin()
            yield
            self._check_open()
            if self.in_transaction:  # The body may have ended it.
                self.commit()
        finally:
            if transaction := self._find_transaction():
                self._end_transaction(transaction)

    @contextmanager
    def lock_for_writing(self, temporary: bool = False) -> Iterator[None]:
        """Run the body as one atomic statement, which excludes other writers before it reads.

        The stored namespace is not locked if `temporary`, or if the database is read-only or does not exist yet.
        """
        with self.transaction():
            locks_stored = not (temporary or self.read_only) and self.backend.exists()
            self._lock_namespace(self._stored if locks_stored else self._temporary)
            yield

    def close(self) -> None:
        """Roll back any open transaction, and release the file mappings. Existing snapshots stay readable."""
        self._is_closed = True
        if transaction := self._get_lock_holder():
            transaction.end()
        self._thread_state = ThreadState()
        self.backend = MemoryBackend(self.workers)
        self._stored = self._temporary = Namespace(self.backend, self.workers)

    @contextmanager
    def _write_namespace(self, namespace: Namespace) -> Iterator[Transaction]:
        """Run the body as one atomic write to `namespace`."""
        with self.transaction(), self._guard_transaction(transaction := self._lock_namespace(namespace)):
            transaction.flush_buffers()
            transaction.remove_obsolete_files()
            try:
                transaction.is_writing = True
                yield transaction
            finally:
                transaction.is_writing = False

    def _lock_namespace(self, namespace: Namespace) -> Transaction:
        """Return the calling thread's transaction, once it holds the write lock of `namespace`."""
        transaction = self._require_transaction("A write")
        if transaction.is_writing:
            raise StorageError(
                "The source of a load wrote to the same database. Run that write before or after the load."
            )
        if namespace in transaction.locked_states:
            return transaction
        if namespace is self._stored:
            if self.read_only:
                raise StorageError(
                    f"Cannot write to {self.backend.label}: it is open for reading only. "
                    "Connect with read_only=False."
                )
            self._lock_namespace(self._temporary)
        transaction.acquire_write_lock(namespace, self.lock_timeout)
        self._get_lock_holder = weakref.ref(transaction)
        if self._is_closed:  # It was closed while this thread waited.
            transaction.end()
        # If no table was read, a newer snapshot is equally valid, and it avoids write conflicts.
        if not transaction.opened_tables:
            transaction.snapshot = self._read_snapshot()
        return transaction

    def _get_unflushed_catalog(self) -> Catalog:
        if (transaction := self._find_transaction()) is None:
            stored, temporary = self._read_snapshot().values()
            return Catalog(stored, temporary, set())
        stored, temporary = map(transaction.get_relations, transaction.snapshot)
        return Catalog(stored, temporary, transaction.opened_tables)

    def _read_snapshot(self) -> dict[Namespace, Relations]:
        """Return the committed relations of the stored and the temporary namespace, in that order."""
        stored, temporary = self._stored, self._temporary
        self._check_open()
        with self._get_publish_lock():
            return {stored: stored.read_state().relations, temporary: temporary.read_state().relations}

    def _get_publish_lock(self) -> threading.Lock:
        """Return the lock that makes a commit to both namespaces atomic. A fork may copy it while it is held."""
        return self._publish_locks[os.getpid()]

    def _find_transaction(self) -> Transaction | None:
        transaction = self._thread_state.transaction
        return transaction if transaction and transaction.is_active else None

    def _require_transaction(self, operation: str) -> Transaction:
        transaction = self._find_transaction()
        self._check_open()
        if transaction is None:
            raise QueryError(f"{operation} requires an open transaction. Start one with BEGIN.")
        return transaction

    def _end_transaction(self, transaction: Transaction) -> None:
        try:
            transaction.end()
        finally:
            self._thread_state.transaction = None

    @contextmanager
    def _guard_transaction(self, transaction: Transaction) -> Iterator[None]:
        """Make a concurrent `close` wait for the body."""
        with transaction.mutex:
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self._is_closed:
            raise StorageError("The database is closed. Connect to it again.")
