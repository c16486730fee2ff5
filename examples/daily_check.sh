#!/bin/sh
# Append one day's metrics to a database, and check that day against the other days.
#
#     sh examples/daily_check.sh metrics.ptree metrics/2024-02-13.csv 2024-02-13
#
# It writes DAY.html. If no row is flagged, it prints nothing and exits with status 0. Otherwise it prints the flagged
# rows and exits with 3. A missing or empty file is an error, with status 1. See docs/monitoring.md.
set -eu
database=$1 file=$2 day=$3

ptreedb load "$database" metrics "$file" --mode append --quiet
ptreedb outliers "$database" --table metrics --per host --time-column time \
    --where "time::DATE = '$day'" --reference metrics \
    --flagged-only --quiet --fail-on-outliers --report "$day.html"
