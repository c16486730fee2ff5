-- Which rows cannot be scored, and why? Here a discount of 0 is read as missing, and such rows are skipped.
SELECT unscored, count(*) AS orders
FROM outliers(source('examples/orders.csv', nulls => [0]), missing => 'skip')
GROUP BY unscored
ORDER BY orders DESC;
