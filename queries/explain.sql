-- Which part of a statement runs where, and how much did the search prune?
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

EXPLAIN ANALYZE SELECT city, amount FROM outliers(orders) ORDER BY outlier_score DESC LIMIT 5;
