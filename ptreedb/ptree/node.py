"""The pure-1 tree, and conversions between words, bitmaps and row numbers.

The leaves of a table are halved recursively. A node is pure-0, pure-1 or mixed, and stores its cardinality. A
pure node has no children, and a mixed leaf is a Roaring bitmap. Operations do not descend into pure nodes.
"""

import operator
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pyroaring import AbstractBitMap, BitMap

from ptreedb.ptree.plane_format import LEAF_BYTES, LEAF_ROWS, MAX_ARRAY_CARDINALITY

# In Roaring's portable format, a bitmap of one bitset container is this header followed by the words.
_HEADER = struct.Struct("<IIHHI")
_NO_RUN_COOKIE = 12346


class Node(NamedTuple):
    """A range of `row_count` rows, `cardinality` of them set. A mixed node has `children` or a `bitmap`."""

    row_count: int
    cardinality: int
    children: tuple[Node, ...] = ()
    bitmap: Any = None

    @property
    def is_pure(self) -> bool:
        return self.cardinality in (0, self.row_count)


def build_tree(words: np.ndarray, leaf_rows: Sequence[int]) -> Node:
    """Return the tree of `words`, int64[leaf_count, LEAF_WORDS]. `leaf_rows` has each leaf's row count."""
    if len(leaf_rows) > 1:
        split = _find_split(len(leaf_rows))
        left, right = (
            build_tree(words[:split], leaf_rows[:split]),
            build_tree(words[split:], leaf_rows[split:]),
        )
        return _build_parent(left, right)
    node = Node(sum(leaf_rows), count_bits(words))
    return node if node.is_pure else node._replace(bitmap=_words_to_bitmap(words, node.cardinality))


def flatten_tree(node: Node, words: np.ndarray, leaf_rows: Sequence[int]) -> None:
    """Set the rows of `node` in the zeroed `words`. This is the inverse of `build_tree`."""
    if node.children:
        split = _find_split(len(leaf_rows))
        flatten_tree(node.children[0], words[:split], leaf_rows[:split])
        flatten_tree(node.children[1], words[split:], leaf_rows[split:])
    elif node.bitmap:
        words[0] = _bitmap_to_words(node.bitmap)
    elif node.cardinality:
        for leaf, row_count in zip(words, leaf_rows, strict=True):
            leaf[: row_count // 64] = -1
            leaf[row_count // 64 : row_count // 64 + 1] = (1 << row_count % 64) - 1


def combine_trees(operation: Callable[[Any, Any], Any], a: Node, b: Node) -> Node:
    """Apply `operator.and_`, `or_` or `xor` to two trees over the same rows."""
    if b.is_pure:
        a, b = b, a
    if a.is_pure:
        if_clear, if_set = operation(a.cardinality > 0, False), operation(a.cardinality > 0, True)
        if if_clear == if_set:
            return Node(a.row_count, a.row_count if if_set else 0)
        return b if if_set else complement_tree(b)
    if a.children:
        pairs = zip(a.children, b.children, strict=True)
        return _build_parent(*(combine_trees(operation, *pair) for pair in pairs))
    return _build_leaf(a.row_count, operation(a.bitmap, b.bitmap))


def complement_tree(node: Node) -> Node:
    if node.bitmap:
        return _build_leaf(node.row_count, node.bitmap.flip(0, node.row_count))
    return Node(node.row_count, node.row_count - node.cardinality, tuple(map(complement_tree, node.children)))


def subtract_trees(a: Node, b: Node) -> Node:
    return combine_trees(operator.xor, a, combine_trees(operator.and_, a, b))


def format_tree(node: Node, depth: int, start: int = 0) -> Iterator[str]:
    """Yield a line for each node down to `depth`. Below a leaf, the leaf's bitmap is halved."""
    rows = f"[{start:,}, {start + node.row_count:,})"
    if node.is_pure:
        yield f"{rows} pure-{1 if node.cardinality else 0}"
        return
    yield f"{rows} mixed, count {node.cardinality:,}"
    if not depth:
        return
    left, right = node.children or _split_leaf(node)
    for child, offset, branch, indent in (left, 0, "├─ ", "│  "), (right, left.row_count, "└─ ", "   "):
        for index, line in enumerate(format_tree(child, depth - 1, start + offset)):
            yield (indent if index else branch) + line


def count_bits_per_word(words: np.ndarray) -> np.ndarray:
    return np.bitwise_count(words.view(np.uint64))


def count_bits(words: np.ndarray) -> int:
    return int(count_bits_per_word(words).sum())


def unpack_bits(words: np.ndarray) -> np.ndarray:
    """Return a boolean for each bit of `words`."""
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)


def to_bitmap(numbers: np.ndarray) -> BitMap:
    bitmap = BitMap(array("I", numbers.astype(np.uint32).tobytes()))
    bitmap.run_optimize()
    return bitmap


def to_numbers(bitmap: AbstractBitMap) -> np.ndarray:
    return np.asarray(bitmap.to_array(), np.int64)


def _find_split(count: int) -> int:
    """Return the largest power of two below `count`, so that a node's row numbers share a bit prefix."""
    return 1 << (count - 1).bit_length() - 1


def _build_parent(left: Node, right: Node) -> Node:
    node = Node(left.row_count + right.row_count, left.cardinality + right.cardinality)
    return node if node.is_pure else node._replace(children=(left, right))


def _build_leaf(row_count: int, bitmap: BitMap) -> Node:
    node = Node(row_count, len(bitmap))
    return node if node.is_pure else node._replace(bitmap=bitmap)


def _split_leaf(node: Node) -> tuple[Node, Node]:
    split = _find_split(node.row_count)
    left, right = node.bitmap & BitMap(range(split)), node.bitmap.shift(-split)
    return _build_leaf(split, left), _build_leaf(node.row_count - split, right)


def _words_to_bitmap(words: np.ndarray, cardinality: int) -> BitMap:
    if cardinality <= MAX_ARRAY_CARDINALITY:
        return to_bitmap(np.flatnonzero(unpack_bits(words)))
    return BitMap.deserialize(_pack_bitset_header(cardinality) + words.tobytes())


def _bitmap_to_words(bitmap: BitMap) -> np.ndarray:
    serialized = bitmap.serialize()
    if len(bitmap) > MAX_ARRAY_CARDINALITY and serialized.startswith(_pack_bitset_header(len(bitmap))):
        return np.frombuffer(serialized[-LEAF_BYTES:], np.int64)
    bits = np.zeros(LEAF_ROWS, bool)
    bits[to_numbers(bitmap)] = True
    return np.packbits(bits, bitorder="little").view(np.int64)


def _pack_bitset_header(cardinality: int) -> bytes:
    return _HEADER.pack(_NO_RUN_COOKIE, 1, 0, cardinality - 1, _HEADER.size)
