-- One sheet of a workbook, by name or by number. Needs the extra 'excel'.
CREATE OR REPLACE TABLE orders AS
FROM source('ingest/samples/shop.xlsx', sheet => 'Orders');
DESCRIBE orders;
