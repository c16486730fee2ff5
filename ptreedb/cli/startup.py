"""Engine startup for a command, which dominates the run time on a small table."""

import atexit
import gc
from functools import cache, partial


@cache
def start_engine(method: str) -> None:
    """Import the engine, and prepare to compile the kernels of `method` on a first run."""
    # Importing numba allocates several hundred thousand long-lived objects. Disabling the garbage collector
    # and then freezing them avoids repeated scans during the import and at exit.
    gc.disable()
    try:
        from numba.core.registry import cpu_target

        import ptreedb.api.database  # noqa: F401
        from ptreedb.api.warmup import print_compile_notice, start_compiler_process
        from ptreedb.runtime.kernel_cache import on_first_compile

        cpu_target.target_context.refresh()  # Otherwise done by the first kernel call.
        gc.freeze()
    finally:
        gc.enable()
    atexit.register(gc.freeze)
    on_first_compile(partial(start_compiler_process, method))
    on_first_compile(print_compile_notice)  # Even if stderr is not a terminal.
