"""Time as context: tests of each value against the earlier and adjacent rows of its series.

timeline   orders the rows by group and time, and decides whether a table is a series
forecast   each value's expectation: seasonal profile, local level and trend
residuals  evidence from the residuals, for single rows and for runs of rows
outages    evidence from runs of NULLs, stuck values and gaps
analysis   runs the tests on every column, and retains each row's strongest
"""
