import multiprocessing
import threading

import pytest

from ptreedb.runtime.threads import ThreadPool
from ptreedb.sql.context import DuckDBInstance


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_forked_while_a_thread_connects_can_query(monkeypatch):
    is_connecting, has_forked = threading.Event(), threading.Event()
    connect = DuckDBInstance._connect

    def connect_slowly(instance):
        is_connecting.set()
        has_forked.wait(timeout=0.3)
        return connect(instance)

    monkeypatch.setattr(DuckDBInstance, "_connect", connect_slowly)
    instance = DuckDBInstance(ThreadPool())
    thread = threading.Thread(target=instance.create_cursor)
    thread.start()
    is_connecting.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: instance.create_cursor().execute("SELECT 1")
    )
    child.start()
    has_forked.set()
    child.join(timeout=20)
    child.kill()
    thread.join()
    assert child.exitcode == 0
