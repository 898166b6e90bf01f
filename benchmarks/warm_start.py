"""How many epochs a warm start takes to reach a fresh run's best validation score, with 5% new events and items.

Yesterday's log is today's without a random 5% of the items, and without more events up to at least 5% of them all.
Today's store continues yesterday's, so no validation event has been trained on.

    python benchmarks/warm_start.py STORE [--model NAME]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import dist_iova
from dist_iova.store.folder import Store
from dist_iova.store.matrix import EVERYTHING

NEW = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Store.open)
    parser.add_argument("--model")
    given = parser.parse_args()
    matrix, rng = given.store.matrix, np.random.default_rng(0)
    log = pa.table({"user": np.repeat(np.arange(matrix.users), matrix.lengths(EVERYTHING)), "item": matrix.indices})
    old = (rng.random(matrix.items) >= NEW)[matrix.indices]
    old &= rng.random(len(old)) < (1 - NEW) / old.mean()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        yesterday = dist_iova.prepare(log.filter(old), folder / "yesterday")
        today = dist_iova.prepare(log, folder / "today", continues=yesterday)
        first = dist_iova.train(yesterday, folder / "first", model=given.model, refit=False, quiet=True)
        fresh = dist_iova.train(today, folder / "fresh", model=given.model, refit=False, quiet=True)
        warm = dist_iova.train(today, folder / "warm", warm_start=first, refit=False, quiet=True)
        scores = [[record["validation/ndcg@10"] for record in run.metrics()] for run in (fresh, warm)]
        moved = warm.data.warm_start.moved_events if warm.data.warm_start else 0
        print(f"{1 - old.mean():.1%} new events; {moved} held-out events seen before")
        for name, run, own in zip(("fresh", "warm"), (fresh, warm), scores, strict=True):
            test, seconds = dist_iova.evaluate(run)["ndcg@10"], run.metrics()[-1]["elapsed_seconds"]
            print(f"{name}: {max(own):.4f} at epoch {run.best_epoch} of {len(own)}, test {test:.4f}, {seconds:.0f} s")
        print("warm over fresh's best, by epoch:", *(f"{score / max(scores[0]):.2%}" for score in scores[1]))


if __name__ == "__main__":
    main()
