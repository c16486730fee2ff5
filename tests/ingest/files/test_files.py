import bz2
import gzip
import io
import lzma
import os
import sys
import threading
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import ptreedb
from ptreedb import Error
from ptreedb.common.passwords import redact_passwords
from tests.support.ingest import read_source

TEXT, COLUMNS = b"a,b\n1,x\n2,y\n", {"a": [1, 2], "b": ["x", "y"]}


def compress_zip(content, names=("data/", "data/a.csv", "__MACOSX/data/._a.csv")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = [
    gzip.compress,
    bz2.compress,
    lzma.compress,
    compress_zip,
    lambda data: pa.compress(data, "zstd", asbytes=True),
]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compressed_file_is_decompressed(read_text, compress):
    assert read_text(compress(TEXT)).columns == COLUMNS
    assert read_text(compress(b'[{"a": 1}]')).columns == {"a": [1]}
    with pytest.raises(Error, match="truncated"):
        read_text(compress(TEXT * 100)[:-6])


def test_several_files_are_matched_by_name_and_typed_together(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,01/02/2024\n" + "2,\n" * 9)
    (tmp_path / "2.csv").write_text("B;c;A\n13/02/2024;x;2.5\n;y;oops\n")
    loaded = read_source(str(tmp_path / "*.csv"))
    assert loaded.types == {"a": "double", "b": "date32[day]", "c": "string", "a_unparsed": "string"}
    assert loaded.columns["a"] == [1, *[2] * 9, 2.5, None]
    assert f"'oops' in line 3 of {tmp_path / '2.csv'}" in loaded.notes
    assert list(read_source([tmp_path / "2.csv", tmp_path / "1.csv"]).columns) == [
        "B",
        "c",
        "A",
        "A_unparsed",
    ]


def test_parquet_files_are_matched_by_name(tmp_path):
    for name, columns in {
        "1": {"a": [1], "b": ["x"]},
        "2": {"c": [True], "A": [2.5]},
        "3": {"a": ["x"]},
    }.items():
        pq.write_table(pa.table(columns), tmp_path / name)
    assert read_source(str(tmp_path / "[12]")).columns == {"a": [1, 2.5], "b": ["x", None], "c": [None, True]}
    with pytest.raises(Error, match=r"'a' is string in .*3, but int64 in .*1, double"):
        read_source(str(tmp_path / "*"))


@pytest.mark.parametrize("name", ["a[1].csv", "a*.csv", "a?.json", "it's.json", "year=2024/a.csv"])
def test_existing_path_is_not_expanded_as_a_pattern(tmp_path, name):
    (tmp_path / "year=2024").mkdir()
    for other in ("a1.csv", "a1.json"):
        (tmp_path / other).write_text("other\n0\n")
    (tmp_path / name).write_text('{"a": 1}' if "json" in name else "a\n1\n")
    assert read_source(str(tmp_path / name)).columns == {"a": [1]}


def test_standard_input_is_read(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT))))
    assert read_source("-").columns == COLUMNS


def test_named_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[TEXT], daemon=True).start()
    assert read_source(pipe).columns == COLUMNS


def test_append_to_text_column_skips_inference(tmp_path):
    (tmp_path / "1.csv").write_text("zip,n\n01234,1\n")
    (tmp_path / "2.csv").write_text("zip,n\n20095,2\n")
    db = ptreedb.connect()
    db.load("t", tmp_path / "1.csv")
    assert db.load("t", tmp_path / "2.csv", mode="append").rows().arrow()["zip"].to_pylist() == [
        "01234",
        "20095",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("order.csv", "Did you mean .*orders.csv"),
        ("*.tsv", "No file matches"),
        ("", "is a directory"),
        ("a\0", "no file"),
    ],
)
def test_missing_file_is_rejected(tmp_path, name, message):
    (tmp_path / "orders.csv").write_bytes(TEXT)
    with pytest.raises(Error, match=message):
        read_source(f"{tmp_path}/{name}")


def build_parquet_bytes():
    pq.write_table(pa.table(COLUMNS), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"\n \n,,\n", "is empty"),
        (np.random.default_rng(0).bytes(5000), "is not text"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "is not text"),
        (bytes(5000), "is not text"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "is an HTML page"),
        (b'<meta charset="utf-8"><table border=1><tr><td>1', "is an HTML page"),
        (b'<?xml version="1.0"?><Workbook>', "is an XML document"),
        (b"$FL2@(#) IBM SPSS STATISTICS" + bytes(100), "is an SPSS file"),
        (bytes(12) + b"\xc2\xea\x81\x60\xb3\x14\x11\xcf", "is a SAS file"),
        (b"HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!", "is a SAS transport file"),
        (build_parquet_bytes()[:-20], "corrupt or truncated"),
        (compress_zip(TEXT, ["a.csv", "b.csv"]), "contains several files: a.csv, b.csv"),
        (b"a,b,c\n1,2,3\n4,5,6\n7,8", "truncated in its last row, line 4"),
        (b'a,b\n1,"x"\n2,"y', "truncated, or a quote in line 3 never closes"),
    ],
    ids=range(16),
)
def test_non_tabular_content_is_rejected(read_text, content, message):
    with pytest.raises(Error, match=message):
        read_text(content)


@pytest.mark.parametrize("version", [114, 117, 118])
def test_stata_file_is_rejected_by_name(tmp_path, version):
    pd.DataFrame(COLUMNS).to_stata(tmp_path / "survey.csv", version=version)
    with pytest.raises(Error, match=r"is a Stata file.*pandas\.read_stata"):
        read_source(tmp_path / "survey.csv")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://me:hunter@db/shop", "postgresql://me:***@db/shop"),
        ("source('mysql://me:h@u/n t#er@db', table => 'a')", "source('mysql://me:***@db', table => 'a')"),
        ("postgres:/me:hunter@db", "postgres:/me:***@db"),
        ("postgresql://db/shop?password=hunter&user=me", "postgresql://db/shop?password=***&user=me"),
        ("source('mysql://db/shop?password=hunter')", "source('mysql://db/shop?password=***')"),
        ("host=db password=hunter user=me", "host=db password=*** user=me"),
        ("postgresql://me@db:5432/shop", "postgresql://me@db:5432/shop"),
        ("SELECT * FROM t WHERE password='a'", "SELECT * FROM t WHERE password='a'"),
    ],
)
def test_passwords_are_masked(text, masked):
    assert redact_passwords(text) == masked


@pytest.mark.parametrize(
    "source", ["oracle://me:hunter@/shop", "postgres:/me:hunter@/shop", "user=me password=hunter"]
)
def test_invalid_source_error_omits_the_password(source):
    with pytest.raises(Error) as caught:
        read_source(source)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("format_", ["csv", "parquet"])
def test_partition_directories_become_columns(tmp_path, format_):
    rows = {"a": [1, 2, 3], "year": [2023, 2024, 2024], "shop": ["007", "a/b = c", None]}
    pyarrow.dataset.write_dataset(
        pa.table(rows), tmp_path, format=format_, partitioning=["year", "shop"], partitioning_flavor="hive"
    )
    assert read_source(str(tmp_path / "**/part*")).table.sort_by("a").to_pydict() == rows
