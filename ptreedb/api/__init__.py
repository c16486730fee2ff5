"""The Python interface: databases, tables, columns, results, and the top-level functions."""
