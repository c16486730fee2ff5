"""The partitioned executor, which runs out of core or on a Dask cluster. docs/sizing.md describes the design."""
