"""The kernel cache, tested in new processes on a small generated package."""

import os
import subprocess
import sys

import pytest

SOURCES = {
    "constants.py": "FACTOR = 2\nOFFSET = 0\n",
    "unrelated.py": "UNUSED = 1\n",
    "callee.py": """
from ptreedb.runtime.jit import inline_kernel
from .constants import FACTOR

@inline_kernel
def scale_value(x):
    return x * FACTOR
""",
    "caller.py": """
from ptreedb.runtime.jit import kernel
from . import constants, unrelated
from .callee import scale_value as renamed

@kernel
def compute_value(x):
    return renamed(x) + constants.OFFSET
""",
}
SCRIPT = "from sample.caller import compute_value as f; print(f(10), 'hit' if f.stats.cache_hits else 'miss')"


@pytest.fixture
def package(tmp_path):
    (directory := tmp_path / "sample").mkdir()
    for name, source in SOURCES.items():
        (directory / name).write_text(source)
    return directory


def run_kernel(package):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache")}
    command = [sys.executable, "-B", "-c", SCRIPT]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).strip()


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_cache_is_invalidated_only_by_referenced_code_and_constants(package):
    assert run_kernel(package) == "20 miss"
    replace_text(package / "unrelated.py", "1", "2")
    assert run_kernel(package) == "20 hit"
    replace_text(package / "constants.py", "FACTOR = 2", "FACTOR = 3")
    assert run_kernel(package) == "30 miss"
    replace_text(package / "constants.py", "OFFSET = 0", "OFFSET = 1")
    assert run_kernel(package) == "31 miss"
    replace_text(package / "callee.py", "x * FACTOR", "x + FACTOR")
    assert run_kernel(package) == "14 miss"


def test_corrupt_cache_is_recompiled_and_repaired(package):
    run_kernel(package)
    [index_file], [data_file] = package.parent.rglob("*.nbi"), package.parent.rglob("*.nbc")
    index_file.write_bytes(b"")
    assert run_kernel(package) == "20 miss"
    data = bytearray(data_file.read_bytes())
    data[len(data) // 2] ^= 1
    data_file.write_bytes(data)
    assert run_kernel(package) == "20 miss"
    assert run_kernel(package) == "20 hit"


def test_unwritable_cache_directory_has_no_fallback(package):
    (package.parent / "cache").touch()  # A file in its place also stops the superuser.
    assert [run_kernel(package), run_kernel(package)] == ["20 miss", "20 miss"]


def test_disabled_jit_is_a_clear_error():
    command = [sys.executable, "-m", "ptreedb", "sql", ":memory:", "SELECT 1"]
    process = subprocess.run(
        command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr.startswith("Error: NUMBA_DISABLE_JIT is set")
