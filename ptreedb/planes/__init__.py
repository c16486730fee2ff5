"""Columns as bit planes: encoding and decoding, predicates, and aggregates computed from root counts."""

from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.composite import create_constant_chunk, encode_chunk, open_chunk
from ptreedb.planes.update import update_chunk

__all__ = ["PlaneColumn", "create_constant_chunk", "encode_chunk", "open_chunk", "update_chunk"]
