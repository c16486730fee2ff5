-- Where do Oslo's orders stand among all orders? A WHERE outside the function changes no score.
SELECT outlier_rank, day, amount, items
FROM outliers('examples/orders.csv')
WHERE city = 'Oslo'
ORDER BY outlier_rank
LIMIT 5;
