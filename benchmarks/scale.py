"""Times the default job on a large synthetic log with a long tail, from Parquet to every user's top 100.

python benchmarks/scale.py [--users N] [--items N] [--events N] [KEY=VALUE ...]

It then times the ranking alone with the trained weights, and compares some lists with the plain definition's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

K, TIMED_USERS, CHECKED_USERS = 100, 20_480, 64


def write_log(path: Path, users: int, items: int, events: int) -> None:
    from dist_iova.preparing.synthetic import planted_tastes

    log = planted_tastes(users, items, events, tastes=200, head_share=0.002).tocoo()
    counts = np.bincount(log.col)
    counts = np.sort(counts[counts > 0])
    print(f"{log.nnz:,} events, {users:,} users, {len(counts):,} items (synthetic)")
    print(f"Events an item: median {np.median(counts):.0f}, most {counts[-1]:,}", flush=True)
    pq.write_table(pa.table({"user": log.row, "item": log.col}), path)


def run(folder: Path, *words: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "dist_iova", *map(str, words)], cwd=folder, stdout=sys.stderr)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{words[0]} failed.")
    print(f"{words[0]}: {time.perf_counter() - start:,.0f} s, {usage.ru_maxrss / 2**20:.1f} GiB at most", flush=True)


def rank(folder: Path) -> None:
    import torch

    from dist_iova.ops.constraints import Constraints
    from dist_iova.ops.interface import Ranking
    from dist_iova.ops.plain import PlainOps
    from dist_iova.parallel.group import Group
    from dist_iova.runs.folder import RunFolder
    from dist_iova.store.folder import Store
    from dist_iova.store.loader import BatchLoader
    from dist_iova.store.matrix import TRAIN

    cpu, matrix = torch.device("cpu"), Store.open(folder / "data").matrix
    model, loader = RunFolder.open(folder / "run").served.load_model(Group(cpu)), BatchLoader(matrix, cpu)

    def lists(users: int, at_once: int) -> Ranking:
        blocks = loader.blocks(np.split(np.arange(users), range(at_once, users, at_once)))
        rankings = [model.rank(block.rows(TRAIN), Constraints(block.rows(TRAIN)), K) for block in blocks]
        return Ranking(*map(torch.cat, zip(*rankings, strict=True)))

    found, users = lists(CHECKED_USERS, CHECKED_USERS), min(TIMED_USERS, matrix.users)
    start = time.perf_counter()
    lists(users, 512)
    print(f"Top-{K}: {users / (time.perf_counter() - start):,.0f} users/s")
    model.ops.mixed_top_k = PlainOps().mixed_top_k  # type: ignore[method-assign]
    wanted = lists(CHECKED_USERS, 8)
    same, error = (found.items == wanted.items).float().mean(), (found.scores - wanted.scores).abs().max()
    print(f"{same:.2%} of the places hold the plain definition's item, and scores differ by at most {error:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    for name, default in (("users", 2_000_000), ("items", 1_000_000), ("events", 100_000_000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory would include this process's
            pool.submit(write_log, folder / "log.parquet", given.users, given.items, given.events).result()
        run(folder, "prepare", "log.parquet", "--out", "data")
        run(folder, "train", "data", "--out", "run", *given.settings)
        run(folder, "recommend", "run", "-k", K, "--out", "lists.parquet")
        rank(folder)


if __name__ == "__main__":
    main()
