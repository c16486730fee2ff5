"""Which flights were the most outlying of each carrier?

    python examples/flights_by_carrier.py flights.parquet

The file is the `flights` table of nycflights13 (US Bureau of Transportation Statistics; H. Wickham).
"""

import sys

import ptreedb

flights = ptreedb.connect().load("flights", sys.argv[1])

# `per` scores each flight within its carrier. By default `mst` uses every numeric column, and the top then has
# flights whose only anomaly is a rare flight number, or a landing that wraps past midnight.
outliers = flights.outliers(
    "mst", per="carrier", top_per=1, columns=["dep_delay", "arr_delay", "air_time", "distance"]
)
print(outliers)

# What were the flights most like the first?
print(outliers.explain(outliers["rowid"][0]))
