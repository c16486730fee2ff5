-- A query on a DuckDB file, which is opened read-only.
CREATE OR REPLACE TABLE orders AS
FROM source('ingest/samples/shop.duckdb', query => 'FROM orders WHERE items > 0');
DESCRIBE orders;
