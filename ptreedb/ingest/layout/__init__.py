"""Locate a table in a grid of cells, which represents a delimited file or a worksheet.

block          the grid, in blocks of rows
sample         the kinds of the columns, and how well each row fits them
tables         the boundaries between the tables of one grid
header         title and header detection, by comparing readings
column_names   column names from the header rows
non_data_rows  comments and repeated headers between data rows
footer         notes below the data
summaries      totals, subtotals and averages
body           the data rows, and notes on the skipped rows
"""
