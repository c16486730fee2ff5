"""Stored leaves are Roaring containers that pyroaring reads, and kernels handle every kind of container."""

import struct
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyroaring import BitMap

from ptreedb.planes import encode_chunk
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.planes.predicates import filter_between, filter_comparison
from ptreedb.ptree.plane_format import (
    CODE_PLANE,
    IS_ARRAY,
    IS_INVERTED,
    LEAF_BYTES,
    LEAF_ROWS,
    RUN_COUNT_MASK,
)
from tests.support.columns import build_column, select_rows

DENSITIES = [0, 0.0001, 0.005, 0.02, 0.0625, 0.5, 0.97, 0.999, 1]


def generate_planes(row_count, seed):
    """Return a mask for each density, and one of long runs, in random order."""
    random = np.random.default_rng(seed)
    planes = [random.random(row_count) < density for density in DENSITIES]
    planes.append(np.arange(row_count) // 700 % 2 == 1)
    return random.permutation(planes)


def combine_planes(planes):
    """Return the integers whose bits are `planes`, after making rows 0 and 1 fix a base of 0 and a step of 1."""
    planes[:, :2] = False
    planes[0, 1] = True
    return (1 << np.arange(len(planes))) @ planes


def deserialize_leaf(data, entry, row_count):
    """Return a stored leaf's kind and rows. Only the header of Roaring's portable format is added."""
    cardinality, container, offset = entry
    if cardinality in (0, row_count):
        return "pure", BitMap(range(cardinality))
    kind, header = "bitset", struct.pack("<II", 12346, 1) + struct.pack("<HHI", 0, cardinality - 1, 16)
    if run_count := container & RUN_COUNT_MASK:
        kind, size = "run", 4 * run_count
        header = struct.pack("<HHBHHH", 12347, 0, 1, 0, cardinality - 1, run_count)
    elif container & IS_ARRAY:
        kind, size = "array", 2 * cardinality
    else:
        size = -(-row_count // 1024) * 128
    payload = data[offset : offset + size]
    if container & IS_INVERTED:
        header = struct.pack("<IIHHI", 12346, 1, 0, LEAF_ROWS - cardinality - 1, 16)
        return "inverted", BitMap.deserialize(header + payload.ljust(LEAF_BYTES, b"\xff")).flip(0, LEAF_ROWS)
    return kind, BitMap.deserialize(
        header + (payload.ljust(LEAF_BYTES, b"\0") if kind == "bitset" else payload)
    )


@pytest.mark.parametrize("row_count", [2, 65, 5000, LEAF_ROWS, 2 * LEAF_ROWS + 30_000])
def test_pyroaring_rebuilds_every_stored_plane(row_count):
    planes, kinds = generate_planes(row_count, row_count), Counter()
    is_null = (np.arange(row_count) % 40 == 39) & (np.arange(row_count) > LEAF_ROWS)
    header, buffer = encode_chunk(pa.array(combine_planes(planes), mask=is_null))
    expected = [is_null, np.zeros(row_count), *(planes & ~is_null)][: CODE_PLANE + header.encoding.width]
    data, starts = buffer.to_pybytes(), range(0, row_count, LEAF_ROWS)
    directory = np.frombuffer(data, np.int32, len(starts) * len(expected) * 3).reshape(len(starts), -1, 3)
    for plane, mask in enumerate(expected):
        actual = BitMap()
        for start, entry in zip(starts, directory[:, plane].tolist(), strict=True):
            kind, rows = deserialize_leaf(data, entry, min(LEAF_ROWS, row_count - start))
            kinds[kind] += 1
            actual |= rows.shift(start)
        assert list(actual) == np.flatnonzero(mask).tolist()
    if row_count >= LEAF_ROWS:
        assert kinds.keys() == {"pure", "array", "run", "bitset", "inverted"}


@pytest.mark.parametrize("null_density", [0, 0.001, 0.03, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_kernels_match_numpy_on_every_container(null_density, seed):
    random, row_count = np.random.default_rng(seed), LEAF_ROWS + 3000
    values, is_null = (
        combine_planes(generate_planes(row_count, seed)),
        random.random(row_count) < null_density,
    )
    column = build_column(array := pa.array(values, mask=is_null))
    assert column.read().chunk(0).equals(array)
    for low, high in np.sort(random.choice(np.unique(values), (20, 2))).tolist():
        expected = np.flatnonzero((values >= low) & (values <= high) & ~is_null)
        assert np.array_equal(filter_between(column, low, high).to_numpy(), expected)
        assert filter_comparison(column, "=", low).root_count == ((values == low) & ~is_null).sum()
    for density in 0.001, 0.5:
        mask = random.random(row_count) < density
        rows, selected = select_rows(column, mask), values[mask & ~is_null]
        actual = [compute_scalar_aggregate(function, column, rows) for function in ("sum", "min", "max")]
        assert actual == [selected.sum(), selected.min(), selected.max()]


def test_sparse_negative_zeros_round_trip():
    values = np.where(np.random.default_rng(0).random(LEAF_ROWS) < 0.03, -0.0, 0.0)
    assert np.array_equal(np.signbit(build_column(values).read()), np.signbit(values))
