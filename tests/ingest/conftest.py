import pytest

from ptreedb.ingest.files import csv_reader
from ptreedb.ingest.inference import convert
from tests.support.ingest import read_source
from tests.support.servers import mariadb, postgresql  # noqa: F401


@pytest.fixture(scope="session")
def read_text(tmp_path_factory):
    """Return a function that writes text or bytes to a file and reads that file."""
    directory = tmp_path_factory.mktemp("text")

    def read_text(content, name="table.csv", **options):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_source(directory / name, **options)

    return read_text


@pytest.fixture
def small_chunks(monkeypatch):
    """Reduce the chunk size, so that a few thousand rows span many chunks and spill to a file."""
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr(convert, "SPILL_MEMORY_BYTES", 50_000)
