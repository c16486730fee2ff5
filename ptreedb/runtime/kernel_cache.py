"""The disk cache of compiled kernels.

numba validates a cached function against its own source file only, so it misses a change to a callee or a
constant in another module, and it trusts the bytes that it reads. Here the key covers everything that a kernel
references, transitively, and each entry has a checksum. An entry that cannot be read or written is a cache miss.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
import platformdirs
import xxhash
from numba.core import caching, compiler, serialize, types
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

CACHE_ROOT = Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("ptreedb"))
TOOLCHAIN_VERSIONS = (sys.version, numba.__version__, np.__version__)
CONSTANT_TYPES = (int, float, complex, str, bytes, np.generic, np.dtype, types.Type)

_first_compile_callbacks: list[Callable[[], None]] = []


def on_first_compile(callback: Callable[[], None]) -> None:
    """Call `callback` once, when a kernel is next compiled instead of loaded from the cache."""
    _first_compile_callbacks.append(callback)


class KernelCache(caching.NullCache):
    """The cache of one dispatcher, with the interface that numba calls."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    @property
    def cache_path(self) -> str:
        return str(CACHE_ROOT / self._dispatcher.py_func.__module__)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        key = self._compute_key(signature)
        with suppress(Exception):  # Unpickling a corrupt file can raise any exception.
            checksum, payload = self._open_entry(key).load(key) or (None, b"")
            if checksum == _hash_bytes(payload):
                return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))
        while _first_compile_callbacks:
            _first_compile_callbacks.pop(0)()
        return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        if compile_result.library.has_dynamic_globals:  # The code contains addresses of this process.
            return
        key, payload = self._compute_key(signature), serialize.dumps(compile_result._reduce())
        with suppress(OSError):  # In a read-only or full directory, each process compiles for itself.
            Path(self.cache_path).mkdir(parents=True, exist_ok=True)
            entry = self._open_entry(key)
            entry.flush()  # Resets the index, which `save` would otherwise read even if it is corrupt.
            entry.save(key, (_hash_bytes(payload), payload))

    def _open_entry(self, key: str) -> Any:
        return caching.IndexDataCacheFile(self.cache_path, f"{self._dispatcher.__name__}-{key}", key)

    def _compute_key(self, signature: Any) -> str:
        target = self._dispatcher.targetctx.codegen().magic_tuple()
        parts = (
            TOOLCHAIN_VERSIONS,
            target,
            list(map(_describe_type, signature)),
            hash_dependencies(self._dispatcher),
        )
        return _hash_bytes(repr(parts).encode())


def hash_dependencies(dispatcher: Dispatcher) -> str:
    """Hash the code and constants that a kernel references, transitively, within its top-level package.

    The source file of each function and class is included, because registrations such as `register_model`
    affect the generated code without being referenced.
    """
    package = dispatcher.py_func.__module__.partition(".")[0]
    visited: dict[FunctionType, int] = {}

    def is_in_package(module_name: str | None) -> bool:
        return (module_name or "").partition(".")[0] == package

    def describe_value(value: Any) -> Iterator[object]:
        match value:
            case Dispatcher():
                yield sorted(value.targetoptions.items())
                yield from describe_value(value.py_func)
            case _Intrinsic():
                yield from describe_value(value._defn)
            case FunctionType() if value in visited:
                yield visited[value]
            case FunctionType() if is_in_package(value.__globals__.get("__name__")):
                visited[value] = len(visited)
                yield value.__qualname__, _hash_module_source(value.__globals__["__name__"])
                cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
                yield from describe_value((value.__defaults__, cells))
                yield from describe_code(value.__code__, value.__globals__)
            case type():
                yield (
                    value.__qualname__,
                    is_in_package(value.__module__) and _hash_module_source(value.__module__),
                )
            case tuple():
                yield len(value), getattr(value, "_fields", None)
                for item in value:
                    yield from describe_value(item)
            case np.ndarray():
                yield value.dtype, value.shape, _hash_bytes(value.tobytes())
            case _:
                yield value if isinstance(value, CONSTANT_TYPES) else None
                yield from describe_value(type(value))

    def describe_code(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
        # The bytecode is what gets compiled, even if the source file has changed since it was imported.
        yield code.co_code, code.co_names
        for constant in code.co_consts:
            yield from (
                describe_code(constant, namespace)
                if isinstance(constant, CodeType)
                else describe_value(constant)
            )
        for value in (namespace[name] for name in code.co_names if name in namespace):
            if isinstance(value, ModuleType) and is_in_package(value.__name__):
                yield from describe_value(tuple(vars(value).get(name) for name in code.co_names))
            else:
                yield from describe_value(value)

    return _hash_bytes(repr(list(describe_value(dispatcher))).encode())


def _describe_type(numba_type: Any) -> object:
    """The name of a named tuple's type omits the field names, on whose order the compiled code depends."""
    if isinstance(numba_type, types.BaseNamedTuple):
        return str(numba_type.instance_class), numba_type.fields, list(map(_describe_type, numba_type))
    return (
        list(map(_describe_type, numba_type)) if isinstance(numba_type, types.BaseTuple) else str(numba_type)
    )


@cache
def _hash_module_source(module_name: str) -> str:
    return _hash_bytes(Path(str(sys.modules[module_name].__file__)).read_bytes())


def _hash_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)
