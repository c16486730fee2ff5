"""Build the logical plan of a query."""
