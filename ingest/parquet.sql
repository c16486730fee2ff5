-- Parquet keeps its own types. Any SELECT can choose and change columns on the way in.
CREATE OR REPLACE TABLE orders AS
SELECT day, city, amount, items FROM 'ingest/samples/orders.parquet';
DESCRIBE orders;
