import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains orders.csv."""
    shutil.copy(Path(__file__).parents[2] / "examples" / "orders.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    return tmp_path
