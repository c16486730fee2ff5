"""Commits on platforms and file systems whose system calls differ from those of Linux."""

import errno
import fcntl
import os
from types import SimpleNamespace

import pytest

from ptreedb.errors import StorageError
from ptreedb.storage import Store, sync
from tests.storage.helpers import make_reader, read_tables


@pytest.mark.parametrize(
    ("error_number", "expected_calls"), [(None, ["full"]), (errno.ENOTSUP, ["full", "fsync"])]
)
def test_commit_on_macos_uses_full_fsync(store, monkeypatch, error_number, expected_calls):
    calls = []

    def record_call(descriptor, command):
        calls.append(command)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(sync, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(sync, "fcntl", SimpleNamespace(fcntl=record_call, F_FULLFSYNC="full"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    store.create_table("t", make_reader(x=[1]))
    assert (
        calls == expected_calls * 4
    )  # The segment, the manifest, and the directory before and after the rename.


def test_write_without_flock_is_refused(store, directory, monkeypatch):
    def fail_flock(descriptor, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    store.create_table("t", make_reader(x=[1]))
    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with pytest.raises(StorageError, match="does not support flock"):
        store.append_rows("t", make_reader(x=[2]))
    assert read_tables(Store(directory)) == {"t": [(1, 0)]}
