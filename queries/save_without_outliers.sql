-- Save the table without its top five outliers.
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

COPY (FROM orders WHERE rowid NOT IN (SELECT rowid FROM outliers(orders, top => 5))) TO 'clean_orders.parquet';
