"""Compose random layouts around a known table, and check how they load.

Run `python -m tests.support.layouts FIRST_SEED COUNT` for a large trial. Add `plain` for tables with nothing to skip.
"""

import csv
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

import openpyxl

from ptreedb import Error
from tests.support.ingest import read_source

WORDS = [
    "price",
    "weight",
    "volume",
    "margin",
    "depth",
    "income",
    "output",
    "yield",
    "speed",
    "demand",
    "stock",
    "export",
    "rainfall",
    "wage",
]
QUALIFIERS = [
    "gross",
    "net",
    "annual",
    "real",
    "mean",
    "peak",
    "retail",
    "adjusted",
    "local",
    "early",
    "late",
    "broad",
    "first",
    "second",
]
CITIES = ["Oslo", "Lyon", "Porto", "Bern", "Graz", "Turku", "Gent", "Brno", "Cork", "Split", "Bari", "Malmö"]
UNITS = ["kg", "m/s", "%", "EUR", "(tonnes)", "mm", "°C", "million", "[h]"]
TITLES = [
    "Quarterly bulletin",
    "Table 4.2: Output by region, 2019 to 2023",
    "Prices, wages and output",
    "https://example.org/statistics/tables",
    "Released 3 March 2024",
    "Back to contents",
]
SETTINGS = [
    ("Frequency", "Yearly"),
    ("Unit:", "Million euro"),
    ("Interval", 0.5),
    ("Exported", date(2024, 5, 1)),
    ("Serial number", 48213),
    ("Operator", "J. Smith"),
    ("Gain", 12),
]
NOTES = [
    ["Source: national accounts, 2024"],
    ["* provisional"],
    ["Note: figures may not add up, because they are rounded; see the methods paper."],
    ["(1) Includes estimates for the last 2 years, and excludes overseas regions."],
    ["© Statistics office"],
]
LEGEND = [["Flags"], ["p", "provisional"], ["e", "estimated"], ["Last update", date(2024, 6, 1)]]
PLACEHOLDERS = ["pending", "Pending", "TBD", "not measured", "Not yet known", "n/a", "<0.5", "error"]
TOTAL_LABELS = ["Total", "Grand total", "Summe", "Yhteensä", "Razem", "合計", "All regions", "Összesen"]


@dataclass
class GeneratedTable:
    """`key_count` columns of keys precede the numbers. `names` has a word that each column's name must contain."""

    header: list
    names: list
    rows: list
    key_count: int


def generate_table(generator, words):
    row_count, number_count = generator.choice([6, 12, 25, 60, 250]), generator.randint(2, 6)
    key_columns = {
        "day": lambda index: date(2021, 1, 1) + timedelta(index),
        "year": lambda index: 1760 + index,
        "site": lambda index: f"{generator.choice(CITIES)} {index}",
        "city": lambda _: generator.choice(CITIES),
    }
    keys = generator.choice([["day"], ["year"], ["site"], ["city"], ["day", "city"], ["city", "site"]])
    formats = [
        (generator.choice([0, 1, 2]), generator.choice([500, 90_000]), generator.choice([0.02, 0.02, -1]))
        for _ in range(number_count)
    ]
    null_fraction = generator.choice([0, 0, 0.1])

    def generate_number(column):
        scale, high, low_fraction = formats[column]
        value = round(generator.uniform(low_fraction * high, high), scale or None)
        return None if column and generator.random() < null_fraction else value

    rows = [
        [*(key_columns[key](index) for key in keys), *map(generate_number, range(number_count))]
        for index in range(row_count)
    ]
    names, padding = words[:number_count], [None] * len(keys)
    style = generator.choice(["plain", "plain", "years", "grouped", "stacked"])
    if style == "years" and keys != ["year"]:
        names = list(range(2015, 2015 + number_count))
    header = [keys + names]
    if style == "grouped":
        groups = [QUALIFIERS[index] if index % 2 == 0 else None for index in range(number_count)]
        header = generator.choice([[padding + groups, keys + names], [keys + groups, padding + names]])
    if style == "stacked":
        heights = [generator.randint(0, 6) for _ in names]
        for level in range(max(heights)):
            header.insert(0, padding + [generator.choice(QUALIFIERS) if level < h else None for h in heights])
    if generator.random() < 0.3:
        header.append(padding + generator.choices(UNITS, k=number_count))
    return GeneratedTable(header, keys + list(map(str, names)), rows, len(keys))


def format_total(table, label, rows):
    columns = list(zip(*rows, strict=True))[table.key_count :]
    return [
        label,
        *[None] * (table.key_count - 1),
        *(round(sum(filter(None, cells)), 2) for cells in columns),
    ]


def format_body(generator, table):
    style = generator.choice(["plain", "plain", "blank rows", "subtotals"])
    size = len(table.rows) if style == "plain" else max(3, len(table.rows) // generator.randint(2, 5))
    label = generator.choice(["Subtotal", "Total for group {}", "Zwischensumme", "Välisumma {}"])
    has_blank_rows, lines = style == "blank rows" or generator.random() < 0.3, []
    groups = [table.rows[start : start + size] for start in range(0, len(table.rows) - size + 1, size)]
    groups[-1] = table.rows[(len(groups) - 1) * size :]
    for number, group in enumerate(groups):
        lines += [[]] * (has_blank_rows and number > 0) + group
        if style == "subtotals":
            lines.append(format_total(table, label.format(number), group))
    if generator.random() < 0.4:
        lines += [[]] * generator.randint(0, 1) + [
            format_total(table, generator.choice(TOTAL_LABELS), table.rows)
        ]
    return lines


def generate_layout(generator):
    """Return the rows of a sheet, and its tables. A lookup table is None."""
    words = generator.sample(WORDS, len(WORDS))
    tables, lines = [generate_table(generator, words)], []

    def add_section(probability, rows, min_blank_count=0):
        if is_added := generator.random() < probability:
            lines.extend([*rows, *[[]] * generator.randint(min_blank_count, 2)])
        return is_added

    add_section(0.5, [[title] for title in generator.sample(TITLES, generator.randint(1, 3))])
    add_section(0.3, list(map(list, generator.sample(SETTINGS, generator.randint(1, 6)))))
    if add_section(0.1, [["Choose a region", "Latest", "Change"], ["Oslo", 104.5, 1.2]], 1):
        add_section(0.5, [["Go to the notes"]])
        tables.insert(0, None)
    add_section(1, tables[-1].header + format_body(generator, tables[-1]))
    add_section(0.4, generator.choices(NOTES, k=generator.choice([1, 2, 4, 120])))
    has_legend = add_section(0.1, [[], *LEGEND])
    if add_section(0.25, [[], *[["Table 5: Other figures"]] * generator.randint(0, 1)]):
        first = tables[-1]
        second = generate_table(generator, words[::-1])
        if generator.random() < 0.2:
            second = replace(first, rows=generator.sample(first.rows, len(first.rows) // 2))
        lines += second.header + format_body(generator, second)
        # A repeated header continues the table, unless a legend has ended it.
        if second.header == first.header[: len(second.header)] and not has_legend:
            first.rows = first.rows + second.rows
        else:
            tables.append(second)
    return lines, tables


def write_layout(generator, lines, path):
    if path.suffix == ".xlsx":
        book, padding = openpyxl.Workbook(), [None] * generator.choice([0, 0, 1])
        for line in lines:
            book.active.append(padding + line)
        book.save(path)
        return
    width = generator.choice([0, max(map(len, lines))])
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=generator.choice(",,;\t"))
        writer.writerows(line + [None] * (width - len(line)) for line in lines)


def is_equal(loaded, table):
    return list(map(list, zip(*loaded.columns.values(), strict=True))) == table.rows and all(
        word in name.split() for word, name in zip(table.names, loaded.columns, strict=True)
    )


def check_layout(seed, directory):
    """Return `correct`, `refused` or `misread` for the layout of `seed`. Odd seeds are written as .xlsx."""
    generator, path = random.Random(seed), directory / ("layout.xlsx" if seed % 2 else "layout.csv")
    lines, tables = generate_layout(generator)
    write_layout(generator, lines, path)
    first, *others = filter(None, tables)
    try:
        is_correct = is_equal(read_source(path, threads=1), first) and all(
            is_equal(read_source(path, threads=1, table_number=len(tables)), table) for table in others
        )
    except Error:
        return "refused"
    return "correct" if is_correct else "misread"


def generate_plain_table(generator):
    """Return the rows of a table that has one header row and nothing to skip, but has sparse rows and words."""
    cell_generators = [
        lambda index: index + 1,
        lambda index: 1990 + index,
        lambda index: date(2021, 1, 1) + timedelta(index),
        lambda _: generator.randint(0, 9),
        lambda _: round(generator.uniform(-500, 5000), 2),
        lambda _: generator.choice(CITIES),
        lambda _: generator.choice(
            [*CITIES, "Total Wine", "Average", "#4", "see: map", "Isle of Man (north and south)"]
        ),
    ]
    columns = generator.choices(cell_generators, k=generator.randint(2, 5))
    null_fraction, word_fraction = generator.choice([0, 0.1, 0.4]), generator.choice([0, 0.03, 0.1])

    def generate_cell(column, index):
        if generator.random() < word_fraction:
            return generator.choice(PLACEHOLDERS)
        return None if generator.random() < null_fraction else column(index)

    rows = [
        [generate_cell(column, index) for column in columns] for index in range(generator.choice([8, 20, 60]))
    ]
    if generator.random() < 0.3:
        rows[generator.choice([0, 3, -1])] = [generator.choice(PLACEHOLDERS), *[None] * (len(columns) - 1)]
    return [generator.sample(WORDS, len(columns)), *(row for row in rows if set(row) != {None})]


def check_plain_table(seed, directory):
    """Like `check_layout`, for the row count and the names of a plain table."""
    generator, path = random.Random(seed), directory / "plain.csv"
    names, *rows = generate_plain_table(generator)
    write_layout(generator, [names, *rows], path)
    try:
        table = read_source(path, threads=1).table
    except Error:
        return "refused"
    return "correct" if (table.column_names[: len(names)], len(table)) == (names, len(rows)) else "misread"


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:3])
    check = check_plain_table if sys.argv[3:] == ["plain"] else check_layout
    with tempfile.TemporaryDirectory() as name:
        outcomes = {seed: check(seed, Path(name)) for seed in range(first_seed, first_seed + count)}
    print(Counter(outcomes.values()), {seed: item for seed, item in outcomes.items() if item != "correct"})
