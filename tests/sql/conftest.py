import pytest

import ptreedb

ORDERS = {
    "city": ["Oslo", "Oslo", "Bergen", "Bergen", None, "Porto"],
    "amount": [10.5, 12.0, 20.0, None, 15.0, 500.0],
    "items": [1, 2, 2, 3, 1, 40],
}


@pytest.fixture
def db():
    with ptreedb.connect() as database:
        database.load("orders", ORDERS)
        yield database
