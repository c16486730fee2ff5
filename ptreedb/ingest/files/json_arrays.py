"""Locate the records in a JSON document, in the layouts that web services and pandas write.

Every table in the document is found. Tables with similar keys are concatenated, and the parts of their paths that
differ become columns. Dissimilar tables are an error, which the option `json_path` resolves.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, zip_longest
from typing import Any

from ptreedb.common.identifiers import deduplicate_names, get_default_column_name
from ptreedb.common.messages import format_count, format_list
from ptreedb.errors import LoadError
from ptreedb.ingest.files.json_parser import Array, SpilledArray, check_depth, format_json, get_item_types
from ptreedb.ingest.inference.profile import classify_cell

Record = dict[str, Any]
JsonPath = tuple[str | int, ...]

LABEL_COLUMN = "index"
KEY_COLUMN = "key"
_PATH_STEP = re.compile(
    r"""\.?\[(?P<index>\d+|\*)\]|\.?\[(?P<quoted>"(?:[^"\\]|\\.)*"|'[^']*')\]|\.(?P<key>[^.\[]+)"""
)


@dataclass(frozen=True)
class JsonTable:
    """The records at `path`. Each call of `iterate_records` reads them from the start."""

    path: JsonPath
    row_count: int
    iterate_records: Callable[[], Iterable[Record]]
    # Siblings that contain its column names, labels, schema or shared values.
    metadata_paths: Sequence[JsonPath] = ()

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(chain.from_iterable(self.iterate_records()))


def locate_records(
    documents: SpilledArray, json_path: str | None, file_name: str, notes: list[str]
) -> JsonTable:
    """Return the records in the top-level values of a file, or in the parts that `json_path` selects."""
    has_lines = len(documents) != 1
    is_named_lines = re.search(r"\.(jsonl|ndjson)(\.\w+)?$", file_name, re.IGNORECASE)
    root: Any = documents
    if not has_lines and not (is_named_lines and get_item_types(documents) == {dict} and json_path is None):
        (root,) = documents
    selected: list[tuple[JsonPath, Any]] = [((), root)]
    if json_path is not None:
        for step in [None] * has_lines + _parse_path(json_path):
            selected = [
                ((*path, key), child)
                for path, value in selected
                for key, child in _iterate_children(value)
                if step in (None, str(key))
            ]
    tables = [table for path, value in selected for table in _find_selected_tables(value, path)]
    if not tables:
        if json_path is None:
            raise LoadError(
                f"{file_name} contains no records. Expected an array of objects, or one object per line."
            )
        choices = _describe_tables(_find_tables(next(iter(documents), None), ()))
        raise LoadError(
            f"json_path={json_path!r} selects no records in {file_name}. "
            + (f"Choose from {choices}." if choices else "Specify the path of an array of objects.")
        )
    if len(tables) > 1:
        largest_keys = max((table.keys for table in tables), key=len)
        if not all(_are_similar(table.keys, largest_keys) for table in tables):
            raise LoadError(
                f"{file_name} contains tables with different keys: {_describe_tables(tables)}. "
                f"Choose one with json_path, such as json_path={_format_path(tables[0].path)!r}."
            )
    result = _concatenate_tables(tables)
    if json_path is None and tables[0].path:
        paths = format_list(_format_path(table.path) for table in tables)
        note = f"Read {format_count(result.row_count, 'record')} at {paths} in {file_name}."
        if skipped := format_list(map(_format_path, _find_skipped_paths(root, tables))):
            note += f" Skipped the values outside the records: {skipped}."
        notes.append(note)
    return result


def _parse_path(json_path: str) -> list[str | None]:
    """Return the keys and indexes in `json_path`, with None for a wildcard."""
    text = re.sub(r"^\$(?=[.\[]|$)|\[\*\]$", "", json_path)
    text = text if text[:1] in ".[" else f".{text}"
    try:
        if not _PATH_STEP.sub("", text):
            return list(map(_parse_step, _PATH_STEP.finditer(text)))
    except json.JSONDecodeError:
        pass
    raise LoadError(
        f"""json_path={json_path!r} is not a path. Write it as $.a.b, $.a[0], $["a.b"] or $.*.b."""
    )


def _parse_step(match: re.Match[str]) -> str | None:
    if quoted := match["quoted"]:
        return json.loads(quoted) if quoted[0] == '"' else quoted[1:-1]
    step = match["index"] or match["key"]
    return None if step == "*" else step


def _format_path(path: JsonPath) -> str:
    return "$" + "".join(
        f".{key}" if str(key).isidentifier() else f"[{json.dumps(key, ensure_ascii=False)}]" for key in path
    )


def _describe_tables(tables: list[JsonTable]) -> str:
    return format_list(
        f"{_format_path(table.path)} ({format_count(table.row_count, 'record')})" for table in tables
    )


def _iterate_children(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, Array) else ()


def _are_similar(keys: frozenset[str], other: frozenset[str]) -> bool:
    return keys <= other or len(keys & other) * 2 > len(keys | other)


def _find_selected_tables(value: Any, path: JsonPath) -> list[JsonTable]:
    """Return the tables in `value`. An object that contains none is one column or one record."""
    tables = _find_tables(value, path)
    if tables or not isinstance(value, dict):
        return tables
    column, *others = value.values() or [None]
    is_column = isinstance(column, Array) or (isinstance(column, dict) and not any(map(_is_text, column)))
    table = _read_columns(value, path) if is_column and not others else None
    return [table or JsonTable(path, 1, lambda: [value])]


def _find_tables(value: Any, path: JsonPath) -> list[JsonTable]:
    check_depth(len(path))
    if isinstance(value, dict):
        return _find_object_tables(value, path)
    item_types = get_item_types(value) if isinstance(value, Array) else frozenset()
    if item_types == {dict}:
        return [JsonTable(path, len(value), lambda: (record or {} for record in value))]
    if dict in item_types and (item_types != {dict, list} or sum(type(item) is dict for item in value) > 1):
        raise LoadError(
            f"The JSON array at {_format_path(path)} mixes objects with other values. "
            "Make each item an object, or choose another array with json_path."
        )
    has_rows = item_types == {list} and not all(get_item_types(row or []) <= {dict} for row in value)
    if has_rows and (table := _read_rows(value, path)):
        return [table]
    return _find_child_tables(value, path) if list in item_types else []


def _find_object_tables(value: Record, path: JsonPath) -> list[JsonTable]:
    names, schema = value.get("columns"), value.get("schema")
    if isinstance(schema, dict) and "fields" in schema and "data" in value:
        tables = _find_child_tables({key: child for key, child in value.items() if key != "schema"}, path)
        return [replace(table, metadata_paths=[(*path, "schema")]) for table in tables]
    if isinstance(names, Array) and names and get_item_types(names) <= {str, bytes}:
        tables = []
        for key, child in value.items():
            if key != LABEL_COLUMN and (table := _read_rows(child, (*path, key), list(names))):
                tables.append(_add_labels(replace(table, metadata_paths=[(*path, "columns")]), value))
            elif key != LABEL_COLUMN:
                tables += _find_tables(child, (*path, key))
        if tables:
            return tables
    table = _read_columns(value, path) if len(value) > 1 else None
    if table is None:
        return _find_child_tables(value, path)
    cells = (cell for part in value.values() for _, cell in _iterate_children(part))
    has_scalars = any(isinstance(cell, str | bytes | bool) for cell in cells)
    if has_scalars:
        return _read_groups(value, path) or [table]
    return _find_child_tables(value, path) or [table]


def _read_groups(value: Record, path: JsonPath) -> list[JsonTable]:
    """Read objects that each hold one array of records, and repeat their other members in those records."""
    tables = []
    for key, group in value.items():
        if not isinstance(group, dict):
            return []
        names = [
            name for name, item in group.items() if isinstance(item, Array) and get_item_types(item) == {dict}
        ]
        if len(names) != 1:
            return []
        (table,) = _find_tables(group[names[0]], (*path, key, names[0]))
        members = {name: item for name, item in group.items() if name != names[0]}
        iterate_records = partial(_append_members, table, members)
        metadata_paths = [(*path, key, name) for name in group]
        tables.append(JsonTable(table.path, table.row_count, iterate_records, metadata_paths))
    return tables


def _append_members(table: JsonTable, members: Record) -> Iterator[Record]:
    names = deduplicate_names([*table.keys, *members])[len(table.keys) :]
    renamed = dict(zip(names, members.values(), strict=True))
    return (record | renamed for record in table.iterate_records())


def _find_child_tables(value: Any, path: JsonPath) -> list[JsonTable]:
    """Return the tables in the children of `value`, and any child that is a single record of such a table."""
    children = [(key, child, _find_tables(child, (*path, key))) for key, child in _iterate_children(value)]
    sibling = next(
        (table for _, _, child_tables in children for table in child_tables if table.path[:-1] == path), None
    )
    tables = []
    for key, child, child_tables in children:
        if not child_tables and sibling and isinstance(child, dict) and child.keys() == sibling.keys:
            child_tables = _find_tables([child], (*path, key))
        tables += child_tables
    return tables


def _find_skipped_paths(root: Any, tables: list[JsonTable]) -> Iterator[JsonPath]:
    used = {path for table in tables for path in (table.path, *table.metadata_paths)}
    ancestors = {path[:length] for path in used for length in range(len(path))}

    def visit_value(value: Any, path: JsonPath) -> Iterator[JsonPath]:
        if path in ancestors:
            for key, child in _iterate_children(value):
                yield from visit_value(child, (*path, key))
        elif path not in used and value not in (None, [], {}):
            yield path

    return visit_value(root, ())


def _read_rows(rows: Any, path: JsonPath, names: list[Any] | None = None) -> JsonTable | None:
    """Read arrays of equal length. Without `names`, the first row is a header if it alone is all text."""
    if not (isinstance(rows, Array) and rows and all(isinstance(row, Array) for row in rows)):
        return None
    first = next(iter(rows))
    if any(len(row) != len(names or first) for row in rows):
        return None
    has_header = not names and [all(map(_is_text, row)) for row in islice(rows, 2)] == [True, False]
    header = names or (first if has_header else map(get_default_column_name, range(len(first))))
    keys = deduplicate_names(name if isinstance(name, str) else format_json(name) for name in header)
    return JsonTable(
        path,
        len(rows) - has_header,
        lambda: (dict(zip(keys, row, strict=True)) for row in islice(rows, has_header, None)),
    )


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str) and classify_cell(cell) == "text"


def _read_columns(value: Record, path: JsonPath) -> JsonTable | None:
    """Read arrays of equal length, or objects with similar keys, whose inner or outer keys label the rows."""
    parts = list(value.values())
    first = parts[0]
    if first and all(isinstance(part, Array) and len(part) == len(first) for part in parts):
        return JsonTable(
            path, len(first), lambda: (dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True))
        )
    if not all(isinstance(part, dict) and part for part in parts):
        return None
    largest_keys = frozenset(max(parts, key=len))
    if not all(_are_similar(frozenset(part), largest_keys) for part in parts):
        return None
    # Numbers and dates are labels rather than column names. Otherwise, a column has one type, and rows
    # outnumber columns.
    inner_keys = dict.fromkeys(chain.from_iterable(parts))
    has_inner_labels, has_outer_labels = (not all(map(_is_text, keys)) for keys in (inner_keys, value))
    are_columns = all(
        len(part) == len(inner_keys) and len(get_item_types([*part.values()])) <= 1 for part in parts
    )
    rows = value
    if (has_inner_labels, are_columns and len(inner_keys) >= len(value)) > (has_outer_labels, False):
        rows = {label: {name: part.get(label) for name, part in value.items()} for label in inner_keys}
    return _add_labels(JsonTable(path, len(rows), rows.values), {LABEL_COLUMN: list(rows)})


def _add_labels(table: JsonTable, parent: Record) -> JsonTable:
    """Prepend `parent[LABEL_COLUMN]` as a column, unless it only counts the rows from 0."""
    labels = parent.get(LABEL_COLUMN)
    if not isinstance(labels, Array) or len(labels) != table.row_count:
        return table
    table = replace(table, metadata_paths=[*table.metadata_paths, (*table.path[:-1], LABEL_COLUMN)])
    if all(label in (str(index), b"%d" % index) for index, label in enumerate(labels)):
        return table
    name = deduplicate_names([*table.keys, LABEL_COLUMN])[-1]

    def iterate_records() -> Iterator[Record]:
        return ({name: label} | row for label, row in zip(labels, table.iterate_records(), strict=True))

    return replace(table, iterate_records=iterate_records)


def _concatenate_tables(tables: list[JsonTable]) -> JsonTable:
    """Return all records, with a key column for each step in which the paths of `tables` differ."""
    if len(tables) == 1:
        return tables[0]
    steps = [step for step in zip_longest(*(table.path for table in tables)) if len(set(step)) > 1]
    keys = frozenset().union(*(table.keys for table in tables))
    names = deduplicate_names([*keys, *[KEY_COLUMN] * len(steps)])[len(keys) :]

    def iterate_records() -> Iterator[Record]:
        for table, *path in zip(tables, *steps, strict=True):
            prefix = {name: None if key is None else str(key) for name, key in zip(names, path, strict=True)}
            yield from (prefix | record for record in table.iterate_records())

    return JsonTable((), sum(table.row_count for table in tables), iterate_records)
