"""Every example script in ingest/ loads the same six orders."""

import re
from datetime import date
from pathlib import Path

import pytest

import ptreedb

ROOT = Path(__file__).parents[2]
SERVERS = {"postgresql": "postgresql", "mysql": "mariadb"}
ORDERS = [
    (date(2024, 1, 8), "Köln", 84.5, 2),
    (date(2024, 1, 15), "Zürich", 1210.25, 14),
    (date(2024, 1, 29), "Köln", None, 1),
    (date(2024, 2, 5), "Wien", 67.9, 3),
    (date(2024, 2, 12), "Zürich", -19.99, 1),
    (date(2024, 2, 26), "Wien", 102.0, 4),
]


@pytest.mark.parametrize("script", sorted(ROOT.glob("ingest/*.sql")), ids=lambda path: path.stem)
def test_example_script_loads_the_orders(script, request, monkeypatch):
    monkeypatch.chdir(ROOT)
    statements = script.read_text()
    if script.stem in SERVERS:
        server = request.getfixturevalue(SERVERS[script.stem])
        server.execute("DROP TABLE IF EXISTS orders")
        server.execute("CREATE TABLE orders (day date, city text, amount numeric(10, 2), items int)")
        with server.connection.cursor() as cursor:
            cursor.executemany("INSERT INTO orders VALUES (%s, %s, %s, %s)", ORDERS)
        statements, count = re.subn(r"\w+://[^']*", server.build_url(), statements)
        assert count == 1
    db = ptreedb.connect()
    db.sql(statements)
    assert db.sql("SELECT day, city, amount::DOUBLE, items FROM orders").fetchall() == ORDERS
