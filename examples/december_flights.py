"""Which of December's flights were unlike any in the rest of the year?

    python examples/december_flights.py flights.parquet

The file is the `flights` table of nycflights13 (US Bureau of Transportation Statistics; H. Wickham).
"""

import sys

import ptreedb

flights = ptreedb.connect().load("flights", sys.argv[1])
december = flights["month"] == 12

# `where` chooses the rows to score, and `reference` the history to score them against. December's flights are
# then never each other's neighbors, so one bad day cannot hide itself.
outliers = flights.outliers(
    "mst",
    where=december,
    reference=~december,
    columns=["dep_delay", "arr_delay", "air_time", "distance"],
    top=20,
)
print(outliers)

# The result is also a P-tree, so questions about it are root counts.
for airport in ("EWR", "JFK", "LGA"):
    print(f"{(outliers.ptree() & (flights['origin'] == airport)).root_count} of them left from {airport}.")
