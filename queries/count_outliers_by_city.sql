-- Which cities do the top 20 outliers come from, and which is each city's top outlier?
SELECT city, count(*) AS outliers, arg_max(rowid, outlier_score) AS top_rowid
FROM outliers('examples/orders.csv', top => 20)
GROUP BY city
ORDER BY outliers DESC, city;
