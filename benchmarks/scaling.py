"""Times training on each number of workers in both layouts, and prints its speed-up, traffic and memory.

python benchmarks/scaling.py [SHAPE or STORE] [--workers 1 2 4 8] [--batch 500] [--users N] [--torchrun] [KEY=VALUE ...]

Each worker gets a GPU or, without one, a single thread. With RAY_ADDRESS set, DATA and TMPDIR must be shared.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from dist_iova.runs.folder import RunFolder
from dist_iova.store.folder import Store
from dist_iova.tools.bench import store_to_time

HEADER = """\
| Workers | Layout | Step, ms | Of it, communication | Users/s | Speed-up | Efficiency | MB sent a step | Peak GiB |
|--:|---|--:|--:|--:|--:|--:|--:|--:|"""


def measure(data: Store, recipe: str, workers: int, settings: dict[str, Any], torchrun: bool) -> dict[str, float]:
    """The median of the epochs after the first, which compiles and captures."""
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={workers}"] * torchrun
    with tempfile.TemporaryDirectory() as out:
        words = "train", str(data.path), "--no-refit", "--out", out, "--config", recipe, "--workers", str(workers)
        command = [
            sys.executable,
            *launcher,
            "-m",
            "dist_iova",
            *words,
            *(f"{key}={value}" for key, value in settings.items()),
        ]
        # A private Ray cluster shares the driver's threads among its workers.
        threads = {"OMP_NUM_THREADS": "1" if torchrun else str(workers)}
        subprocess.run(command, env=os.environ | threads, check=True, stdout=subprocess.DEVNULL)
        records = RunFolder.open(out).metrics()
    return {key: float(np.median([record[key] for record in records[1:] or records])) for key in records[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", default="ml-20m")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--layouts", nargs="+", default=["items", "users"])
    parser.add_argument("--config", default="yardstick")
    parser.add_argument("--batch", type=int, default=500)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--users", type=int, help="use only this many of the users")
    parser.add_argument("--torchrun", action="store_true", help="start the workers without Ray")
    arguments = parser.parse_intermixed_args()
    settings = {"train.batch_size": arguments.batch, "train.epochs": arguments.epochs}
    settings |= {"train.patience": arguments.epochs, **dict(word.split("=", 1) for word in arguments.overrides)}
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        store, base = store_to_time(arguments.data, arguments.users, Path(scratch, "data")), None
        users = store.summary.users
        steps = -(-users // arguments.batch)
        for workers in arguments.workers:
            for layout in arguments.layouts if workers > 1 else ["users"]:
                found = measure(
                    store, arguments.config, workers, settings | {"parallel.layout": layout}, arguments.torchrun
                )
                rate = found["users_per_second"]
                base = base or rate / workers
                print(
                    f"| {workers} | {layout if workers > 1 else ''} | {1e3 * users / rate / steps:,.1f} "
                    f"| {1e3 * found['seconds/communication'] / steps:,.1f} | {rate:,.0f} | {rate / base:.2f}× "
                    f"| {rate / base / workers:.0%} | {found['workers/bytes_reduced_per_step'] / 1e6:,.1f} "
                    f"| {found['workers/peak_memory_gib']:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
