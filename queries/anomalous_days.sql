-- Which days were unusual? Aggregate to one row a day, then rank those rows.
WITH days AS (
    SELECT day, count(*) AS orders, sum(amount) AS revenue FROM 'examples/orders.csv' GROUP BY day ORDER BY day
)
FROM outliers(days, top => 5);
