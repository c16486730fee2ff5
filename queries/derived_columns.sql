-- Which orders have an anomalous price for each item? Compute the column first.
WITH priced AS (SELECT day, city, amount / items AS unit_price FROM 'examples/orders.csv')
FROM outliers(priced, top => 5);
