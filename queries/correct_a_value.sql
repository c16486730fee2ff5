-- How is a wrong value corrected? Update it by rowid, mark it as reviewed, and keep the remaining outliers in a view.
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';
ALTER TABLE orders ADD COLUMN reviewed BOOLEAN DEFAULT false;
CREATE OR REPLACE VIEW suspects AS FROM outliers((FROM orders WHERE NOT reviewed), top => 4);

UPDATE orders SET amount = 24.99, reviewed = true WHERE rowid = 137;

SELECT rowid, amount, items, why FROM suspects;
