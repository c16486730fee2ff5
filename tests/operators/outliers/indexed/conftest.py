import pytest

from ptreedb.operators.outliers import planner
from ptreedb.operators.outliers.indexed import isolated, run, selection, view
from ptreedb.storage import index


@pytest.fixture
def index_runs(monkeypatch):
    """Make the planner use an index at any size, in segments of 500 rows. Return the result of each attempt."""
    results = []

    def execute_and_record(*arguments):
        results.append(run.execute_plan(*arguments))
        return results[-1]

    monkeypatch.setattr(planner, "execute_with_index", execute_and_record)
    monkeypatch.setattr(selection, "MIN_TRAINING_ROWS", 0)
    monkeypatch.setattr(selection, "MIN_ROWS_PER_FEATURE", 0)
    monkeypatch.setattr(selection, "MIN_SELECTED_FRACTION", 0)
    for name in "MAX_DECODED_FRACTION", "MAX_CHANGED_FRACTION", "MAX_LOOKUP_FRACTION":
        monkeypatch.setattr(view, name, 100)
    monkeypatch.setattr(run, "MAX_BALL_FRACTION", 100)
    monkeypatch.setattr(isolated, "LIST_SIZE", 60)
    monkeypatch.setattr(isolated, "EXTRA_RANKS", 3)
    monkeypatch.setattr(selection, "MAX_QUERY_FRACTION", 100)
    monkeypatch.setattr(run, "MIN_PROBE_LEAVES", 1)
    monkeypatch.setattr(index, "MAX_SEGMENT_ROWS", 500)
    monkeypatch.setattr(index, "MAX_CHANGED_ROWS", 1000)
    return results
