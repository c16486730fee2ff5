-- Which of Oslo's orders are anomalous for Oslo? A subquery selects the input rows.
FROM outliers((FROM 'examples/orders.csv' WHERE city = 'Oslo'), top => 5);
