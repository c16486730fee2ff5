-- Which orders are the most anomalous? Every numeric column counts, and there is nothing to tune.
FROM outliers('examples/orders.csv', top => 10);
