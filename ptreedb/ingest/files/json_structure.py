"""The nesting of keys in JSON records, which determines the columns."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from ptreedb.ingest.files.json_parser import check_depth

MAX_NESTED_KEYS = 200  # An object with more is a map, and stays as JSON text.

# For each key: the structure of its objects, True if it has any other value, or None if it is always null.
type Structure = dict[str, Structure | bool | None]
type KeyPath = tuple[str, ...]


def merge_structure(structure: Structure, records: Sequence[dict[str, Any]], depth: int = 1) -> None:
    """Add the keys of `records` to `structure`, in place."""
    check_depth(depth)
    for key in dict.fromkeys(chain.from_iterable(records)):
        if (existing := structure.setdefault(key, None)) is True:
            continue
        values = [value for record in records if (value := record.get(key)) is not None]
        if any(type(value) is not dict for value in values):
            structure[key] = True
        elif values:
            nested = existing or {}
            merge_structure(nested, values, depth + 1)
            structure[key] = nested if len(nested) <= MAX_NESTED_KEYS else True


def iterate_key_paths(structure: Structure) -> Iterator[KeyPath]:
    """Yield the path of each column."""
    for key, nested in structure.items():
        if nested and isinstance(nested, dict):
            yield from ((key, *path) for path in iterate_key_paths(nested))
        else:
            yield (key,)


def iterate_columns(records: Sequence[dict[str, Any] | None], structure: Structure) -> Iterator[list[Any]]:
    """Yield the values of each column, in the order of `iterate_key_paths`."""
    for key, nested in structure.items():
        values = [record.get(key) if record else None for record in records]
        if nested and isinstance(nested, dict):
            yield from iterate_columns(values, nested)
        else:
            yield values
