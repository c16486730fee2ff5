-- A table of a SQLite file, which is opened read-only.
CREATE OR REPLACE TABLE orders AS
FROM source('ingest/samples/shop.sqlite', table => 'orders');
DESCRIBE orders;
