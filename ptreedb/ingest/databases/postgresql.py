"""Read from PostgreSQL through COPY. A type without an Arrow equivalent, such as uuid or json, is read as text."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

import psycopg
import pyarrow as pa
from pyarrow import csv

from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.databases.query import build_select_statement
from ptreedb.ingest.databases.statistics import ArrayStatistics, NumericStatistics, Statistics, TimeStatistics
from ptreedb.ingest.databases.text_values import convert_batches
from ptreedb.ingest.databases.url import CONNECT_TIMEOUT_SECONDS, ServerAddress
from ptreedb.ingest.overrides import is_text_requested
from ptreedb.planes.types import MAX_DECIMAL_PRECISION

BATCH_BYTES = 8 << 20
TYPES = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
# These are read as text if the append target or `types` asks for it.
STRUCTURED_TYPES = {
    "bytea": pa.binary(),
    "interval": pa.month_day_nano_interval(),
    **{
        f"{name}[]": pa.list_(TYPES[name])
        for name in ("int2", "int4", "int8", "float4", "float8", "date", "timestamp")
    },
    **dict.fromkeys(("text[]", "varchar[]"), pa.list_(pa.string())),
}
STATISTICS: dict[str, type[Statistics]] = {
    "numeric": NumericStatistics,
    "money": NumericStatistics,
    "time": TimeStatistics,
}
OUTPUT_EXPRESSIONS = {"bool": "{}::int", "money": "{}::numeric", "timestamptz": "{} AT TIME ZONE 'UTC'"}
SESSION_SETUP = """SELECT set_config('DateStyle', 'ISO', true), set_config('extra_float_digits', '3', true),
    set_config('synchronize_seqscans', 'off', true), set_config('IntervalStyle', 'postgres', true),
    set_config('bytea_output', 'hex', true)"""
VECTOR_TYPES_QUERY = (
    "SELECT oid FROM pg_type WHERE typname IN ('vector', 'halfvec') AND typtype = 'b'"  # pgvector
)
CATALOG_QUERY = """SELECT nspname, relname, pg_table_is_visible(c.oid)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'v', 'm', 'p', 'f') AND nspname !~ '^(pg_|information_schema$)'"""


def read_table(address: ServerAddress, context: LoadContext) -> pa.RecordBatchReader:
    """Return the rows that the option `table` or `query` selects, from one snapshot."""
    with _translate_errors():
        connection = context.resources.enter_context(closing(_connect(address)))
        connection.read_only, connection.isolation_level = True, psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute(SESSION_SETUP)
        select = build_select_statement(context, lambda: connection.execute(CATALOG_QUERY))
        # Preparing refuses a second statement, which could end the read-only transaction.
        columns = connection.execute(f"SELECT * FROM ({select}) t LIMIT 0", prepare=True).description or []
        if not columns:
            return pa.table({}).to_reader()
        rows = f"({select}) t({', '.join(f'c{index}' for index in range(len(columns)))})"
        values = [
            OUTPUT_EXPRESSIONS.get(_get_type_name(column), "{}").format(f"c{index}")
            for index, column in enumerate(columns)
        ]
        vector_oids = {oid for (oid,) in connection.execute(VECTOR_TYPES_QUERY)}
    fields, statistics = [], dict[int, Statistics]()
    for index, column in enumerate(columns):
        type_name, type_ = _get_type_name(column), _get_declared_type(column)
        if column.type_code in vector_oids:
            type_ = pa.list_(pa.float32())
        elif type_name in STATISTICS:
            statistics[index] = STATISTICS[type_name]()
        elif type_name in STRUCTURED_TYPES and not is_text_requested(column.name, context):
            type_ = STRUCTURED_TYPES[type_name]
            if pa.types.is_list(type_):
                statistics[index] = ArrayStatistics()
        fields.append((column.name, type_))
    schema = pa.schema(fields)

    def generate_text_batches() -> Generator[list[pa.StringArray]]:
        with (
            _translate_errors(),
            connection.cursor().copy(f"COPY (SELECT {', '.join(values)} FROM {rows}) TO STDOUT CSV") as copy,
        ):
            text = bytearray()
            for row in copy:
                text += row
                if len(text) >= BATCH_BYTES:
                    yield _parse_csv(text, len(schema))
                    text = bytearray()
            if text:
                yield _parse_csv(text, len(schema))

    return convert_batches(
        context.resources.enter_context(closing(generate_text_batches())), schema, statistics, context
    )


def _connect(address: ServerAddress) -> psycopg.Connection:
    keywords = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    address.check_settings("PostgreSQL", [*keywords, "ssl"])
    settings = {
        "connect_timeout": str(CONNECT_TIMEOUT_SECONDS),
        "dbname": address.database,
    } | address.settings
    if (ssl := settings.pop("ssl", None)) is not None:  # JDBC's spelling, which libpq accepts in a URL.
        if ssl != "true":
            raise LoadError("The setting ssl accepts only 'true'. Use sslmode, such as sslmode=disable.")
        settings.setdefault("sslmode", "require")
    try:
        return psycopg.connect(psycopg.conninfo.make_conninfo("", **settings | {"client_encoding": "utf8"}))
    except UnicodeError:
        raise LoadError(
            "The URL has an invalid host name, or a percent-encoding that is not UTF-8."
        ) from None


def _get_type_name(column: psycopg.Column) -> str:
    type_info = psycopg.postgres.types.get(column.type_code)
    if not type_info:
        return ""
    # The lookup of an array's OID returns its element type.
    return type_info.name if type_info.oid == column.type_code else f"{type_info.name}[]"


def _get_declared_type(column: psycopg.Column) -> pa.DataType:
    precision, scale = column.precision, column.scale
    if _get_type_name(column) == "numeric" and precision and scale is not None:
        return (
            pa.decimal128(precision, scale)
            if 0 <= scale <= precision <= MAX_DECIMAL_PRECISION
            else pa.string()
        )
    return TYPES.get(_get_type_name(column), pa.string())


def _parse_csv(text: bytearray, column_count: int) -> list[pa.StringArray]:
    names = list(map(str, range(column_count)))
    # Arrow drops one byte order mark, so prepend one to protect a value that starts with it.
    table = csv.read_csv(
        pa.py_buffer(b"\xef\xbb\xbf" + text),
        csv.ReadOptions(use_threads=False, block_size=len(text) + 4, column_names=names),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return [column.chunk(0) for column in table.combine_chunks().columns]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        cause = " ".join((error.diag.message_primary or str(error)).split()).rstrip(".")
        raise LoadError(f"PostgreSQL cannot be read: {cause}.") from None
