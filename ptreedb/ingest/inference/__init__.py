"""Infer each column's type from all of its text cells, for delimited files, workbooks, JSON and SQLite.

A cell's *pattern* is its text with the digits masked: `$1,234.50` and `$8,100.25` are both `$9,999.99`. A
column of numbers or dates has a few dozen patterns regardless of its length. Each pattern is parsed once, in
Python, into a *template* of digit offsets, and a kernel applies the templates to the cells.

patterns        cells -> patterns, and templates -> canonical text
numbers         number formats
temporal        date and time formats
durations       duration formats
estimates       approximate numbers, for layout detection
profile         pattern statistics of a column
hints           evidence from options and from the append target
rules           profiles -> a parser for each column, using `number_rules` and `temporal_rules`
parsers         text -> values
convert         the two passes: profile, then convert
"""
