"""Shared benchmark helpers: timing of calls and commands, and Markdown table output."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

PTREEDB = Path(sys.executable).with_name("ptreedb")

# The command runs under a small parent, because a child's peak RSS starts at that of the process that forked it.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


class CommandResult(NamedTuple):
    seconds: float
    peak_bytes: int
    lines: list[str]


def run_command(*command, repeats=1, **environment):
    """Run `command` `repeats` times and return the fastest run."""

    def run_once():
        wrapped_command = [sys.executable, "-c", MEASURE_SCRIPT, *map(str, command)]
        process = subprocess.run(
            wrapped_command, capture_output=True, text=True, env=os.environ | environment
        )
        assert process.returncode == 0, process.stderr
        *lines, measurements = process.stdout.splitlines()
        return CommandResult(float(measurements.split()[0]), int(measurements.split()[1]), lines)

    return min(run_once() for _ in range(repeats))


def measure_best_time(run, repeats, setup=lambda: None):
    """Return the minimum seconds of `repeats` calls of `run`, calling `setup` untimed before each."""
    times = []
    for _ in range(repeats):
        setup()
        start_time = time.perf_counter()
        run()
        times.append(time.perf_counter() - start_time)
    return min(times)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def create_parser(description):
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
