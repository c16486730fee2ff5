"""Decodes rows of one table to float64[column_count, n]. A category is its index in a sorted text dictionary."""

import copy
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ptreedb.common.arrow import get_validity, text_to_arrow, to_numpy
from ptreedb.detectors.context import Column, Kind
from ptreedb.features.categories import make_type_mismatch_error
from ptreedb.features.feature import FeatureRole, FeatureSpec, decode_features
from ptreedb.features.vectors import read_vector_column, split_vector_rows
from ptreedb.planes import PlaneColumn
from ptreedb.ptree import PTree, Selection
from ptreedb.storage import Snapshot

KEY_SEPARATOR = "', '"  # A reason quotes the whole key, which then reads 'Oslo', 'Monday'.


class TextCoder(NamedTuple):
    """Maps the stored dictionary codes of a text column to one dictionary, without decoding any row's text."""

    name: str
    dictionary: pa.Array
    segment_codes: dict[int, np.ndarray]

    @classmethod
    def from_rows(cls, column: PlaneColumn, rows: PTree) -> TextCoder:
        chunks = {each.segment: column.chunks[each.segment] for each in rows.selections}
        entries = {segment: chunk.dictionary for segment, chunk in chunks.items() if chunk.has_values}
        all_entries = pa.chunked_array(list(entries.values()), column.type)
        if len(entries) == 1:  # A stored dictionary is sorted.
            return cls(column.name, all_entries.chunk(0), dict.fromkeys(entries, np.arange(len(all_entries))))
        dictionary = _sort_distinct(all_entries)
        codes = to_numpy(pc.index_in(all_entries, dictionary).combine_chunks(), np.int32)
        offsets = np.cumsum([len(each) for each in entries.values()])
        return cls(column.name, dictionary, dict(zip(entries, np.split(codes, offsets), strict=False)))

    def read_codes(self, snapshot: Snapshot, selection: Selection, out: np.ndarray) -> None:
        if (codes := self.segment_codes.get(selection.segment)) is None:
            out.fill(np.nan)
            return
        chunk = snapshot.get_column(self.name).chunks[selection.segment]
        out[:] = codes.take(chunk.read_codes(selection), mode="clip")
        if (is_valid := chunk.read_validity(selection)) is not None:
            out[~is_valid] = np.nan


class KeyCoder(NamedTuple):
    """Codes the text of an integer label, or of a `per` key, in which NULL is an ordinary value."""

    names: tuple[str, ...]
    is_group: bool
    dictionary: pa.Array

    @classmethod
    def from_rows(cls, snapshot: Snapshot, names: tuple[str, ...], is_group: bool, rows: PTree) -> KeyCoder:
        coder = cls(names, is_group, None)
        batches = [coder._read_text(snapshot, each).unique() for each in rows.selections]
        return coder._replace(dictionary=_sort_distinct(pa.chunked_array(batches, pa.string())))

    def read_codes(self, snapshot: Snapshot, selection: Selection, out: np.ndarray) -> None:
        codes = pc.index_in(self._read_text(snapshot, selection), self.dictionary)
        out[:] = to_numpy(codes, np.int32)
        if (is_valid := get_validity(codes)) is not None:
            out[~is_valid] = np.nan

    def _read_text(self, snapshot: Snapshot, selection: Selection) -> pa.Array:
        columns = [snapshot.get_column(name).read_selection(selection) for name in self.names]
        texts = [_to_text(values) for values in columns]
        if not self.is_group:
            return texts[0]
        separator = text_to_arrow([KEY_SEPARATOR])[0]
        return pc.binary_join_element_wise(
            *texts, separator, null_handling="replace", null_replacement="NULL"
        )


class VectorCoder(NamedTuple):
    """Codes a vector that has a direction as 1. A zero vector, or one with a missing element, counts as NULL."""

    feature: FeatureSpec

    def read_codes(self, snapshot: Snapshot, selection: Selection, out: np.ndarray) -> None:
        parts = split_vector_rows(self.feature, snapshot.layout.get_rowids(selection))
        maxima = [np.abs(read_vector_column(self.feature, snapshot, part)).max(axis=0) for part in parts]
        out[:] = np.where(np.concatenate(maxima) > 0, 1, np.nan)


class TableReader:
    """Picklable. Its columns are the `features`, followed by the group key if there is `per`."""

    def __init__(
        self, snapshot: Snapshot, rows: PTree, features: Sequence[FeatureSpec], per: tuple[str, ...] = ()
    ) -> None:
        self.features = list(features)
        self._coders: dict[int, TextCoder | KeyCoder | VectorCoder] = {}
        self.columns: list[Column] = []
        for index, feature in enumerate(features):
            if feature.is_category:
                self._coders[index] = coder = _create_coder(snapshot, rows, feature)
                self.columns.append(Column(feature.name, Kind.CATEGORY, coder.dictionary))
            elif feature.is_vector:
                self._coders[index] = VectorCoder(feature)
                self.columns.append(Column(feature.name, Kind.BOOLEAN, null_text="NULL or zero"))
            else:
                self.columns.append(Column(feature.name, _get_kind(feature)))
        self.group_count = 1
        if per:
            self._coders[len(features)] = coder = KeyCoder.from_rows(snapshot, per, True, rows)
            name = ", ".join(snapshot.get_column(name).name for name in per)
            self.columns.append(Column(name, Kind.GROUP, coder.dictionary))
            self.group_count = len(coder.dictionary)

    def select_column(self, index: int) -> TableReader:
        """Return a reader of the one category or group column `index`."""
        reader = copy.copy(self)
        reader.features, reader.columns, reader._coders = [], [self.columns[index]], {0: self._coders[index]}
        return reader

    def read_values(self, snapshot: Snapshot, selections: Sequence[Selection]) -> np.ndarray:
        values, start = np.empty((len(self.columns), sum(each.row_count for each in selections))), 0
        for selection in selections:
            out, start = values[:, start : start + selection.row_count], start + selection.row_count
            first = 0
            for index in [*self._coders, len(self.columns)]:
                decode_features(self.features[first:index], snapshot, selection, out[first:index])
                if coder := self._coders.get(index):
                    coder.read_codes(snapshot, selection, out[index])
                first = index + 1
            snapshot.release_pages_if_large(selection.segment)
        return values

    def take_values(self, snapshot: Snapshot, rowids: np.ndarray) -> np.ndarray:
        selections, indexes = snapshot.layout.select_rowids(rowids)
        return self.read_values(snapshot, selections).take(indexes, axis=1)

    def format_value(self, column: int, value: float) -> str:
        """Format a value that is not text."""
        if self.features[column].is_vector:
            return "a vector"
        return self.features[column].format_values(np.array([value]))[0]


def require_comparable_keys(snapshot: Snapshot, reference: Snapshot, names: Sequence[str]) -> None:
    """Keys are compared as text, in which a boolean equals no number."""
    for name in names:
        table_type, reference_type = snapshot.get_column(name).type, reference.get_column(name).type
        if (
            pa.null() not in (table_type, reference_type)
            and (table_type, reference_type).count(pa.bool_()) == 1
        ):
            raise make_type_mismatch_error(name, table_type, reference_type)


def _create_coder(snapshot: Snapshot, rows: PTree, feature: FeatureSpec) -> TextCoder | KeyCoder:
    column = snapshot.get_column(feature.name)
    if not column.is_measurable:
        raise make_type_mismatch_error(feature.name, column.type, feature.type)
    if column.is_text:
        return TextCoder.from_rows(column, rows)
    return KeyCoder.from_rows(snapshot, (feature.name,), False, rows)


def _get_kind(feature: FeatureSpec) -> Kind:
    if feature.role in (FeatureRole.TEMPORAL, FeatureRole.TIME_OF_DAY):
        return Kind.TIME
    return Kind.BOOLEAN if pa.types.is_boolean(feature.type) else Kind.NUMBER


def _to_text(values: pa.Array) -> pa.Array:
    if values.type == pa.string():
        return values
    encoded, key_type = values.dictionary_encode(), values.type
    if pa.types.is_integer(key_type) or pa.types.is_boolean(key_type) or pa.types.is_date(key_type):
        texts = encoded.dictionary.cast(pa.string())
    else:
        texts = text_to_arrow(list(map(_format_key, encoded.dictionary.to_pylist())))
    return texts.take(encoded.indices)


def _format_key(value: object) -> str:
    """Return the same text for equal values of different types, so that a key matches the reference's."""
    match value:
        case float():  # An integer label with NULLs is a float in pandas.
            return str(value + 0.0).removesuffix(".0")
        case Decimal():
            text = f"{value:f}"
            return text.rstrip("0").removesuffix(".") if "." in text else text
        case datetime():
            instant = value.astimezone(UTC) if value.tzinfo else value
            return str(instant).removesuffix("+00:00").removesuffix(" 00:00:00")
    return str(value)


def _sort_distinct(values: pa.ChunkedArray) -> pa.Array:
    distinct = values.unique().drop_null()
    return distinct.take(pc.sort_indices(distinct))
