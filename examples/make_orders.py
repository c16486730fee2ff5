"""Write orders.csv: 1,000 synthetic orders of an imaginary shop, five of them planted as outliers.

An ordinary order has a few items at about 25 each, at most 20% off, and arrives within a week.
Run `python examples/make_orders.py` to write the same file again.
"""

import csv
import random
from datetime import date, timedelta
from pathlib import Path

ORDER_COUNT = 1000
CITIES = {"Oslo": 30, "Bergen": 20, "Lisbon": 20, "Porto": 15, "Vienna": 15}
PLANTED = {
    137: {"amount": 2499.00, "items": 1},  # 24.99, typed without its point.
    402: {"amount": 1150.00, "items": 48},  # A bulk order.
    561: {"days_to_ship": 41},  # A lost parcel.
    718: {"amount": 4.10, "items": 3, "discount": 95},  # A misused coupon.
    903: {"amount": 19.90, "items": 24},  # 24 items for the price of one.
}


def generate_orders():
    rng = random.Random(1)
    for position in range(ORDER_COUNT):
        items = rng.choices(range(1, 9), weights=[24, 26, 18, 12, 8, 6, 4, 2])[0]
        discount = rng.choices([0, 5, 10, 15, 20], weights=[45, 20, 15, 10, 10])[0]
        inlier = {
            "day": date(2024, 1, 1) + timedelta(days=position * 366 // ORDER_COUNT),
            "city": rng.choices(list(CITIES), weights=list(CITIES.values()))[0],
            "amount": items * rng.uniform(18, 32) * (1 - discount / 100),
            "items": items,
            "discount": discount,
            "days_to_ship": rng.choices(range(1, 8), weights=[15, 30, 25, 14, 8, 5, 3])[0],
        }
        order = inlier | PLANTED.get(position, {})
        yield order | {"amount": f"{order['amount']:.2f}"}


if __name__ == "__main__":
    rows = list(generate_orders())
    with Path(__file__).with_name("orders.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
