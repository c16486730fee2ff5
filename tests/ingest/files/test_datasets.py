import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ptreedb import Error
from tests.support.ingest import read_source


def write_parquet(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": values}), path)


@pytest.fixture
def dataset(tmp_path):
    directory = tmp_path / "_jobs" / "out"
    write_parquet(directory / "part-0.parquet", [1, 2])
    write_parquet(directory / "_temporary/0/part-0.parquet", [8])
    write_parquet(directory / ".staging/part-0.parquet", [9])
    for name in ("_SUCCESS", "_common_metadata", ".part-0.parquet.crc"):
        (directory / name).touch()
    return directory


@pytest.mark.parametrize("pattern", ["*", "**", "**/*.parquet", "**/**/*.parquet"])
def test_pattern_reads_the_same_rows_as_pyarrow(dataset, pattern):
    loaded = read_source(str(dataset / pattern))
    assert loaded.columns == pq.read_table(dataset).to_pydict() == {"x": [1, 2]}
    assert "Skipped" in loaded.notes


def test_list_expanded_by_a_shell_skips_job_metadata(dataset):
    assert read_source(sorted(dataset.glob("[!.]*"))).columns == {"x": [1, 2]}


def test_explicit_underscore_is_read(dataset):
    assert read_source(str(dataset / "_temp*/**/*.parquet")).columns == {"x": [8]}
    assert read_source(dataset / "_temporary/0/part-0.parquet").columns == {"x": [8]}


def test_pattern_with_a_text_suffix_includes_underscore_files(tmp_path):
    (tmp_path / "_2024.csv").write_text("x\n1\n")
    assert read_source(str(tmp_path / "*.csv")).columns == {"x": [1]}


def test_pattern_that_matches_only_auxiliary_files_is_refused(dataset):
    with pytest.raises(Error, match=r"Skipped 1 file .*_SUCCESS"):
        read_source(str(dataset / "*SUCCESS"))


@pytest.mark.parametrize("name", ["a.parquet", "year=2024/a.parquet"])
def test_directory_error_suggests_a_pattern_that_loads(tmp_path, name):
    write_parquet(tmp_path / "out[1]" / name, [1])
    with pytest.raises(Error, match="is a directory") as caught:
        read_source(tmp_path / "out[1]")
    assert read_source(re.search(r"such as '(.*\.parquet)'", str(caught.value))[1]).columns["x"] == [1]


@pytest.mark.parametrize(
    ("table_format", "log"),
    [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/x")],
)
def test_table_with_a_transaction_log_is_refused(tmp_path, table_format, log):
    paths = [tmp_path / "data/deleted.parquet", tmp_path / "data/current.parquet"]
    for path in paths:
        write_parquet(path, [1])
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    for source in (str(tmp_path / "**/*.parquet"), paths, tmp_path):
        with pytest.raises(Error, match=f"in {table_format} format"):
            read_source(source)
    assert read_source(paths[0]).columns == {"x": [1]}


def test_arrow_stream_is_recognized_by_its_content(tmp_path):
    table = pa.table({"x": [1, 2]})
    with pa.ipc.new_stream(tmp_path / "rows.bin", table.schema) as writer:
        writer.write_table(table)
    assert read_source(tmp_path / "rows.bin").table == table
