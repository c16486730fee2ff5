-- How many orders pass a filter, and what are they worth? Root counts answer this without reading a row.
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

SELECT count(*), sum(amount), median(amount)
FROM orders
WHERE amount BETWEEN 20 AND 100 AND city IN ('Oslo', 'Bergen');
