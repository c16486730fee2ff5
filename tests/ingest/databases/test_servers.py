import math
import socket
import threading
import traceback
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pytest

import ptreedb
from ptreedb.ingest import open_source
from ptreedb.ingest.databases import mysql
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Store
from tests.support.ingest import read_source
from tests.support.servers import PASSWORD

MANY_ROWS = {
    "postgresql": "SELECT i, repeat('x', 100) AS pad FROM generate_series(1, {}) i",
    "mysql": "SELECT seq AS i, repeat('x', 100) AS pad FROM seq_1_to_{}",
}


@pytest.fixture(scope="module", params=["postgresql", "mariadb"])
def server(request):
    server = request.getfixturevalue(request.param)
    server.execute(
        "DROP TABLE IF EXISTS orders",
        "CREATE TABLE orders (id int, amount numeric(12, 2), city varchar(20))",
        "INSERT INTO orders VALUES (1, 10.50, 'Tromsø'), (2, NULL, ''), (3, -0.05, NULL)",
    )
    return server


def capture_error(source, **options):
    with pytest.raises(ptreedb.Error) as caught:
        read_source(source, **options)
    assert "\n" not in str(caught.value)
    return "".join(traceback.format_exception(caught.value, limit=0))


def test_table_keeps_decimals_nulls_and_empty_text(server):
    loaded = read_source(server.build_url(), table="ORDERS")
    assert loaded.types["amount"] == "decimal128(12, 2)"
    assert loaded.columns == {
        "id": [1, 2, 3],
        "amount": [Decimal("10.50"), None, Decimal("-0.05")],
        "city": ["Tromsø", "", None],
    }


@pytest.mark.parametrize("ending", ["", ";\n", " -- a comment"])
def test_query_accepts_trailing_comment_or_semicolon(server, ending):
    query = f"SELECT id, id, amount * 2 AS twice FROM orders WHERE city LIKE 'T%'{ending}"
    assert read_source(server.build_url(), query=query).columns == {
        "id": [1],
        "id_1": [1],
        "twice": [Decimal(21)],
    }


def test_empty_result_keeps_its_types(server):
    loaded = read_source(server.build_url(), query="SELECT amount, city FROM orders WHERE id < 0")
    assert (len(loaded.table), loaded.types) == (0, {"amount": "decimal128(12, 2)", "city": "string"})


def test_rows_come_in_order_over_several_batches(server):
    table = read_source(server.build_url(), query=MANY_ROWS[server.scheme].format(100_000)).table
    assert table["i"].num_chunks > 1
    assert table["i"].to_pylist() == list(range(1, 100_001))


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM orders",
        "DROP TABLE orders",
        "SELECT 1; DELETE FROM orders",
        "SELECT 1) t; COMMIT; DELETE FROM orders; SELECT * FROM (SELECT 1",
        "DELETE FROM orders RETURNING id",
    ],
)
def test_write_query_is_rejected(server, query):
    assert "cannot be read" in capture_error(server.build_url(), query=query)
    assert server.execute("SELECT count(*) FROM orders") == [(3,)]


def test_unknown_table_or_database_is_rejected(server):
    assert "Unknown table 'order'. Did you mean 'orders'?" in capture_error(server.build_url(), table="order")
    assert "Unknown table" in capture_error(server.build_url(), table="orders; DROP TABLE orders")
    assert "shpo" in capture_error(server.build_url(database="shpo"), table="orders")


def test_wrong_password_is_named_but_not_shown(server):
    message = capture_error(server.build_url(password="n0t-th1s"), table="orders")
    assert "password" in message
    assert "n0t-th1s" not in message


@pytest.mark.parametrize(
    "password", ["hun/ter", "hun?ter", "hun@t/er", "hun[ter", "hun%ter", "hun#ter", "hun ter"]
)
def test_password_that_is_not_encoded_is_not_shown(server, password):
    assert "hun" not in capture_error(
        server.build_url(password="X").replace(":X@", f":{password}@"), table="orders"
    )


def test_password_is_read_from_the_environment(server, monkeypatch):
    monkeypatch.setenv({"postgresql": "PGPASSWORD", "mysql": "MYSQL_PWD"}[server.scheme], PASSWORD)
    assert len(read_source(server.build_url(password=None), table="orders").table) == 3


def test_password_is_not_stored(server, tmp_path):
    with ptreedb.connect(tmp_path / "db") as db:
        notes = db.load("orders", server.build_url(), table="orders").notes
    stored = b"".join(path.read_bytes() for path in (tmp_path / "db").rglob("*") if path.is_file())
    assert b"Troms" in stored
    assert b"w0rd" not in stored + str(notes).encode()


def test_refused_connection_is_reported(server):
    with socket.socket() as unresponsive:
        unresponsive.bind(("127.0.0.1", 0))
        url = server.build_url().replace(str(server.port), str(unresponsive.getsockname()[1]))
        assert "refused" in capture_error(url, table="orders")


def test_lost_connection_leaves_the_database_unchanged(server, tmp_path):
    store = Store(tmp_path / "db")
    store.create_table("t", read_source({"x": [1, 2]}).table.to_reader())
    with open_source(
        server.build_url(), ThreadPool(), query=MANY_ROWS[server.scheme].format(2_000_000)
    ) as stream:
        next(stream.batches)
        if server.scheme == "postgresql":
            server.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'reader'")
        else:
            server.execute("KILL USER reader")
        with pytest.raises(ptreedb.Error, match="connection"):
            store.create_table("t", stream.batches, replace=True)
    assert ptreedb.connect(tmp_path / "db")["t"].rows().arrow()["x"].to_pylist() == [1, 2]


@pytest.mark.filterwarnings("error")
def test_abandoned_load_does_not_fetch_remaining_rows(server):
    query = {
        "postgresql": "SELECT generate_series(1, 1e12::bigint)",
        "mysql": "SELECT seq, CAST(seq AS FLOAT) FROM seq_1_to_1000000000000",
    }[server.scheme]
    with open_source(server.build_url(), ThreadPool(), query=query) as stream:
        assert next(stream.batches)[0][0].as_py() == 1


POSTGRESQL_VALUES = [
    ("true", "bool", True),
    ("32767::int2", "int16", 32767),
    ("9223372036854775807", "int64", 2**63 - 1),
    ("0.1::float8 + 0.2", "double", 0.1 + 0.2),
    ("'-infinity'::float4", "float", -math.inf),
    ("12345678901234567890.123456789", "decimal128(38, 9)", Decimal("12345678901234567890.123456789")),
    ("1e40", "double", 1e40),
    (f"{10**40 + 1}", "string", str(10**40 + 1)),
    ("1.25::numeric(60, 50)", "decimal128(38, 2)", Decimal("1.25")),
    ("1200::numeric(2, -2)", "decimal128(38, 0)", Decimal(1200)),
    ("time '24:00'", "string", "24:00:00"),
    ("'infinity'::numeric", "double", math.inf),
    ("1234.5::money", "decimal128(38, 2)", Decimal("1234.50")),
    ("date '2024-03-02'", "date32[day]", date(2024, 3, 2)),
    ("time '01:02:03.5'", "time64[us]", time(1, 2, 3, 500000)),
    ("timestamp '2024-03-02 01:02:03.000004'", "timestamp[us]", datetime(2024, 3, 2, 1, 2, 3, 4)),
    ("timestamptz '1850-03-02 01:00+01'", "timestamp[us, tz=UTC]", datetime(1850, 3, 2, tzinfo=UTC)),
    ("""E'a,"b"\\r\\n\\\\N'""", "string", 'a,"b"\r\n\\N'),
    ("'NULL'", "string", "NULL"),
    ("chr(65279) || 'a'", "string", "\ufeffa"),
    ("ARRAY[1, NULL]", "list<item: int32>", [1, None]),
    ("ARRAY[date '2024-03-02']", "list<item: date32[day]>", [date(2024, 3, 2)]),
    ("ARRAY[[1], [2]]", "string", "{{1},{2}}"),
    ("'[0:1]={1,2}'::int[]", "string", "[0:1]={1,2}"),
    ("interval '-14 mons 3 days -100:05:06.5'", "month_day_nano_interval", (-14, 3, -360_306_500_000_000)),
    ("interval '-1 day 0.000001 s'", "month_day_nano_interval", (0, -1, 1000)),
    ("""'{"a": 1}'::jsonb""", "string", '{"a": 1}'),
    ("md5('')::uuid", "string", "d41d8cd9-8f00-b204-e980-0998ecf8427e"),
]


@pytest.mark.parametrize(("literal", "type_", "value"), POSTGRESQL_VALUES)
def test_postgresql_type_keeps_its_value(postgresql, literal, type_, value):
    loaded = read_source(postgresql.build_url(), query=f"VALUES ({literal}), (NULL)")
    assert (loaded.types, loaded.columns) == ({"column1": type_}, {"column1": [value, None]})


def test_postgresql_structured_types_stay_text_on_request(postgresql):
    url, query = postgresql.build_url(), "SELECT ARRAY[1] AS a, interval '1 day' AS b, 'a'::bytea AS c"
    database = ptreedb.connect()
    database.load("t", url, query=query, types=dict.fromkeys("abc", "VARCHAR"))
    table = database.load("t", url, query=query, mode="append")
    assert table.rows().arrow().to_pylist() == [{"a": "{1}", "b": "1 day", "c": "\\x61"}] * 2


def test_postgresql_infinite_dates_are_preserved(postgresql):
    table = read_source(
        postgresql.build_url(), query="SELECT date 'infinity' AS d, timestamptz '-infinity' AS t"
    ).table
    assert (table["d"][0].value, table["t"][0].value) == (2**31 - 1, -(2**63 - 1))


def test_postgresql_bounded_numeric_with_nan_is_double(postgresql):
    loaded = read_source(postgresql.build_url(), query="VALUES (1.5::numeric(4, 1)), ('NaN'::numeric(4, 1))")
    assert str(loaded.columns["column1"]) == "[1.5, nan]"


def test_postgresql_query_runs_once(postgresql):
    query = "SELECT trunc(1 / 3.0, 1 + (random() * 15)::int) AS x"
    for _ in range(10):
        assert (
            Decimal("0.3")
            <= read_source(postgresql.build_url(), query=query).columns["x"][0]
            < Decimal("0.34")
        )


@pytest.mark.parametrize(
    "literal",
    [
        "date '0044-03-15 BC'",
        "date '4713-01-01 BC'",
        "date '0001-02-29 BC'",
        "date '5874897-12-31'",
        "timestamp '0001-12-31 23:59:59.999999 BC'",
        "timestamp '200000-02-29 01:02:03.5'",
        "timestamptz '9999-12-31 23:59:59-05'",
    ],
)
def test_postgresql_years_outside_four_digits_match_the_epoch(postgresql, literal):
    [(seconds,)] = postgresql.execute(f"SELECT extract(epoch FROM {literal})")
    column = read_source(postgresql.build_url(), query=f"VALUES ({literal}), (NULL), ('2024-06-01')").table[0]
    assert column[0].value == (seconds / 86400 if literal.startswith("date") else seconds * 10**6)
    assert (column[1].as_py(), column[2].as_py().year) == (None, 2024)


def test_postgresql_timestamp_beyond_64_bits_is_refused(postgresql):
    assert "out of range" in capture_error(postgresql.build_url(), query="SELECT timestamp '294276-01-01'")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("application_name=me@host", "me@host"), ("application%5Fname=a%26b&sslmode=disable", "a&b")],
)
def test_postgresql_url_accepts_libpq_settings(postgresql, setting, expected):
    loaded = read_source(
        f"{postgresql.build_url()}?{setting}", query="SELECT current_setting('application_name') AS x"
    )
    assert loaded.columns == {"x": [expected]}


def test_postgresql_url_tries_each_host(postgresql):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = postgresql.build_url().replace("@", f"@127.0.0.1:{closed.getsockname()[1]},")
        assert read_source(url, query="SELECT 1 AS x").columns == {"x": [1]}


def test_postgresql_ssl_true_requires_tls(postgresql):
    assert "SSL was required" in capture_error(f"{postgresql.build_url()}?ssl=true", query="SELECT 1")


def test_postgresql_qualified_table_name_is_resolved(postgresql):
    postgresql.execute('CREATE SCHEMA "Old"', 'CREATE TABLE "Old"."a ""b""" AS SELECT 1 AS x')
    assert read_source(postgresql.build_url(), table='old.a "b"').columns == {"x": [1]}


MYSQL_VALUES = [
    ("tinyint unsigned", "255", "int16", 255),
    ("int(5) zerofill", "42", "int64", 42),
    ("bigint unsigned", "18446744073709551615", "uint64", 2**64 - 1),
    (
        "decimal(30, 10)",
        "-12345678901234567890.0123456789",
        "decimal128(30, 10)",
        Decimal("-12345678901234567890.0123456789"),
    ),
    ("decimal(5, 0) unsigned", "99999", "decimal128(5, 0)", Decimal(99999)),
    ("decimal(65, 0)", "1e40", "double", 1e40),
    ("decimal(65, 0)", f"{10**40 + 1}", "string", str(10**40 + 1)),
    ("decimal(65, 30)", "12345678901234567.89", "decimal128(38, 2)", Decimal("12345678901234567.89")),
    ("float", "1234567", "float", 1234567),
    ("bit(64)", f"{2**64 - 1}", "uint64", 2**64 - 1),
    ("double", "0.1e0 + 0.2e0", "double", 0.1 + 0.2),
    ("bit(9)", "256", "uint64", 256),
    ("date", "'2024-03-02'", "date32[day]", date(2024, 3, 2)),
    ("date", "'0000-00-00'", "date32[day]", None),
    ("datetime(6)", "'2024-03-02 01:02:03.000004'", "timestamp[us]", datetime(2024, 3, 2, 1, 2, 3, 4)),
    ("timestamp NULL", "'2024-03-02 05:30'", "timestamp[us, tz=UTC]", datetime(2024, 3, 2, tzinfo=UTC)),
    ("time", "'100:00:01'", "string", "100:00:01"),
    ("text CHARACTER SET latin1", "'é'", "string", "é"),
    ("enum('a', '東')", "'東'", "string", "東"),
    ("blob", "x'00ff'", "binary", b"\x00\xff"),
    ("varbinary(4)", "x''", "binary", b""),
]


@pytest.mark.parametrize(("declared", "literal", "type_", "value"), MYSQL_VALUES)
def test_mysql_type_keeps_its_value(mariadb, declared, literal, type_, value):
    mariadb.execute(f"CREATE OR REPLACE TABLE `a ``b` (x {declared}) ENGINE=MyISAM")
    mariadb.execute(f"INSERT INTO `a ``b` VALUES ({literal}), (NULL)")
    loaded = read_source(mariadb.build_url(), table="a `b")
    assert (loaded.types, loaded.columns) == ({"x": type_}, {"x": [value, None]})
    assert ("became NULL" in loaded.notes) == (value is None)


@pytest.fixture(scope="module")
def readings_url(mariadb):
    mariadb.execute(
        "CREATE OR REPLACE TABLE readings (id int PRIMARY KEY, `x*` float, flags bit(8), note text)",
        "INSERT INTO readings VALUES (1, 123456.78, 49, 'a'), (2, 59.913868, 1, 'b'), (3, 1234567, 0, 'c')",
        "CREATE OR REPLACE VIEW computed AS SELECT coalesce(flags, flags) flags FROM readings ORDER BY id DESC",
    )
    return mariadb.build_url()


@pytest.mark.parametrize(
    ("query", "indexes"),
    [
        ("SELECT `x*`, id, id FROM readings", [0, 1, 2]),
        ("SELECT * FROM readings ORDER BY `x*` DESC -- a comment", [2, 0, 1]),
        ("SELECT * FROM readings ORDER BY `x*` LIMIT 2;", [1, 0]),
        ("SELECT * FROM readings ORDER BY `x*` FETCH FIRST 2 ROWS ONLY", [1, 0]),
        ("SELECT * FROM readings ORDER BY `x*` LOCK IN SHARE MODE", [1, 0, 2]),
        ("WITH r AS (SELECT * FROM readings) SELECT * FROM r ORDER BY id DESC", [2, 1, 0]),
        ("SELECT * FROM readings WHERE id < 3 UNION SELECT * FROM readings ORDER BY id DESC", [2, 1, 0]),
        ("SELECT * FROM readings UNION SELECT * FROM readings ORDER BY id DESC LIMIT 2", [2, 1]),
        ("/* ( */ WITH r AS (SELECT *, ') select' s FROM readings) SELECT * FROM r ORDER BY 2 LIMIT 1", [1]),
        ("(SELECT * FROM readings ORDER BY id DESC LIMIT 2)", [2, 1]),
        ("SELECT id, id, `x*` FROM readings ORDER BY id DESC LIMIT 1, 2", [1, 0]),
        ("SELECT id, max(`x*`) AS `x*` FROM readings GROUP BY id DESC", [2, 1, 0]),
    ],
)
def test_mysql_float_query_keeps_every_digit_and_the_row_order(readings_url, query, indexes):
    expected = np.array([123456.78, 59.913868, 1234567], np.float32)[indexes].tolist()
    assert read_source(readings_url, query=query).columns["x*"] == expected


def test_mysql_computed_bit_keeps_its_value(readings_url):
    assert read_source(readings_url, table="computed").columns == {"flags": [0, 1, 49]}
    query = "SELECT max(flags) a, (SELECT flags FROM readings WHERE id = 2) b, if(1, min(flags), NULL) c FROM readings"
    assert read_source(readings_url, query=query).columns == {"a": [49], "b": [1], "c": [0]}


def test_mysql_grouped_bit_expression_keeps_its_value(readings_url):
    query = "SELECT coalesce(flags, flags) a, if(id, flags, flags) b FROM readings GROUP BY id DESC"
    assert read_source(readings_url, query=query).columns == {"a": [0, 1, 49], "b": [0, 1, 49]}


def test_mysql_global_select_limit_drops_no_row(mariadb, readings_url):
    mariadb.execute("SET GLOBAL sql_select_limit = 1")
    try:
        assert len(read_source(readings_url, table="readings").table) == 3
    finally:
        mariadb.execute("SET GLOBAL sql_select_limit = DEFAULT")


def test_mysql_partial_date_is_refused(mariadb):
    mariadb.execute("CREATE OR REPLACE TABLE births (day date)", "INSERT INTO births VALUES ('1980-05-00')")
    assert "'1980-05-00' is not a valid date" in capture_error(mariadb.build_url(), table="births")


def test_mysql_password_is_sent_as_utf8(mariadb):
    mariadb.execute("GRANT SELECT ON shop.* TO euro@'127.0.0.1' IDENTIFIED BY 'pä€'")
    assert read_source(mariadb.build_url("pä€").replace("reader", "euro"), query="SELECT 1 AS x").columns == {
        "x": [1]
    }


def test_mysql_timeout_covers_the_handshake_but_not_the_query(mariadb, monkeypatch):
    monkeypatch.setattr(mysql, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        assert "timed out" in capture_error(
            f"mysql://127.0.0.1:{unresponsive.getsockname()[1]}/shop", table="orders"
        )
    connect = mysql.pymysql.connect  # A loaded machine may need longer for the real handshake.
    monkeypatch.setattr(
        mysql.pymysql, "connect", lambda **settings: connect(**settings | {"read_timeout": 1})
    )
    assert read_source(mariadb.build_url(), query="SELECT sleep(1.2) AS x").columns == {"x": [0]}


@pytest.mark.parametrize("greeting", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b"\2\0\0\0\n\0", b"\0\0\0\0"])
@pytest.mark.parametrize("scheme", ["mysql", "postgresql"])
def test_server_of_another_protocol_is_an_error(scheme, greeting):
    def send_greeting():
        with listener.accept()[0] as connection:
            connection.sendall(greeting)
        listener.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_greeting, daemon=True).start()
        assert "SQL" in capture_error(
            f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/shop", table="orders"
        )


def test_mysql_certificate_error_names_the_setting(mariadb, tmp_path):
    url = f"{mariadb.build_url()}?ssl_ca={tmp_path}/ca.pem"
    assert "Check the setting ssl_ca" in capture_error(url, table="orders")
    (tmp_path / "ca.pem").write_text("not a certificate")
    assert "The file of ssl_ca" in capture_error(url, table="orders")


@pytest.mark.parametrize(
    "settings",
    [
        "password=a&hunter",
        "password=a&hunter=2",
        "password=hunter%00",
        "password=hunter%FF",
        "port=x&password=hunter",
    ],
)
def test_invalid_setting_is_an_error_without_the_password(server, settings):
    assert "hunter" not in capture_error(f"{server.build_url(password=None)}?{settings}", table="orders")


@pytest.mark.parametrize("query", ["SELECT 1\0, 2", "SELECT '\udc80'", "", ";"])
def test_invalid_query_is_an_error(server, query):
    assert "LoadError" in capture_error(server.build_url(), query=query)


def test_postgresql_vector_type_is_read_as_float_list(postgresql):
    # A base type with pgvector's name and text format, so that the test needs no extension.
    postgresql.execute(
        "CREATE TYPE vector",
        "CREATE FUNCTION vector_in(cstring) RETURNS vector AS 'textin' LANGUAGE internal IMMUTABLE STRICT",
        "CREATE FUNCTION vector_out(vector) RETURNS cstring AS 'textout' LANGUAGE internal IMMUTABLE STRICT",
        "CREATE TYPE vector (INPUT = vector_in, OUTPUT = vector_out, LIKE = text)",
    )
    query = "SELECT * FROM (VALUES ('[0.5,-1,2.5e+10]'::vector), (NULL)) t(embedding)"
    expected = [[0.5, -1, float(np.float32(2.5e10))], None]
    assert read_source(postgresql.build_url(), query=query).columns == {"embedding": expected}
