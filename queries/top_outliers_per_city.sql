-- Which two orders are the most anomalous in each city? Each city is scaled and scored alone.
SELECT city, rowid, outlier_score, why
FROM outliers('examples/orders.csv', per => [city], top_per => 2)
ORDER BY city, outlier_rank;
