"""A progress bar on standard error, shown in a terminal or a notebook once an operation has taken a second."""

import sys
import threading
import time
from functools import cache
from typing import Any

lazy from tqdm import tqdm

DELAY_SECONDS = 1.0
BAR_FORMAT = "{desc} {bar:30} {percentage:3.0f}%"


class Progress:
    """Call `update` during an operation, and `close` to erase the bar."""

    def __init__(self) -> None:
        # tqdm's `delay` would import it for fast queries too.
        self._show_time = time.monotonic() + DELAY_SECONDS
        self._bar: Any = None

    def update(self, description: str, completed: float = 0, total: float | None = None) -> None:
        """Show `description`, with a bar if `total` is known."""
        if time.monotonic() < self._show_time or not is_interactive():
            return
        bar_format = BAR_FORMAT if total else "{desc}"
        completed = min(completed, total or 0)
        if self._bar is None:
            self._bar = _get_bar_class()(
                desc=description,
                total=total,
                initial=completed,
                bar_format=bar_format,
                leave=False,
                miniters=0,
                position=0,  # A notebook cannot move the cursor to a second line.
            )
        self._bar.desc, self._bar.total, self._bar.bar_format = description, total, bar_format
        self._bar.n = self._bar.last_print_n = completed
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


@cache
def _get_bar_class() -> Any:
    class Bar(tqdm):
        monitor_interval = 0  # No background thread.

    Bar.set_lock(threading.RLock())  # The default is a multiprocessing lock, which starts a tracker process.
    return Bar


def is_interactive() -> bool:
    """Whether standard error is a terminal or a notebook."""
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel.kernelapp" in sys.modules)
