-- Which of the last quarter's orders are unlike those of the months before?
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

SELECT day, city, outlier_score, why
FROM outliers(
    (FROM orders WHERE day >= '2024-10-01'),
    reference => (FROM orders WHERE day < '2024-10-01'),
    top => 3
);
