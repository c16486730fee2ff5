"""Read from MySQL or MariaDB through an unbuffered cursor, without the driver's type conversion."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pymysql
from pymysql.constants import FIELD_TYPE, FLAG

from ptreedb.common.messages import format_list
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.databases.mysql_query import MAX_ROW_COUNT, execute_exactly
from ptreedb.ingest.databases.query import build_select_statement, fetch_column_batches
from ptreedb.ingest.databases.statistics import NumericStatistics
from ptreedb.ingest.databases.text_values import convert_batches
from ptreedb.ingest.databases.url import CONNECT_TIMEOUT_SECONDS, ServerAddress
from ptreedb.ingest.overrides import is_text_requested
from ptreedb.planes.types import MAX_DECIMAL_PRECISION

URL_SETTINGS = ("host", "port", "user", "password", "unix_socket", "charset", "ssl_ca", "ssl_cert", "ssl_key")
BINARY_CHARSET = 63
TYPES = {
    FIELD_TYPE.TINY: pa.int16(),
    FIELD_TYPE.SHORT: pa.int32(),
    FIELD_TYPE.INT24: pa.int32(),
    FIELD_TYPE.YEAR: pa.int16(),
    FIELD_TYPE.LONG: pa.int64(),
    FIELD_TYPE.LONGLONG: pa.int64(),
    FIELD_TYPE.BIT: pa.uint64(),
    FIELD_TYPE.FLOAT: pa.float32(),
    FIELD_TYPE.DOUBLE: pa.float64(),
    FIELD_TYPE.DATE: pa.date32(),
    FIELD_TYPE.DATETIME: pa.timestamp("us"),
    FIELD_TYPE.TIMESTAMP: pa.timestamp("us", "UTC"),
}
MAX_PORT = 65535
# By default, the server disconnects a client that pauses for 60 s, as one that waits for the write lock may.
SESSION_SETUP = (
    f"SET time_zone = '+00:00', net_write_timeout = 3600, sql_select_limit = {MAX_ROW_COUNT}",
    "SET SESSION TRANSACTION READ ONLY",
)
CATALOG_QUERY = """SELECT table_schema, table_name, table_schema <=> database() FROM information_schema.tables
    WHERE table_schema NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys')"""


def read_table(address: ServerAddress, context: LoadContext) -> pa.RecordBatchReader:
    """Return the rows that the option `table` or `query` selects."""
    with _translate_errors():
        connection = context.resources.enter_context(closing(_connect(address)))
        cursor = connection.cursor()
        for statement in SESSION_SETUP:
            cursor.execute(statement)

        def list_tables() -> list[tuple[str, str, bool]]:
            cursor.execute(CATALOG_QUERY)
            return [
                (schema.decode(), name.decode(), is_visible == b"1") for schema, name, is_visible in cursor
            ]

        context.resources.callback(_discard_unread_rows, cursor)
        select = build_select_statement(context, list_tables, quote="`")
        fields = execute_exactly(cursor, select, is_whole_table=context.options["query"] is None)
    schema = pa.schema(
        (
            column.name,
            pa.binary()
            if _is_blob(column) and not is_text_requested(column.name, context)
            else _get_declared_type(column),
        )
        for column in fields
    )
    statistics = {
        index: NumericStatistics()
        for index, column in enumerate(fields)
        if column.type_code == FIELD_TYPE.NEWDECIMAL and schema.types[index] == pa.string()
    }

    def generate_text_batches() -> Iterator[list[pa.StringArray]]:
        zero_dates: set[str] = set()
        with _translate_errors():
            for columns in fetch_column_batches(cursor):
                texts = list(map(_decode_values, columns, fields, strict=True))
                for index, field in enumerate(schema):
                    if pa.types.is_temporal(field.type):
                        is_zero = pc.starts_with(texts[index], "0000-00-00")
                        texts[index] = pc.if_else(is_zero, None, texts[index])
                        zero_dates.update([repr(field.name)] if is_zero.true_count else [])
                yield texts
        if zero_dates:
            context.notes.append(f"The date 0000-00-00 became NULL in {format_list(sorted(zero_dates))}.")

    return convert_batches(generate_text_batches(), schema, statistics, context)


def _discard_unread_rows(cursor: Any) -> None:
    if cursor._result:  # The driver would read them all on closing, and has no public way to skip that.
        cursor._result.unbuffered_active = False


def _connect(address: ServerAddress) -> pymysql.Connection:
    address.check_settings("MySQL", URL_SETTINGS)
    settings: dict[str, Any] = {"password": os.environ.get("MYSQL_PWD", "")} | address.settings
    port = settings.get("port", "0")
    if "," in settings.get("host", "") or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > MAX_PORT:
        raise LoadError(f"A MySQL URL takes one host, and one port from 1 to {MAX_PORT}.")
    for name in ("ssl_ca", "ssl_cert", "ssl_key"):
        if name in settings and not Path(settings[name]).is_file():
            raise LoadError(f"There is no file {settings[name]!r}. Check the setting {name}.")
    # PyMySQL would encode a str as Latin-1, but the server's own client sends UTF-8.
    password = settings["password"].encode(errors="surrogateescape")
    is_verified = "ssl_ca" in settings or None
    try:
        connection = pymysql.connect(
            **settings | {"port": int(port), "password": password, "charset": "utf8mb4"},
            database=address.database,
            ssl_verify_cert=is_verified,
            ssl_verify_identity=is_verified,
            connect_timeout=CONNECT_TIMEOUT_SECONDS,
            read_timeout=CONNECT_TIMEOUT_SECONDS,  # connect_timeout does not cover the handshake.
            cursorclass=pymysql.cursors.SSCursor,
            conv={},
            use_unicode=False,
            autocommit=None,
        )
    except OSError as error:  # The driver wraps socket errors, but not those of loading certificates.
        raise LoadError(f"The file of ssl_ca, ssl_cert or ssl_key cannot be used: {error}.") from None
    except struct.error, IndexError, AssertionError:
        raise LoadError("The server does not use the MySQL protocol. Check the host and the port.") from None
    connection._read_timeout = None  # A query may take any time. The driver has no public setter.
    return connection


def _get_declared_type(column: Any) -> pa.DataType:
    is_unsigned = bool(column.flags & FLAG.UNSIGNED)
    if column.type_code == FIELD_TYPE.NEWDECIMAL:  # Its length counts the sign and the point.
        precision = max(1, column.scale, column.length - (column.scale > 0) - (not is_unsigned))
        return pa.decimal128(precision, column.scale) if precision <= MAX_DECIMAL_PRECISION else pa.string()
    if column.type_code == FIELD_TYPE.LONGLONG and is_unsigned:
        return pa.uint64()
    return TYPES.get(column.type_code, pa.string())


def _is_blob(column: Any) -> bool:
    return bool(column.charsetnr == BINARY_CHARSET and column.type_code >= FIELD_TYPE.TINY_BLOB)


def _decode_values(values: tuple[bytes | None, ...], column: Any) -> pa.StringArray:
    if _is_blob(column):
        return pa.array([None if value is None else value.hex() for value in values], pa.string())
    return pa.array(values, pa.binary()).cast(pa.string())


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (pymysql.Error, RuntimeError, ValueError) as error:
        message = error.args[-1] if error.args else ""
        cause = " ".join(str(message).split()).rstrip(".") or "the connection was closed"
        raise LoadError(f"MySQL cannot be read: {cause}.") from None
