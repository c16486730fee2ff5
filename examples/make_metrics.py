"""Write synthetic hourly metrics of three servers to a directory: six weeks of history, and two more days.

    python examples/make_metrics.py metrics

`requests` follows the hour of day, and is lower on weekends. 2024-02-12 has no fault, and 2024-02-13 has four.
"""

import csv
import math
import random
import sys
from datetime import datetime, timedelta
from pathlib import Path

START, DAY_COUNT, HISTORY_DAY_COUNT = datetime(2024, 1, 1), 44, 42
PEAK_REQUESTS = {"api": 900, "search": 400, "web": 1500}
FAULTS = {  # by host and hour of the last day; None removes the row
    ("web", 12): {"requests": 310},  # This would be normal at night.
    ("api", 9): {"errors": 57},
    **{("api", hour): {"latency_ms": ""} for hour in range(21, 24)},
    **dict.fromkeys(("search", hour) for hour in range(3, 9)),
}


def generate_day(day_index, rng):
    for hour in range(24):
        time = START + timedelta(days=day_index, hours=hour)
        activity = (0.6 - 0.4 * math.cos(hour / 24 * math.tau)) * (0.7 if time.weekday() >= 5 else 1)
        for host, peak in PEAK_REQUESTS.items():
            requests, latency = round(peak * activity * rng.gauss(1, 0.04)), round(rng.gauss(80, 4), 1)
            fault = FAULTS.get((host, hour), {}) if day_index == DAY_COUNT - 1 else {}
            if fault is not None:
                yield {
                    "time": time,
                    "host": host,
                    "requests": requests,
                    "latency_ms": latency,
                    "errors": 0,
                } | fault


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    output_directory, rng = Path(sys.argv[1]), random.Random(1)
    output_directory.mkdir(exist_ok=True)
    days = [list(generate_day(index, rng)) for index in range(DAY_COUNT)]
    write_rows(output_directory / "history.csv", [row for day in days[:HISTORY_DAY_COUNT] for row in day])
    for day in days[HISTORY_DAY_COUNT:]:
        write_rows(output_directory / f"{day[0]['time'].date()}.csv", day)
