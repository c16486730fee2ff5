"""The decorators that compile kernels with numba. `kernel_cache` stores the compiled code."""

from collections.abc import Callable
from typing import Any

import numba

from ptreedb.errors import Error
from ptreedb.runtime.kernel_cache import KernelCache

if numba.config.DISABLE_JIT:
    raise Error(
        "NUMBA_DISABLE_JIT is set, but ptreedb's kernels use LLVM intrinsics and cannot run uncompiled. "
        "Unset NUMBA_DISABLE_JIT."
    )


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls: cached on disk, run without the GIL. Keep to one signature."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    dispatcher._cache = KernelCache(dispatcher)  # `cache=True` has no parameter for the cache class.
    return dispatcher


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call, and that LLVM inlines into them.

    It cannot allocate or return a new array. In exchange it counts no references to its arguments,
    which would cost two atomic operations for each array on each call.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, "_nrt": False}
    return numba.njit(error_model="numpy", **options)(function)
