"""Generate random tables of every stored type. Each column is drawn from a small pool of edge-case values."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa

NAMES = ["a", "b", "c", "k", "x", "Amount", "mixedCase", "two words", "select", 'q"uote', "größe", "t", "n 1"]
TEXTS = [
    "",
    "a",
    "A",
    "ab",
    "b",
    "Oslo",
    "oslo",
    "it's",
    " a",
    "a ",
    "é",
    "中",
    "😀",
    "10",
    "2",
    "%",
    "a\\b",
    "--",
]
SPECIAL_FLOATS = [math.nan, math.inf, -math.inf, -0.0, 0.0, 5e-324, 1e300, -1e300, 1.5]
BOUNDARY_TIMESTAMPS = [
    datetime(2021, 3, 28, 1),
    datetime(2021, 10, 31, 1),
    datetime(1969, 12, 31, 23, 59, 59),
]


@dataclass
class Column:
    name: str
    type: pa.DataType
    pool: list

    @property
    def family(self):
        checks = {
            "composite": lambda type_: (
                pa.types.is_nested(type_) or type_ in (pa.binary(), pa.month_day_nano_interval())
            ),
            "boolean": pa.types.is_boolean,
            "text": pa.types.is_string,
            "temporal": pa.types.is_temporal,
        }
        return next((family for family, check in checks.items() if check(self.type)), "number")


def draw_integers(rng, size):
    bits, signed = rng.choice([8, 16, 32, 32, 64, 64]), rng.random() < 0.75
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    center = rng.choice([0, 0, 0, 100, low, high, 2**53])
    pool = [center + rng.randint(-size, size) for _ in range(size)] + [low, high] * (rng.random() < 0.15)
    return pa.type_for_alias(f"{'' if signed else 'u'}int{bits}"), [min(max(v, low), high) for v in pool]


def draw_floats(rng, size):
    draw = rng.choice(
        [
            lambda: round(rng.uniform(-5, 50), 2),
            lambda: float(rng.randint(-3, 9)),
            lambda: rng.gauss(0, 10),
            lambda: rng.choice(SPECIAL_FLOATS),
        ]
    )
    type_ = rng.choice([pa.float64(), pa.float64(), pa.float32()])
    return type_, pa.array([draw() for _ in range(size)]).cast(type_, safe=False).to_pylist()


def draw_decimals(rng, size):
    precision, scale = rng.choice([(4, 1), (9, 2), (15, 3), (18, 6), (28, 10), (38, 0), (38, 20)])
    bound = rng.choice([30, 10 ** (scale + 1), 10**precision - 1])
    return pa.decimal128(precision, scale), [
        Decimal(f"{rng.randint(-bound, bound)}e-{scale}") for _ in range(size)
    ]


def draw_dates(rng, size):
    return pa.date32(), [date(2021, 3, 28) + timedelta(rng.randint(-size, size)) for _ in range(size)]


def draw_times(rng, size):
    type_ = rng.choice([pa.time64("us"), pa.time64("us"), pa.time32("s"), pa.time64("ns")])
    fractions = [0] if type_.unit == "s" else [0, 0, 500_000, 1]
    return type_, [
        time(rng.randrange(24), rng.choice([0, 30]), 0, rng.choice(fractions)) for _ in range(size)
    ]


def draw_timestamps(rng, size):
    unit, zone = rng.choice(["s", "ms", "us", "us", "ns"]), rng.choice([None, None, "UTC", "Europe/Oslo"])
    start = rng.choice(BOUNDARY_TIMESTAMPS).replace(tzinfo=UTC if zone else None)
    fractions = {"s": [0], "ms": [0, 0, 500_000]}.get(unit, [0, 0, 500_000, 1])
    steps = [
        timedelta(minutes=30 * rng.randint(-size, size), microseconds=rng.choice(fractions))
        for _ in range(size)
    ]
    return pa.timestamp(unit, zone), [start + step for step in steps]


def draw_texts(rng, size):
    return pa.string(), [rng.choice(TEXTS) + rng.choice(["", "", "", "x"]) for _ in range(size)]


def draw_booleans(rng, size):
    return pa.bool_(), [rng.random() < 0.5 for _ in range(size)]


POOL_GENERATORS = (
    [draw_integers] * 4
    + [draw_floats] * 3
    + [
        draw_decimals,
        draw_decimals,
        draw_dates,
        draw_times,
        draw_timestamps,
        draw_timestamps,
        draw_texts,
        draw_texts,
        draw_booleans,
    ]
)


def generate_table(rng):
    """Return (columns, table). Column `k` is a small integer join key in every table."""
    names = rng.sample([name for name in NAMES if name != "k"], rng.randint(3, 7))
    names += ["rowid"] * (rng.random() < 0.05)
    columns = [
        Column(name, *rng.choice(POOL_GENERATORS)(rng, rng.choice([1, 3, 3, 8, 40]))) for name in names
    ]
    columns.insert(rng.randrange(3), Column("k", pa.int32(), list(range(rng.choice([2, 5, 12])))))
    rows = rng.choice([0, 1, 7, 20, 20, 63, 64, 65, 65, 130])
    arrays = []
    for column in columns:
        null_fraction = rng.choice([0, 0, 0, 0.1, 0.1, 0.5, 1 if rng.random() < 0.2 else 0])
        values = [None if rng.random() < null_fraction else rng.choice(column.pool) for _ in range(rows)]
        array = pa.array(values, column.type)
        arrays.append(array.sort() if rng.random() < 0.2 else array)
    return columns, pa.table(arrays, [column.name for column in columns])
