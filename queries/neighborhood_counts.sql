-- How many orders lie around a point: in a box, in a ball, and in its HOBit cell?
CREATE OR REPLACE TABLE orders AS FROM 'examples/orders.csv';

SELECT
    (SELECT count(*) FROM neighborhood(orders, point => {amount: 60, items: 2}, radius => 2)) AS box,
    (SELECT count(*) FROM neighborhood(orders, point => {amount: 60, items: 2}, radius => 2, metric => 'euclidean')) AS ball,
    (SELECT count(*) FROM neighborhood(orders, point => {amount: 60, items: 2}, hobit => 3)) AS cell;
