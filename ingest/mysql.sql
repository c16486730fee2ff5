-- A query on a MySQL or MariaDB server. Needs the extra 'mysql'.
-- Put in your own URL, and the password in MYSQL_PWD.
CREATE OR REPLACE TABLE orders AS
FROM source('mysql://reader@localhost:3306/shop', query => 'SELECT * FROM orders WHERE items > 0');
DESCRIBE orders;
