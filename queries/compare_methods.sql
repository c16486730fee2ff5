-- Which method best finds the five rows that were planted in the file?
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

WITH labeled AS (SELECT *, rowid IN (137, 402, 561, 718, 903) AS planted FROM orders)
SELECT method, found, roc_auc, average_precision
FROM evaluate(labeled, label => planted, methods => [mst, knn, lof]);
