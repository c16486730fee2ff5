-- Which orders are outliers, yes or no? The default method decides that itself, so it needs no top.
SELECT rowid, outlier_column, expected_value, why
FROM outliers('examples/orders.csv', flagged_only => true);
