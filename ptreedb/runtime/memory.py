"""Parse and format byte sizes, and determine the default memory limit and spill directory."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
lazy import tempfile

lazy import psutil

from ptreedb.common.messages import format_argument
from ptreedb.errors import QueryError, StorageError

DEFAULT_MEMORY_FRACTION = 0.8
PREFIXES = " kmgt"
SIZE_PATTERN = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?)b?|b)")
CGROUPS = Path("/sys/fs/cgroup")


def parse_size(name: str, value: object) -> int:
    """Parse the value of option `name`, such as "2GB", "512 MiB" or an integer, into bytes."""
    match = SIZE_PATTERN.fullmatch(f"{value}b" if isinstance(value, int) else str(value).strip().lower())
    if not match or not float(match[1]):
        raise QueryError(
            f"{name} must be an amount with its unit, such as '2GB', not {format_argument(value)}."
        )
    return int(float(match[1]) * (1024 if match[3] else 1000) ** PREFIXES.index(match[2] or " ")) or 1


def format_size(size: float) -> str:
    """Format `size` bytes with three significant digits and a unit, in a form that `parse_size` accepts."""
    power = min((len(str(int(float(f"{size:.3g}")))) - 1) // 3, len(PREFIXES) - 1)
    return f"{float(f'{size / 1000**power:.3g}'):g}{PREFIXES[power].strip().upper()}B"


@cache
def get_default_memory_limit() -> int:
    """Return a fraction of the physical memory or of the cgroup limit, whichever is smaller."""
    return int(min(_read_linux_limits() or [psutil.virtual_memory().total]) * DEFAULT_MEMORY_FRACTION)


def _read_linux_limits() -> list[int]:
    """The physical memory and the cgroup limits, which psutil does not report, in bytes. Empty on other systems."""
    limits = []
    with suppress(OSError):
        limits += [
            int(size) * 1024 for size in re.findall(r"MemTotal: *(\d+)", Path("/proc/meminfo").read_text())
        ]
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for directory in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
                with suppress(OSError, ValueError):  # No limit is written as "max".
                    limits.append(
                        int((CGROUPS / controllers / directory.relative_to("/") / name).read_text())
                    )
    return limits


def get_temporary_directory() -> Path:
    """Return the default spill directory. /var/tmp replaces /tmp, which is often a memory-backed tmpfs."""
    default, on_disk = Path(tempfile.gettempdir()), Path("/var/tmp")
    return on_disk if default == Path("/tmp") and os.access(on_disk, os.W_OK) else default


def make_spill_error(directory: Path | str, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot spill to {str(directory)!r}: {error.strerror or error}. "
        "Free disk space, or set spill_folder to another directory."
    )
