"""Convert a server's text output to the Arrow types of its declared column types.

Text costs far less than a Python object for each value, and exists for every type. Each reader makes its server
print every digit.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.databases.statistics import Statistics, trim_fractions
from ptreedb.ingest.inference.vectors import parse_vectors
from ptreedb.planes.types import INFINITE_DATE, INFINITE_TIME

SPOOL_MEMORY_BYTES = 32 << 20
CYCLE_YEARS, CYCLE_DURATION = 400, timedelta(days=146_097)  # The Gregorian calendar's period.
ARRAY_ELEMENT = re.compile(r'"((?:[^"\\]|\\.)*+)"|([^,{}]+)', re.DOTALL)


def convert_batches(
    text_batches: Iterable[Sequence[pa.StringArray]],
    schema: pa.Schema,
    statistics: Mapping[int, Statistics],
    context: LoadContext,
) -> pa.RecordBatchReader:
    """Convert batches of text columns to the types of `schema`.

    The columns whose indexes are in `statistics` get their types from their values. In that case the rows are
    spooled to a temporary file first, because a second run of the query could return other values.
    """
    if statistics:
        spool = context.resources.enter_context(tempfile.SpooledTemporaryFile(SPOOL_MEMORY_BYTES))  # noqa: SIM115
        text_schema = pa.schema((name, pa.string()) for name in schema.names)
        with pa.ipc.new_stream(spool, text_schema) as writer:
            context.row_count = 0
            for columns in text_batches:
                for index, column_statistics in statistics.items():
                    column_statistics.add(columns[index], schema.field(index).type)
                writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=text_schema))
                context.row_count += len(columns[0])
                context.progress.update(f"Read {context.row_count:,} rows")
        for index, column_statistics in statistics.items():
            schema = schema.set(index, column_statistics.choose_field(schema.field(index), context.notes))
        spool.seek(0)
        text_batches = (batch.columns for batch in pa.ipc.open_stream(spool))

    def generate_batches() -> Iterator[pa.RecordBatch]:
        for columns in text_batches:
            arrays = context.workers.map(
                lambda pair: _parse_column(*pair), list(zip(columns, schema, strict=True))
            )
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, generate_batches())


def decode_hexadecimal(texts: pa.StringArray) -> pa.BinaryArray:
    r"""Return the bytes of the hexadecimal `texts`, with or without PostgreSQL's prefix `\x`."""
    values = [None if text is None else bytes.fromhex(text.removeprefix("\\x")) for text in texts.to_pylist()]
    return pa.array(values, pa.binary())


def _parse_column(texts: pa.StringArray, field: pa.Field) -> pa.Array:
    try:
        if pa.types.is_list(field.type):
            is_vector = pc.starts_with(texts, "[").true_count > 0
            return parse_vectors(texts, field.type) if is_vector else _parse_arrays(texts, field)
        if pa.types.is_binary(field.type):
            return decode_hexadecimal(texts)
        if pa.types.is_interval(field.type):
            return pa.array([text and _parse_interval(text) for text in texts.to_pylist()], field.type)
        if pa.types.is_decimal(field.type):  # Arrow counts trailing zeros toward its limit on digits.
            texts = trim_fractions(texts)
        return (
            _parse_temporal(texts, field.type) if pa.types.is_temporal(field.type) else texts.cast(field.type)
        )
    except (ValueError, OverflowError) as error:
        raise LoadError(
            f"Column {field.name!r} has a value that {field.type} cannot represent: {error}. Cast it in a query."
        ) from None


def _parse_arrays(texts: pa.StringArray, field: pa.Field) -> pa.Array:
    """Parse PostgreSQL's arrays of one dimension, such as `{1,NULL}` and `{a,"b c"}`."""

    def split_elements(text: str) -> list[str | None]:
        return [
            None if plain == "NULL" else plain or re.sub(r"(?s)\\(.)", r"\1", quoted)
            for quoted, plain in ARRAY_ELEMENT.findall(text)
        ]

    lists = pa.array([text and split_elements(text) for text in texts.to_pylist()], pa.list_(pa.string()))
    elements = _parse_column(lists.values, field.with_type(field.type.value_type))
    return pa.ListArray.from_arrays(lists.offsets, elements, mask=lists.is_null())


def _parse_interval(text: str) -> tuple[int, int, int]:
    """Return the months, days and nanoseconds of an interval such as `1 year -2 mons +3 days -04:05:06.5`."""
    if text.endswith("infinity"):
        raise ValueError(f"{text!r} is not a finite interval")
    counts = Counter({unit: int(count) for count, unit in re.findall(r"(\S+) (year|mon|day)", text)})
    seconds = Decimal(0)
    if time := re.search(r"(-?)(\d+):(\d+):([\d.]+)", text):
        seconds = (int(time[2]) * 3600 + int(time[3]) * 60 + Decimal(time[4])) * (-1 if time[1] else 1)
    return counts["year"] * 12 + counts["mon"], counts["day"], int(seconds * 10**9)


def _parse_temporal(texts: pa.StringArray, type_: pa.DataType) -> pa.Array:
    """Parse dates, times or timestamps. A timestamp with a zone is printed in UTC, without the zone."""
    if pa.types.is_time(type_):
        return pc.utf8_replace_slice(texts, 0, 0, "1970-01-01 ").cast(pa.timestamp("us")).cast(type_)
    is_date = pa.types.is_date(type_)
    infinity = np.int32(INFINITE_DATE) if is_date else np.int64(INFINITE_TIME)
    infinities = to_arrow(np.array([infinity, -infinity]), arrow_type=type_)
    infinite = infinities.take(pc.index_in(texts, text_to_arrow(["infinity", "-infinity"])))
    finite = pc.if_else(infinite.is_null(), texts, pa.nulls(len(texts), pa.string()))
    try:
        values = finite.cast(type_ if is_date else pa.timestamp("us"))
    except pa.ArrowInvalid:  # Arrow parses only four-digit years of the common era.
        unit = timedelta(days=1) if is_date else timedelta(microseconds=1)
        ticks = [text and _parse_ticks(text, unit) for text in finite.to_pylist()]
        values = pa.array(ticks, pa.int32() if is_date else pa.int64())
    return pc.coalesce(infinite, values.cast(type_))


def _parse_ticks(text: str, unit: timedelta) -> int:
    """Return the count of `unit` since 1970 for an ISO date or timestamp of any year, which may end in ` BC`."""
    year_text, _, remainder = text.removesuffix(" BC").partition("-")
    year = 1 - int(year_text) if text.endswith(" BC") else int(year_text)
    cycle_count, year_offset = divmod(year - 2000, CYCLE_YEARS)
    try:
        elapsed = datetime.fromisoformat(f"{2000 + year_offset}-{remainder}") - datetime(1970, 1, 1)
    except ValueError:
        raise ValueError(f"{text!r} is not a valid date") from None
    ticks = elapsed // unit + cycle_count * (CYCLE_DURATION // unit)
    if ticks >= INFINITE_TIME:
        raise ValueError(f"{text!r} is out of range")
    return ticks
