"""The conventions of directories written by Spark, Hive, pyarrow and table formats: which files hold rows."""

import glob
import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from ptreedb.errors import LoadError

JOB_METADATA = re.compile(r"_(temporary|SUCCESS|(common_|spark_)?metadata|(started|committed)_\w+)")
# For each table format, a pattern that matches in the table's root directory.
TRANSACTION_LOGS = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}
SAMPLED_FILE_COUNT = 1000


def is_auxiliary(name: str, pattern: str) -> bool:
    """Return whether `name`, which `pattern` matched, is a marker, metadata or uncommitted output.

    Writers start such names with an underscore. A dot has the same meaning, but no wildcard matches it.
    """
    parts = Path(name).parts
    if name == pattern:  # One of a list, which a shell may have expanded from a pattern.
        return any(map(JOB_METADATA.fullmatch, parts))
    if Path(pattern).suffix not in ("", ".parquet", ".*"):  # `*.csv` includes `_2024.csv`.
        parts = parts[:-1]
    explicit_parts = [part for part in Path(pattern).parts if part.startswith("_")]
    return any(
        part.startswith("_") and "=" not in part and not any(fnmatch(part, each) for each in explicit_parts)
        for part in parts
    )


def check_no_transaction_log(paths: Iterable[Path]) -> None:
    """Refuse files of a table whose log decides which of them are current."""
    parents = {path.absolute().parent for path in paths}
    for directory in {ancestor for parent in parents for ancestor in (parent, *parent.parents)}:
        for table_format, pattern in TRANSACTION_LOGS.items():
            if any(directory.glob(pattern)):
                raise LoadError(
                    f"{directory} is a table in {table_format} format, whose files also contain deleted rows. "
                    f"Read it with a library for {table_format}, and load the resulting Arrow table or frame."
                )


def suggest_pattern(directory: Path) -> Path:
    """Return a pattern for the data files of `directory` that have its most common suffix."""
    root = Path(glob.escape(str(directory)))
    pattern = str(root / "**" / "*")
    names = islice(glob.iglob(pattern, recursive=True), SAMPLED_FILE_COUNT)  # noqa: PTH207 (Skips dot files.)
    paths = [Path(name) for name in names if not is_auxiliary(name, pattern) and Path(name).is_file()]
    check_no_transaction_log(path for path in paths if path.suffix == ".parquet")
    suffixes = Counter(path.suffix for path in paths)
    suffix = max(sorted(suffixes), key=suffixes.__getitem__, default=".csv")
    is_nested = any(path.parent != directory for path in paths if path.suffix == suffix)
    return root / "**" / f"*{suffix}" if is_nested else root / f"*{suffix}"
