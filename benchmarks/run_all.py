"""Every benchmark of speed and memory, one after another. It takes over an hour on two cores, and 15 GB of disk.

    python benchmarks/run_all.py DATA > figures.md

DATA is the directory that docs/benchmarks.md describes.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from timing import create_parser

RUNS = """
default_method.py DATA
search.py DATA/large --integers --plain --timeout 35
wide.py DATA
search.py --shapes 1000 8 --shapes 100000 8 --shapes 2000000 2 --timeout 1.5
search.py --shapes 100000 8 --k 5 --timeout 1.5
search.py --shapes 100000 8 --k 100 --timeout 1.5
index.py DATA/large --rows 10000000 --uniform-rows 1000000
threads.py DATA/large
threads.py DATA/large --threads 16 --simulate
features.py
detectors.py DATA/large/aloi.parquet DATA/large/flights.parquet DATA/large/http.parquet DATA/large/covertype.parquet
cf.py DATA seasons large growth
options.py DATA/large/flights.parquet
commands.py DATA/large
queries.py
loading.py --megabytes 1000 --runs 3
storage.py
partitions.py --rows 20000000 --limit 1GB --runs all
partitions.py --rows 100000000 --limit 2GB --runs cluster tenth
"""
BLAS_OVERRIDES = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"  # Unset, because they slow the baselines.

if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    environment = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
    for line in RUNS.strip().splitlines():
        print(f"\n## {line}\n", flush=True)
        script, *arguments = (token.replace("DATA", str(data), 1) for token in shlex.split(line))
        subprocess.run(
            [sys.executable, Path(__file__).with_name(script), *arguments], check=True, env=environment
        )
