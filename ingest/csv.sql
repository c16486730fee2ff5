-- An untidy export: a title, semicolons, decimal commas, euro signs, day-first dates and a note below.
CREATE OR REPLACE TABLE orders AS
FROM 'ingest/samples/export.csv';
DESCRIBE orders;
