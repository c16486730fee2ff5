"""Write six synthetic orders in each format that the example scripts load: python ingest/samples/make_samples.py"""

import json
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter

OUTPUT_DIRECTORY = Path(__file__).parent
NAMES = ("day", "city", "amount", "items")
ROWS = [
    (date(2024, 1, 8), "Köln", 84.5, 2),
    (date(2024, 1, 15), "Zürich", 1210.25, 14),
    (date(2024, 1, 29), "Köln", None, 1),
    (date(2024, 2, 5), "Wien", 67.9, 3),
    (date(2024, 2, 12), "Zürich", -19.99, 1),
    (date(2024, 2, 26), "Wien", 102.0, 4),
]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def write_text():
    for month in (1, 2):
        lines = [NAMES, *(row for row in ROWS if row[0].month == month)]
        text = "".join(",".join(str(cell or "") for cell in line) + "\n" for line in lines)
        (OUTPUT_DIRECTORY / f"2024-{month:02}.csv").write_text(text, "utf-8")
    lines = ["Orders, first quarter", "", ";".join(NAMES)]
    for day, city, amount, items in ROWS:
        money = f"{amount:,.2f} €".translate(str.maketrans(",.", ".,")) if amount else "n/a"
        lines.append(f"{day:%d.%m.%Y};{city};{money};{items}")
    (OUTPUT_DIRECTORY / "export.csv").write_bytes(
        "\r\n".join([*lines, "", "Source: made up", ""]).encode("cp1252")
    )
    (OUTPUT_DIRECTORY / "orders.jsonl").write_text(
        "".join(json.dumps(record, default=str) + "\n" for record in RECORDS)
    )


def write_workbook():
    with xlsxwriter.Workbook(OUTPUT_DIRECTORY / "shop.xlsx", {"default_date_format": "d mmm yyyy"}) as book:
        book.add_worksheet("About").write(0, 0, "Made-up orders")
        sheet = book.add_worksheet("Orders")
        for number, row in enumerate([["Orders, first quarter"], [], NAMES, *ROWS]):
            sheet.write_row(number, 0, row)


def write_databases():
    for name in ("shop.sqlite", "shop.duckdb"):
        (OUTPUT_DIRECTORY / name).unlink(missing_ok=True)
    for connection in (
        sqlite3.connect(OUTPUT_DIRECTORY / "shop.sqlite", isolation_level=None),
        duckdb.connect(OUTPUT_DIRECTORY / "shop.duckdb", config={"default_block_size": 16384}),
    ):
        with closing(connection):
            connection.execute("CREATE TABLE orders (day DATE, city TEXT, amount DOUBLE, items INTEGER)")
            rows = [(str(day), *rest) for day, *rest in ROWS]
            connection.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", rows)


if __name__ == "__main__":
    write_text()
    write_workbook()
    write_databases()
    pq.write_table(pa.Table.from_pylist(RECORDS), OUTPUT_DIRECTORY / "orders.parquet")
