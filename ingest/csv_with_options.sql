-- Each inferred setting has an option, for a job that must read every day's file in the same way.
CREATE OR REPLACE TABLE orders AS
FROM source(
    'ingest/samples/export.csv',
    encoding => 'cp1252', separator => ';', skip => 2, header => 1, skip_footer => 1,
    decimal => ',', date_format => '%d.%m.%Y', nulls => ['n/a'], types => {amount: 'DECIMAL(10, 2)'}
);
DESCRIBE orders;
