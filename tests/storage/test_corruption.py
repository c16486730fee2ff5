"""Corruption gives the correct result or an error that names it. Foreign files are never modified."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pytest

from ptreedb.errors import Error, QueryError, StorageError
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.storage import Store, is_database
from tests.storage.helpers import filter_rows, make_reader, read_files, read_tables, select_size

QUERIES = [
    lambda store: store.get_snapshot("t").read(["x"]),
    lambda store: store.get_snapshot("t").read(["real"]),
    lambda store: store.get_snapshot("t").read(["city"]),
    lambda store: filter_rows(store, ">", 500).to_numpy().tolist(),
    lambda store: compute_scalar_aggregate(
        "sum", store.get_snapshot("t").get_column("x"), filter_rows(store, "=", "Oslo", "city")
    ),
    lambda store: store.get_snapshot("other").read(),
    lambda store: store.get_snapshot("altered").read(),
    lambda store: store.get_catalog().views,
]


@pytest.fixture
def populated_store(store):
    """A store with every kind of file and leaf."""
    random = np.random.default_rng(0)
    for rows in 1500, 100:
        x = pa.array(np.sort(random.integers(0, 1000, rows)), mask=random.random(rows) < 0.1)
        real, city = random.random(rows).astype(np.float16), random.choice(["Oslo", "Bern"], rows)
        store.append_rows("t", make_reader(x=x, real=real, city=city), create=True)
        store.vacuum()
        store.delete_rows(
            "t", filter_rows(store, "<", rows // 10, "x") | filter_rows(store, "<", 15 / rows, "real")
        )
    store.create_table("other", make_reader(y=[1, 2, 3]))
    return store


def get_segment_path(store):
    return store.backend.path / store.get_catalog().get_table_entry("t").segments[0].files[0].name


def flip_bits(path, offset, bits=1):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ bits]))


def run_query(query, directory):
    try:
        return query(Store(directory))
    except Error:
        return None


def test_corruption_never_gives_wrong_result(directory, populated_store, tmp_path):
    with populated_store.transaction():  # Add superseded chunks, a dropped column, a fill value and a view.
        populated_store.create_table("altered", make_reader(x=[1, 2, 7], y=[3, 4, 9], z=list("abc")))
        populated_store.update_rows("altered", make_reader(x=[5], rowid=[1]))
        populated_store.drop_column("altered", "y")
        populated_store.add_column("altered", pa.field("y", pa.string()), pa.array(["open"]))
        populated_store.update_rows("t", make_reader(city=["Graz"], rowid=[1499]))
        populated_store.create_view("v", "FROM altered")
    expected_results, random = [query(populated_store) for query in QUERIES], Random(0)
    files = [(directory / name, data) for name, data in read_files(directory).items() if data]
    files.sort(key=lambda file: len(file[1]))
    success_count = 0
    for _ in range(select_size(100, 10_000)):
        path, data = random.choice(files)
        if random.random() < 0.8:
            flip_bits(path, random.randrange(len(data)), random.randrange(1, 256))
        else:
            os.truncate(path, random.choice([0, random.randrange(len(data))]))
        actual = [run_query(query, directory) for query in QUERIES]
        assert all(
            result is None or result == expected
            for result, expected in zip(actual, expected_results, strict=True)
        )
        assert run_query(Store.check, directory) != []
        with pytest.raises(StorageError, match=r"is corrupt|Upgrade ptreedb"):
            Store(directory).backup(tmp_path / "backup")
        success_count += any(result is not None for result in actual)
        path.write_bytes(data)
    assert success_count
    assert Store(directory).check() == []


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: flip_bits(path, 0), "Column 'x' of table 't' is corrupt: .* checksum"),
        (lambda path: flip_bits(path, -1), r"Table 't' \(columns x, real, city\) is corrupt"),
        (lambda path: os.truncate(path, 10), "Table 't' .* has 10 bytes"),
    ],
)
def test_corruption_error_names_table_and_isolates_others(
    directory, populated_store, corrupt, message, while_open
):
    path = get_segment_path(populated_store)
    os.utime(path, (0, 0))  # Timestamps are coarse, so an immediate write could leave it unchanged.
    read_tables(populated_store)
    corrupt(path)
    store = populated_store if while_open else Store(directory)
    with pytest.raises(StorageError, match=message) as raised:
        store.get_snapshot("t").read()
    assert store.check() == [str(raised.value)]
    store.append_rows("other", make_reader(y=[4]))
    store.drop_table("t")
    assert read_tables(store) == {"other": [(1, 0), (2, 1), (3, 2), (4, 3)]}


def test_truncation_under_snapshot_raises(populated_store):
    snapshot = Store(get_segment_path(populated_store).parent).get_snapshot("t")
    os.truncate(get_segment_path(populated_store), 0)
    with pytest.raises(StorageError, match="has 0 bytes"):
        snapshot.read()


def test_query_verifies_only_its_columns(directory, populated_store):
    expected = QUERIES[2](populated_store)
    flip_bits(get_segment_path(populated_store), 0)
    assert QUERIES[2](Store(directory)) == expected


def test_check_names_every_missing_file(directory, populated_store):
    names = [file.name for file in populated_store.get_catalog().get_table_entry("t").files]
    for name in names:
        (directory / name).unlink()
    errors = populated_store.check()
    assert len(errors) == len(names) == 2
    assert all(f"{name} is missing" in " ".join(errors) for name in names)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: flip_bits(path, -5), "manifest of .* is corrupt"),
        (lambda path: path.write_bytes(b""), "manifest of .* is corrupt"),
        (lambda path: path.unlink(), "manifest of .* is missing"),
        (lambda path: path.write_bytes(b"ptreedb 3 of another layout"), "has format 3.* Upgrade"),
    ],
)
def test_unreadable_manifest_blocks_writes(directory, populated_store, corrupt, message):
    corrupt(directory / "ptreedb.manifest")
    before = read_files(directory)
    for attempt in (
        lambda: Store(directory),
        lambda: populated_store.create_table("u", make_reader(x=[1])),
        populated_store.vacuum,
        populated_store.check,
    ):
        with pytest.raises(StorageError, match=message):
            attempt()
    assert read_files(directory) == before
    assert is_database(directory)


def test_foreign_directory_is_not_modified(tmp_path):
    for name in "manifest", "lock", "orders.csv":
        (tmp_path / name).write_text("mine")
    before = read_files(tmp_path)
    with pytest.raises(StorageError, match="is not a ptreedb database"):
        Store(tmp_path)
    with pytest.raises(StorageError, match="is a file"):
        Store(tmp_path / "orders.csv")
    with pytest.raises(StorageError, match="Not a directory"):
        Store(tmp_path / "orders.csv" / "below")
    assert read_files(tmp_path) == before
    assert not any(
        map(is_database, [tmp_path, tmp_path / "orders.csv", "x" * 5000, "a\0b", "~nobody-here/x"])
    )


def test_foreign_files_are_never_removed(directory, populated_store):
    foreign_names = {"notes.txt", "backup.ptree-segment", f"{get_segment_path(populated_store).name}.bak"}
    for name in foreign_names:
        (directory / name).write_text("mine")
    populated_store.drop_table("t")
    assert foreign_names < read_files(directory).keys()


def test_reading_creates_no_files(directory):
    with pytest.raises(StorageError, match="There is no database at"):
        Store(directory, read_only=True)
    store = Store(directory, create=False)
    assert (store.list_tables(), store.check(), store.vacuum()) == ([], [], 0)
    for change in store.drop_table, store.vacuum, lambda name: store.append_rows(name, make_reader(x=[1])):
        with pytest.raises(QueryError, match="Unknown table"):
            change("t")
    assert not directory.exists()
    store.create_table("t", make_reader(x=[1]))
    assert Store(directory, read_only=True).list_tables() == ["t"]


@contextmanager
def drop_privileges():
    """Run as the user nobody if the current user is root, who ignores file permissions."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_read_only_directory_opens_for_reading(directory, populated_store):
    expected = read_tables(populated_store)
    (directory / "ptreedb.lock").unlink()
    with tempfile.TemporaryDirectory() as public_directory:
        copy = shutil.copytree(directory, Path(public_directory, "shop.ptree"))
        for path in Path(public_directory), copy, *copy.iterdir():
            path.chmod(0o555)
        with drop_privileges():
            assert read_tables(Store(copy)) == read_tables(Store(copy, read_only=True)) == expected
            with pytest.raises(StorageError, match="open for reading only"):
                Store(copy, read_only=True).drop_table("t")
            with pytest.raises(StorageError, match="Permission denied"):
                Store(copy).drop_table("t")


def test_closed_store_raises(store):
    snapshot = store.create_table("t", make_reader(x=[1]))
    store.close()
    with pytest.raises(StorageError, match="is closed"):
        store.list_tables()
    assert snapshot.read()["x"].to_pylist() == [1]
