"""Read a source into an Arrow table, with its notes."""

from dataclasses import dataclass

import pyarrow as pa

from ptreedb.ingest import open_source
from ptreedb.runtime.threads import ThreadPool


@dataclass
class LoadResult:
    table: pa.Table
    notes: str

    @property
    def columns(self):
        return self.table.to_pydict()

    @property
    def types(self):
        return {field.name: str(field.type) for field in self.table.schema}


def read_source(source, threads=2, **options):
    with open_source(source, ThreadPool(threads), **options) as stream:
        return LoadResult(stream.batches.read_all(), "\n".join(stream.notes))
