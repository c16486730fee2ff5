-- Which five orders are most like one of 60 for two items?
FROM neighbors('examples/orders.csv', point => {amount: 60, items: 2}, k => 5, scale => 'standard');
