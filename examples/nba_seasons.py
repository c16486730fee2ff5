"""Which NBA seasons were the most outlying?

    python examples/nba_seasons.py nba_player_seasons.csv

The file is the regular-season table of databaseBasketball.com, with a row for each player and year.
"""

import sys

import ptreedb

seasons = ptreedb.connect().load("seasons", sys.argv[1])

# On all rows, the reasons are mostly `oreb 0` and `dreb 0`: old seasons hold 0 for what was not recorded.
print(seasons.outliers("mst", top=5))

# Every statistic is recorded from 1979. A traded player's TOT row repeats his others.
modern = (seasons["year"] >= 1979) & (seasons["team"] != "TOT")
print(seasons.outliers("mst", where=modern, exclude="year", top=20))
