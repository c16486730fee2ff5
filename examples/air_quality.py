"""In which hours did the air quality sensors go wrong?

    python examples/air_quality.py air_quality.csv [report.html]

The file is the Air Quality data set of the UCI Machine Learning Repository (S. De Vito et al., ENEA).
"""

import sys

import ptreedb

db = ptreedb.connect()

# The loader finds the semicolons, the decimal commas and the day-first dates. But every column has the same
# minimum, -200, which is this file's sentinel for a missing reading.
print(db.load("raw", sys.argv[1]).describe())

# With the sentinel declared, the station's outages lead the list. Readings that disagree with their row follow.
outliers = db.load("air", sys.argv[1], nulls=-200).outliers(top=20)
print(outliers)

if len(sys.argv) > 2:
    outliers.report(sys.argv[2])
