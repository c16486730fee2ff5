-- JSON Lines or an array of objects. Nested keys become columns such as address.city.
CREATE OR REPLACE TABLE orders AS
FROM 'ingest/samples/orders.jsonl';
DESCRIBE orders;
