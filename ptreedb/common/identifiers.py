"""Table and column identifiers. As in DuckDB, matching is case-insensitive for ASCII letters only."""

import glob
import string
from collections.abc import Iterable, Mapping
from pathlib import Path

lazy import pyarrow as pa

from ptreedb.common.messages import make_unknown_name_error

UNPARSED_SUFFIX = "_unparsed"
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def fold_identifier(name: str) -> str:
    """Return the case-folded form of `name`, for comparisons."""
    return name.lower() if name.isascii() else name.translate(_LOWER)


def get_default_column_name(position: int) -> str:
    """Return the name for an unnamed column."""
    return f"column{position + 1}"


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Name empty columns by position, and add the suffix _1, _2 and so on to duplicate names."""
    names = list(names)
    used_names = set(map(fold_identifier, names))
    suffix_counts: dict[str, int] = {}
    result = []
    for position, original in enumerate(names):
        name = base = original or get_default_column_name(position)
        if not original or fold_identifier(original) in suffix_counts:
            while fold_identifier(name) in used_names:
                suffix_counts[fold_identifier(base)] = suffix_counts.get(fold_identifier(base), 0) + 1
                name = f"{base}_{suffix_counts[fold_identifier(base)]}"
            used_names.add(fold_identifier(name))
        suffix_counts.setdefault(fold_identifier(name), 0)
        result.append(name)
    return result


def resolve_column_keys[Value](values: Mapping[str, Value], columns: Iterable[str]) -> dict[str, Value]:
    """Replace each key of `values` with the name in `columns` that it matches."""
    names_by_key = {fold_identifier(name): name for name in columns}
    for name in values:
        if fold_identifier(name) not in names_by_key:
            raise make_unknown_name_error("column", name, names_by_key.values())
    return {names_by_key[fold_identifier(name)]: value for name, value in values.items()}


def find_unparsed_columns(schema: pa.Schema) -> dict[str, str]:
    """Map the name of each non-text column to that of the text column that keeps its unparsed cells, if any."""
    text_names = {fold_identifier(field.name): field.name for field in schema if field.type == pa.string()}
    return {
        field.name: text_names[key]
        for field in schema
        if field.type != pa.string() and (key := fold_identifier(field.name + UNPARSED_SUFFIX)) in text_names
    }


def quote_identifier(name: str) -> str:
    """Quote `name` as a SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_string(text: str) -> str:
    """Quote `text` as a SQL literal. Binding a parameter instead would make DuckDB import pandas."""
    return "'" + text.replace("'", "''") + "'"


def quote_path(path: Path) -> str:
    """Quote `path` as a SQL literal, escaped so that DuckDB does not expand it as a glob pattern."""
    return quote_string(glob.escape(str(path)))
