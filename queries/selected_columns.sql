-- Which orders are anomalous in their amount and their number of items alone?
SELECT rowid, amount, items, outlier_score
FROM outliers('examples/orders.csv', columns => [amount, items], k => 10, top => 5);
