"""Stream a table or a query from a SQL database, read-only.

url          URL parsing
query        the SELECT statement for the options `table` and `query`
text_values  conversion of a server's text output to Arrow
statistics   the type of a NUMERIC or TIME column, chosen from its values
mysql_query  exact output of MySQL's FLOAT and BIT values
sqlite, duckdb, postgresql, mysql    one reader each
"""

import importlib.util
import re
from pathlib import Path

import pyarrow as pa

from ptreedb.common.messages import make_missing_extra_error
from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.databases.url import ServerAddress, parse_url

# For each server: its driver's module and package. The extra has the server's name.
DRIVERS = {"postgresql": ("psycopg", '"psycopg[binary]"'), "mysql": ("pymysql", "pymysql")}


def read_url(url: str, context: LoadContext) -> pa.RecordBatchReader:
    """Return the rows of the table or query at the database `url`."""
    system, location = parse_url(url)
    if isinstance(location, Path) and not location.is_file():
        raise LoadError(f"There is no file at {redact_passwords(url)!r}. Check its name and directory.")
    return read_database(system, location, context)


def read_database(system: str, location: Path | ServerAddress, context: LoadContext) -> pa.RecordBatchReader:
    """Return the rows of a table or query. `location` is a database file or a server address."""
    inference_options = ("decimal", "date_format") if system == "sqlite" else ()
    context.check_allowed_options("a database", "table", "query", *inference_options)
    if re.search(r"[\0\ud800-\udfff]", context.options["query"] or ""):
        # A driver would truncate it, or fail.
        raise LoadError("The option query contains a NUL character or invalid Unicode. Remove it.")
    if system in DRIVERS and not importlib.util.find_spec(DRIVERS[system][0]):
        raise make_missing_extra_error(DRIVERS[system][1], system)
    return importlib.import_module(f"{__name__}.{system}").read_table(location, context)
