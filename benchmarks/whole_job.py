"""Times the default job beside implicit's ALS, from a Parquet log to every user's top 10, and scores both lists.

python benchmarks/whole_job.py LOG [--test LOG] --python PYTHON_WITH_IMPLICIT [--user COL --item COL]

Without --test, a seeded tenth of each user's events is kept from both sides, and scored.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

K = 10


def als(log: str, out: str) -> None:
    """Runs in implicit's environment, with 128 factors and its default 15 iterations."""
    import scipy.sparse as sp
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    table = pq.read_table(log)
    (users, row), (items, column) = (
        np.unique(table[name].to_numpy(), return_inverse=True) for name in ("user", "item")
    )
    matrix = sp.csr_matrix((np.ones(len(row), np.float32), (row, column)))
    with threadpool_limits(1, "blas"):  # as implicit asks, for fitting
        model = AlternatingLeastSquares(128, random_state=0)
        model.fit(matrix, show_progress=False)
    listed = model.recommend(np.arange(len(users)), matrix, N=K)[0]
    ranks = np.tile(np.arange(1, K + 1), len(users))
    pq.write_table(pa.table({"user": users.repeat(K), "item": items[listed.ravel()], "rank": ranks}), out)


def write_input(arguments: argparse.Namespace, folder: Path) -> pa.Table:
    """Writes log.parquet, and returns the events to score. Both hold the store's numbers for ids."""
    import dist_iova
    from dist_iova.store.matrix import PARTS, TEST

    columns = {name: value for name in ("user", "item") if (value := getattr(arguments, name)) is not None}
    matrix = dist_iova.prepare(arguments.log, folder / "split", test=arguments.test, split="per-user", **columns).matrix
    user, part = np.divmod(np.repeat(np.arange(len(matrix.offsets) - 1), np.diff(matrix.offsets)), PARTS)
    events = pa.table({"user": user, "item": matrix.indices.astype(np.int64)})
    pq.write_table(events.filter(part != TEST.start), folder / "log.parquet")
    return events.filter(part == TEST.start)


def ndcg(lists: Path, test: pa.Table) -> float:
    hits = pq.read_table(lists, columns=["user", "item", "rank"]).join(test, ["user", "item"], join_type="inner")
    sizes, discounts = np.bincount(test["user"].to_numpy()), 1 / np.log2(np.arange(K) + 2)
    gains = np.bincount(hits["user"].to_numpy(), discounts[hits["rank"].to_numpy() - 1], len(sizes))
    return float((gains / discounts.cumsum()[np.clip(sizes, 1, K) - 1])[sizes > 0].mean())


def seconds(*command: object, cwd: Path) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, cwd=cwd, stdout=sys.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("log", "--test", "--user", "--item"):
        parser.add_argument(name)
    parser.add_argument("--python", type=Path, required=True, help="an interpreter with implicit and pyarrow")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        test, ours = write_input(arguments, folder), (sys.executable, "-m", "dist_iova")
        theirs = seconds(arguments.python.absolute(), Path(__file__).resolve(), "als", cwd=folder)
        stages = [
            seconds(*ours, "prepare", "log.parquet", "--out", "data", cwd=folder),
            seconds(*ours, "train", "data", "--out", "run", cwd=folder),
            seconds(*ours, "recommend", "run", "-k", K, "--out", "ours.parquet", cwd=folder),
        ]
        print(f"implicit: {theirs:.0f} s, NDCG@10 {ndcg(folder / 'als.parquet', test):.4f}")
        print(
            f"dist_iova: {sum(stages):.0f} s ({' + '.join(f'{each:.0f}' for each in stages)}), "
            f"NDCG@10 {ndcg(folder / 'ours.parquet', test):.4f}, {sum(stages) / theirs:.1f} times as long"
        )


if __name__ == "__main__":
    als("log.parquet", "als.parquet") if sys.argv[1:] == ["als"] else main()
