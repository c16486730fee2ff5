-- A pattern or a list of files makes one table. Columns are matched by name.
CREATE OR REPLACE TABLE orders AS
FROM 'ingest/samples/2024-*.csv';
DESCRIBE orders;
