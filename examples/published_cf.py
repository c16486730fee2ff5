"""The CF procedure as it was published, step by step, with nothing but P-trees and their root counts.

    python examples/published_cf.py

One thing differs from the paper: Davg is a cell's area over its root count, not its radius over it, so that evenly
spread rows give a consistent factor of 0. docs/cf.md says what else `method="cf"` does differently, and why.
"""

import itertools
import math

import ptreedb

DELTA = 0.3
DISTANCE_FACTOR = 2.5
SIZE_FACTOR = 0.1
SEED_ROWS = 4

DENSE = list(itertools.product(range(8), repeat=2))
SPARSE = list(itertools.product(range(32, 48, 2), repeat=2))
ISOLATED = [(8, 3), (15, 14), (48, 40), (63, 62)]
ROWS = DENSE + SPARSE + ISOLATED

table = ptreedb.connect().load("points", {"x": [x for x, _ in ROWS], "y": [y for _, y in ROWS]})
x, y = table["x"], table["y"]


def get_cell(row, bits):
    """The HOBit cell: the rows that agree with one on all but the lowest bits."""
    return table.neighborhood({"x": row[0], "y": row[1]}, hobit=bits)


def get_box(row, radius):
    """An AND of four inequality P-trees."""
    return (x >= row[0] - radius) & (x <= row[0] + radius) & (y >= row[1] - radius) & (y <= row[1] + radius)


def compute_davg(row, bits):
    return 4**bits / get_cell(row, bits).root_count


def expand_cell(row):
    """Widen a row's cell while the consistent factor stays within DELTA, and return the last cell's bits."""
    bits = next(bits for bits in itertools.count() if get_cell(row, bits).root_count >= SEED_ROWS)
    print(f"  {bits} bits: root count {get_cell(row, bits).root_count}")
    while True:
        inner, outer = compute_davg(row, bits), compute_davg(row, bits + 1)
        factor = abs(inner - outer) / (inner + outer)
        print(f"  {bits + 1} bits: root count {get_cell(row, bits + 1).root_count}, CF {factor:.2f}")
        if factor > DELTA:
            return bits
        bits += 1


unprocessed = x.nulls | ~x.nulls
outliers = x.nulls
while unprocessed.root_count:
    start = table.rows(unprocessed).fetchall()[0]
    print(f"PU has root count {unprocessed.root_count}. Expand {start}:")
    bits = expand_cell(start)
    region, spacing = get_cell(start, bits), math.sqrt(compute_davg(start, bits))
    ring = get_cell(start, bits + 1) & ~region & unprocessed
    print(f"  PCR has root count {region.root_count}, and its ring {ring.root_count}")

    for row in table.rows(ring).fetchall():
        overlap_count, wider_box = (
            (get_box(row, spacing) & region).root_count,
            get_box(row, DISTANCE_FACTOR * spacing),
        )
        if overlap_count:
            region |= get_box(row, 0)
            print(f"  {row} merges: its box AND PCR has root count {overlap_count}")
        elif not (wider_box & region).root_count and wider_box.root_count <= SIZE_FACTOR * region.root_count:
            outliers |= get_box(row, 0)
            print(
                f"  {row} is an outlier: its wider box misses PCR, and has root count {wider_box.root_count}"
            )

    unprocessed &= ~region & ~outliers
    print(f"  PU AND NOT PCR, less the outliers, has root count {unprocessed.root_count}")

print("Outliers:", table.rows(outliers).fetchall())
print('By method="cf":', table.rows(table.outliers("cf").ptree(is_outlier=True)).fetchall())
