"""Drive a real terminal through a private tmux server."""

import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 40


class Terminal:
    def __init__(self, socket):
        self._socket = socket

    def run_tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def type(self, text):
        escaped = text[:-1] + "\\;" if text.endswith(";") else text  # A trailing ; ends a tmux command.
        self.run_tmux("send-keys", "-l", escaped)

    def press(self, *keys):
        self.run_tmux("send-keys", *keys)

    def enter(self, text):
        self.type(text)
        self.press("Enter")

    def capture_screen(self):
        return self.run_tmux("capture-pane", "-p").rstrip()

    def wait_for(self, text, at_end=False):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            screen = self.capture_screen()
            if screen.endswith(text) if at_end else text in screen:
                return screen
            assert time.monotonic() < deadline, f"Timed out waiting for {text!r}:\n{screen}"
            time.sleep(0.02)


@contextmanager
def open_terminal(command, width=100):
    """Run a shell command. When it ends, the screen shows `exit` and its status."""
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    with tempfile.TemporaryDirectory() as directory:  # A socket's path must be short.
        session = Terminal(str(Path(directory) / "socket"))
        script = f"trap : INT; {command}; echo exit $?; sleep 600"
        session.run_tmux("new-session", "-d", "-x", width, "-y", 100, "bash", "-c", script)
        try:
            yield session
        finally:
            session.run_tmux("kill-session")
