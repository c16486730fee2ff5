"""Decides each column's role, and converts a batch to what the tests read.

Every cell gets a small integer code, by which it can be a context for other cells: 0 for NULL, else a quantile
bin or a category. A number also gets two features: a linear one, and asinh, which is a logarithm that accepts
zero and negative values.
"""

import math
import sys
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.robust import get_quantile
from ptreedb.detectors.context.sampling import Counts
from ptreedb.detectors.context.schema import Column, Kind, Schema
from ptreedb.detectors.context.vocabulary import TextEntries, Vocabulary
from ptreedb.runtime.jit import inline_kernel, kernel

BIN_FRACTIONS = np.r_[0.005, 0.02, np.arange(1, 16) / 16, 0.98, 0.995]
MAX_EDGES = 63
RELATIVE_TOLERANCE = 1e-13  # Values that differ by less are equal but for floating-point rounding.
MAX_FEATURE, MAX_LOG_INPUT = 1e15, 1e150  # Their squares are finite in float32 and in float64.
MIN_KEY_ROWS = 20
MAX_DECIMALS = 8
LOW_CODE, HIGH_CODE, OTHER_CODE = 1, 2, 3
BINARY_FEATURES = np.array([np.nan, 0.0, 1.0, np.nan])  # by code


class Role(Enum):
    MEASURE = auto()  # A number or time with more than two values.
    BINARY = auto()  # A number, time or boolean with at most two values.
    CATEGORY = auto()
    SEQUENCE = auto()  # A key of consecutive integers. It is a context, and is tested only for NULL.
    FREE_TEXT = auto()  # Mostly distinct text, such as a key. It is tested for NULL and for its pattern.
    GROUP = auto()


class Transform(NamedTuple):
    """Maps a value to the feature (value - origin) / scale, or to the asinh of that."""

    origin: float
    scale: float
    is_log: bool

    def invert(self, features: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (np.sinh(features) if self.is_log else features) * self.scale + self.origin


class NumberEncoder(NamedTuple):
    linear: Transform
    log: Transform  # Equal to `linear` for a time.
    edges: np.ndarray  # of the bins, as linear features
    resolution: float  # The typical difference between adjacent values.
    decimals: int
    time_step: int  # For a time, the ticks that all values are a multiple apart; else 0.


class BinaryEncoder(NamedTuple):
    low: float
    high: float
    counts: np.ndarray  # int64[OTHER_CODE + 1]: the non-NULL rows with each code

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        is_low, is_high = (
            np.abs(values / 2 - level / 2) <= RELATIVE_TOLERANCE * abs(level) for level in self[:2]
        )
        return np.where(is_low, LOW_CODE, np.where(is_high, HIGH_CODE, OTHER_CODE * np.isfinite(values)))


class Rows(NamedTuple):
    """An encoded batch."""

    values: np.ndarray  # float64[column_count, n]; text is an index into `text[column]`, and -1 for NULL
    codes: np.ndarray  # int32[column_count + 1, n]; the last row is scratch space for the bin of an estimate
    features: np.ndarray  # float64[2 * column_count, n]: linear at 2j and log at 2j + 1; numbers only
    positions: np.ndarray  # int64[n]: the row's position in the sample, or -1
    text: dict[int, TextEntries]
    is_reference: bool  # Whether the exact counts include these rows.

    def take_rows(self, indexes: np.ndarray) -> Rows:
        values, codes, features, positions = (array.take(indexes, axis=-1) for array in self[:4])
        return Rows(values, codes, features, positions, self.text, self.is_reference)

    def take_prefix(self, row_count: int) -> Rows:
        return self if row_count >= len(self.positions) else self.take_rows(np.arange(row_count))


class Encoder:
    def __init__(self, schema: Schema, counts: Counts, sample: np.ndarray) -> None:
        self.row_count = counts.row_count
        self.numbers: dict[int, NumberEncoder] = {}
        self.binaries: dict[int, BinaryEncoder] = {}
        self.vocabularies: dict[int, Vocabulary] = {}
        self.code_counts = np.full(len(sample) + 1, MAX_EDGES + 2)
        self.roles = [self._add_column(schema, counts, index, values) for index, values in enumerate(sample)]

        varying = (index for index, binary in self.binaries.items() if binary.counts[HIGH_CODE])
        self.input_columns = {
            *self.numbers,
            *(index for index in varying if not np.isnan(sample[index]).all()),
        }

    def _add_column(self, schema: Schema, counts: Counts, index: int, values: np.ndarray) -> Role:
        kind, values = schema.columns[index].kind, values[~np.isnan(values)]
        if index in schema.scans:
            vocabulary = Vocabulary(
                schema.columns[index], schema.scans[index], counts.entry_counts[index], values
            )
            self.vocabularies[index], self.code_counts[index] = vocabulary, vocabulary.code_count
            if kind is Kind.GROUP:
                return Role.GROUP
            return Role.FREE_TEXT if vocabulary.is_free_text else Role.CATEGORY
        low, high = float(counts.extremes[index, 0]), -float(counts.extremes[index, 1])
        value_count = counts.row_count - counts.null_counts[index]
        if not len(values) or high - low <= RELATIVE_TOLERANCE * abs(low):
            level = low if len(values) else np.nan
            self.binaries[index] = BinaryEncoder(level, level, np.array([0, value_count, 0, 0]))
            return Role.BINARY
        if counts.extreme_counts[index].sum() == value_count:
            self.binaries[index] = BinaryEncoder(low, high, np.r_[0, counts.extreme_counts[index], 0])
            return Role.BINARY
        ordered = np.sort(values)
        self.numbers[index] = _fit_number_encoder(ordered, kind, high / 2 - low / 2)
        is_dense = kind is Kind.NUMBER and MIN_KEY_ROWS <= value_count == high - low + 1
        return Role.SEQUENCE if is_dense and (np.diff(ordered) >= 1).all() else Role.MEASURE

    def encode_rows(
        self, values: np.ndarray, positions: np.ndarray, columns: Sequence[Column] | None
    ) -> Rows:
        """Encode rows of the reference or, if `columns` holds their dictionaries, new rows."""
        column_count, row_count = values.shape
        codes, features = (
            np.empty((column_count + 1, row_count), np.int32),
            np.empty((2 * column_count, row_count)),
        )
        rows = Rows(np.array(values, order="C"), codes, features, positions, {}, columns is None)
        for index in self.numbers:
            self.encode_numbers(rows, index, slice(None))
        for index, binary in self.binaries.items():
            codes[index] = binary.encode_values(rows.values[index])
            features[2 * index : 2 * index + 2] = BINARY_FEATURES.take(codes[index])
        for index, vocabulary in self.vocabularies.items():
            entries = np.where(np.isfinite(rows.values[index]), rows.values[index], -1).astype(np.int64)
            if columns is None:
                rows.text[index] = vocabulary.entries
            else:
                rows.text[index], entries = vocabulary.look_up(columns[index].dictionary, entries)
            rows.values[index], codes[index] = entries, rows.text[index].codes[entries]
        return rows

    def encode_numbers(self, rows: Rows, index: int, span: slice) -> None:
        """Compute the code and the features of column `index` from its values, for the rows in `span`."""
        linear, log, edges, *_ = self.numbers[index]
        outputs = rows.features[2 * index, span], rows.features[2 * index + 1, span], rows.codes[index, span]
        _encode_numbers(rows.values[index, span], linear, log, edges, *outputs)

    def get_linear_transform(self, index: int) -> Transform:
        if binary := self.binaries.get(index):
            return Transform(binary.low, min(binary.high - binary.low, sys.float_info.max), False)
        return self.numbers[index].linear

    def round_bounds(
        self, index: int, expected: float, low: float, high: float
    ) -> tuple[float, float, float]:
        """Round to the decimals of column `index`, or fewer: a range keeps two significant digits of its width."""
        if index in self.numbers and (time_step := self.numbers[index].time_step):
            origin = self.numbers[index].linear.origin
            expected, low, high = (
                origin + round((time - origin) / time_step, 0) * time_step for time in (expected, low, high)
            )
            return expected, low, high
        decimals = self.numbers[index].decimals if index in self.numbers else MAX_DECIMALS
        range_decimals = decimals
        if 0 < high - low < math.inf:
            exponent = math.floor(math.log10(high - low))
            range_decimals = min(decimals, max(1 - exponent, 0) if exponent < 4 else 2 - exponent)
        expected = round(expected, min(decimals, range_decimals + 1))
        return expected + 0.0, round(low, range_decimals) + 0.0, round(high, range_decimals) + 0.0


def choose_edges(ordered: np.ndarray) -> np.ndarray:
    """Return bin edges for the sorted array `ordered`: one for each of a few distinct values, else quantiles."""
    edges = ordered[1:][ordered[1:] > ordered[:-1]]
    return (
        edges if len(edges) <= MAX_EDGES else np.unique(ordered[(BIN_FRACTIONS * len(ordered)).astype(int)])
    )


def _fit_number_encoder(ordered: np.ndarray, kind: Kind, half_range: float) -> NumberEncoder:
    median, halves = get_quantile(ordered, 0.5), ordered / 2  # Differences of halves cannot overflow.
    tolerance = RELATIVE_TOLERANCE * abs(median)
    deviations = np.abs(halves - median / 2)
    deviations = np.sort(deviations[deviations > tolerance])
    scale = get_quantile(deviations, 0.5) if len(deviations) else half_range
    log = linear = Transform(median, scale, False)
    magnitudes = np.sort(np.abs(ordered[ordered != 0]))
    if kind is Kind.NUMBER and len(magnitudes):
        # asinh is linear below its scale. A small scale on a signed column would hide large values.
        if get_quantile(ordered, 0.002) > 0:
            log_scale = max(get_quantile(magnitudes, 0.02) / 30, 5e-324)
        else:
            log_scale = get_quantile(magnitudes, 0.5 if get_quantile(ordered, 0.01) < 0 else 0.3)
        log = Transform(0.0, log_scale, True)
    steps = np.diff(halves)
    steps = np.sort(steps[steps > tolerance])
    resolution = 2 * get_quantile(steps, 0.1) if len(steps) else 0.0
    with np.errstate(over="ignore"):
        edges = choose_edges(((ordered - median) / scale).clip(-MAX_FEATURE, MAX_FEATURE))
    time_step = int(np.gcd.reduce((2 * steps).astype(np.int64))) if kind is Kind.TIME else 0
    return NumberEncoder(linear, log, edges, resolution, _count_decimals(ordered, scale), time_step)


def _count_decimals(ordered: np.ndarray, scale: float) -> int:
    """Return the fewest decimals that represent 95% of the values or, if there are none, 7 digits of `scale`."""
    values = ordered[:: len(ordered) // 128 + 1].clip(-MAX_FEATURE, MAX_FEATURE)
    scaled = values * 10.0 ** np.arange(MAX_DECIMALS + 1)[:, None]
    is_sufficient = (np.abs(scaled - scaled.round()) <= 1e-12 * np.abs(scaled)).mean(axis=1) >= 0.95
    return (
        int(is_sufficient.argmax()) if is_sufficient.any() else 6 - math.floor(math.log10(max(scale, 5e-324)))
    )


@inline_kernel
def apply_transform(value: float, transform: Transform) -> float:
    limit = MAX_LOG_INPUT if transform.is_log else MAX_FEATURE
    feature = min(max((value - transform.origin) / transform.scale, -limit), limit)
    if transform.is_log:
        return math.copysign(math.log(abs(feature) + math.sqrt(feature * feature + 1)), feature)
    return feature


@kernel
def assign_bins(features: np.ndarray, edges: np.ndarray, codes: np.ndarray) -> None:
    """Set each code to 0 for NaN, else to 1 plus the number of `edges` at or below the feature."""
    for row in range(len(features)):
        codes[row] = not np.isnan(features[row])
    for edge in edges:
        for row in range(len(features)):
            codes[row] += features[row] >= edge


@kernel
def _encode_numbers(
    values: np.ndarray,
    linear: Transform,
    log: Transform,
    edges: np.ndarray,
    linear_features: np.ndarray,
    log_features: np.ndarray,
    codes: np.ndarray,
) -> None:
    for row in range(len(values)):
        is_valid = np.isfinite(values[row])
        linear_features[row] = apply_transform(values[row], linear) if is_valid else np.nan
        log_features[row] = apply_transform(values[row], log) if is_valid else np.nan
    assign_bins(linear_features, edges, codes)
