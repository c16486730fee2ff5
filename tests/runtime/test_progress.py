import io
import sys
import time

import pytest
from jupyter_client.manager import start_new_kernel

from ptreedb.runtime import progress


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "delay_seconds"), [(io.StringIO, 0), (TerminalStream, 60)])
def test_progress_is_hidden_if_redirected_or_fast(stream, delay_seconds, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay_seconds)
    bar = progress.Progress()
    bar.update("Searching", 1, 2)
    bar.close()
    assert sys.stderr.getvalue() == ""


def test_progress_is_drawn_and_erased_in_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", TerminalStream())
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    bar = progress.Progress()
    for arguments in ("Searching", 1, 2), ("Writing", 1, 4), ("Read 5 rows",):
        bar.update(*arguments)
        time.sleep(0.11)  # tqdm's minimum redraw interval.
    bar.close()
    _, searching, writing, reading, erased, remainder = sys.stderr.getvalue().split("\r")
    assert searching.split()[::2] == ["Searching", "50%"]
    assert writing.split()[::2] == ["Writing", "25%"]
    assert (reading.strip(), erased.strip(), remainder) == ("Read 5 rows", "", "")


def test_notebook_shows_progress_table_and_plot(tmp_path):
    cell = """
import ptreedb, ptreedb.runtime.progress
ptreedb.runtime.progress.DELAY_SECONDS = 0
result = ptreedb.outliers({"x": [0, 1, 3, 7, 50], "y": [1, 2, 3, 4, 9]}, top=2)
display(result, result.plot())
"""
    messages = []
    manager, client = start_new_kernel()
    try:
        client.execute_interactive(cell, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    contents = [message["content"] for message in messages]
    assert any(content.get("name") == "stderr" and "%" in content["text"] for content in contents)
    table, plot = (content["data"] for content in contents if "data" in content)
    assert "<table" in table["text/html"]
    assert "image/png" in plot
