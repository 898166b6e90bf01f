"""Times each job through the command line and through Python, on synthetic logs of two sizes.

python benchmarks/interfaces.py
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import dist_iova
from dist_iova.preparing.synthetic import planted_tastes

USERS, ITEMS, DRAWS_A_USER = (3_000, 100_000), 20_000, 40


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "dist_iova", *map(str, words)], check=True, capture_output=True)


def time_jobs(folder: Path, users: int) -> dict[str, tuple[float, float]]:
    """Each job's seconds as a command, and as a call."""
    events, log = planted_tastes(users, ITEMS, users * DRAWS_A_USER).tocoo(), folder / "log.csv"
    order = np.random.default_rng(0).permutation(events.nnz)
    pyarrow.csv.write_csv(pa.table({"user": events.row[order], "item": events.col[order]}), log)
    data, run = folder / "data", folder / "run"
    jobs: dict[str, tuple[list[object], Callable[[], object]]] = {
        "prepare": (["prepare", log, "--out", data], lambda: dist_iova.prepare(log, folder / "data2")),
        "train, one epoch": (
            ["train", data, "--no-refit", "--out", run, "train.epochs=1"],
            lambda: dist_iova.train(data, folder / "run2", settings={"train.epochs": 1}, refit=False, quiet=True),
        ),
        "evaluate": (["evaluate", run], lambda: dist_iova.evaluate(run)),
        "recommend": (
            ["recommend", run, "--out", folder / "a.parquet"],
            lambda: dist_iova.recommend(run, folder / "b.parquet"),
        ),
        "recommend --history, to CSV": (
            ["recommend", run, "--history", log, "--out", folder / "a.csv"],
            lambda: dist_iova.recommend(run, folder / "b.csv", history=log),
        ),
        "similar, every item": (
            ["similar", run, "--out", folder / "c.parquet"],
            lambda: dist_iova.similar(run, folder / "d.parquet"),
        ),
        "export": (["export", run, "--out", folder / "a"], lambda: dist_iova.export(run, folder / "b")),
        "report": (["report", run, "--out", folder / "c"], lambda: dist_iova.report(run, folder / "d")),
    }
    return {name: (seconds(partial(command, *words)), seconds(call)) for name, (words, call) in jobs.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # The first pass loads the libraries and kernels, and is not reported.
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(1 + len(USERS))]
        _, *sizes = map(time_jobs, folders, (100, *USERS))
        print("| Seconds: command / Python | " + " | ".join(f"{users:,} users" for users in USERS) + " |")
        print("|---|" + "--:|" * len(USERS))
        for name in sizes[0]:
            print(f"| {name} | " + " | ".join("{:.1f} / {:.2f}".format(*size[name]) for size in sizes) + " |")

        print(f"\n--help: {np.median([seconds(partial(command, '--help')) for _ in range(9)]):.2f} s")
        wide = dist_iova.train(
            folders[1] / "data", Path(scratch, "wide"), model="mult-vae", settings={"train.epochs": 1}, quiet=True
        )
        for name, run in (("iova-plus", folders[1] / "run"), ("mult-vae", wide.path)):
            request = partial(dist_iova.load(run, device="cpu").recommend, [list(range(0, 1000, 20))], 100)
            times = 1000 * np.array([seconds(request) for _ in range(500)])
            print(
                "One history, {}: median {:.2f} ms, 99th percentile {:.2f} ms".format(
                    name, *np.percentile(times, [50, 99])
                )
            )


if __name__ == "__main__":
    main()
