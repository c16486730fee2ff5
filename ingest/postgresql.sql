-- A table on a PostgreSQL server. Needs the extra 'postgresql'.
-- Put in your own URL, and the password in PGPASSWORD or ~/.pgpass.
CREATE OR REPLACE TABLE orders AS
FROM source('postgresql://reader@localhost:5432/shop', table => 'orders');
DESCRIBE orders;
