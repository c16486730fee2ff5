"""Connection settings and defaults shared by the Python API and the command line. Keep imports light."""

import os
from collections.abc import Mapping
from typing import Any

from ptreedb.common.options import Option
from ptreedb.runtime.memory import parse_size
lazy from ptreedb.runtime.threads import ThreadPool

IN_MEMORY = ":memory:"
RESULT_LIMIT_OPTIONS = ("top", "top_per", "threshold")
DEFAULT_TOP = 20  # The number of rows displayed if no limit option is set.
DEFAULT_TABLE_NAME = "source"  # The name of a table that is not stored and comes from no file.

THREADS = Option(
    "threads",
    "integer",
    "The maximum number of threads. Defaults to the number of cores.",
    minimum=1,
    maximum=1024,
)
ESCAPE_FORMULAS = Option(
    "escape_formulas",
    "boolean",
    "In a saved .csv or .tsv file, put an apostrophe before text that a spreadsheet would evaluate.",
    True,
)


class SizeOption(Option):
    def check(self, value: Any) -> int | None:
        return None if value is None else parse_size(self.name, value)


class SchedulerOption(Option):
    def check(self, value: Any) -> Any:
        is_valid = hasattr(value, "get_executor") or (isinstance(value, str) and bool(value))
        self._require(value is None or is_valid, "a Dask scheduler's address, or a Client", value)
        return value


class DirectoryOption(Option):
    def check(self, value: Any) -> str | None:
        if value is None:
            return None
        is_directory = isinstance(value, str | os.PathLike) and os.path.isdir(os.path.expanduser(value))  # noqa: PTH111, PTH112
        self._require(is_directory, "an existing directory", value)
        return os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111


MEMORY_LIMIT = SizeOption(
    "memory_limit", "text", "The memory budget, such as 2GB. Defaults to 80% of the available memory."
)
SCHEDULER = SchedulerOption(
    "scheduler", "text", "The address of a Dask scheduler, whose workers then score the stored tables."
)
SPILL_DIRECTORY = DirectoryOption(
    "spill_folder",
    "text",
    "The directory for out-of-core temporary files. Defaults to the database directory.",
)
SETTINGS_OPTIONS = (THREADS, MEMORY_LIMIT, SCHEDULER, SPILL_DIRECTORY)


def create_thread_pool(options: Mapping[str, Any]) -> ThreadPool:
    """Create a ThreadPool from the SETTINGS_OPTIONS in `options`."""
    return ThreadPool(**{option.name: option.check(options.get(option.name)) for option in SETTINGS_OPTIONS})
