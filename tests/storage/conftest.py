import pytest

from ptreedb.storage import Store


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "shop.ptree"


@pytest.fixture
def store(directory):
    return Store(directory)
