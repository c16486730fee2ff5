"""Format Arrow tables for display, and write them to files.

formatting: values as text
terminal, html_table: a table as text and as HTML
writers, excel: CSV, JSON, Parquet, Arrow and Excel files
axes, plots, series_plot, neighbor_table, html_report: the figures, explanations and report of an outlier ranking
"""
