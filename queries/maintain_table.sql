-- How is a table kept up to date? Add rows, delete rows, and reclaim their disk space.
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

INSERT INTO orders VALUES ('2025-01-02', 'Oslo', 54.20, 2, 0, 3);
DELETE FROM orders WHERE day < '2024-02-01';
VACUUM orders;

SELECT count(*), min(day), max(day) FROM orders;
