-- Which rows do two methods both put in their top ten?
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

SELECT rowid, a.amount, a.items, a.outlier_rank AS by_mst, b.outlier_rank AS by_knn
FROM outliers(orders, method => 'mst', top => 10) AS a
JOIN outliers(orders, method => 'knn', top => 10) AS b USING (rowid)
ORDER BY by_mst;
