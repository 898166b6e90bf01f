"""Replays the last days of a log through the nightly job, and sets its warm starts beside fresh runs.

    python benchmarks/nights.py LOG.parquet [--nights 30] [--every 1] [--items N] [--fresh-every 7]

The log has a `user`, an `item` and a `time` in Unix seconds. Scores are NDCG@10 on each night's test period.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import dist_iova
from dist_iova.publishing.gate import GateError

DAY = 86_400
TRAIN: dict[str, Any] = {"refit": False, "quiet": True}  # neither a score nor a warm start reads the refit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--nights", type=int, default=30, help="of days with events")
    parser.add_argument("--every", type=int, default=1, help="nights from one comparison to the next")
    parser.add_argument("--items", type=int, help="keep only so many of the most used")
    parser.add_argument("--fresh-every", type=int, default=7)
    given = parser.parse_args()
    log, pairs = pd.read_parquet(given.log), []
    log = log[log.item.isin(log.item.value_counts().index[: given.items])]
    print("| Night | Warm starts in a row | Score | Fresh run's | CPU seconds |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        job: dict[str, Any] = {"log": f"{scratch}/log.parquet", "root": f"{scratch}/root", "train": TRAIN}
        for number, day in enumerate(np.unique(log.time // DAY)[-given.nights :]):
            log[log.time // DAY <= day].to_parquet(job["log"], index=False)
            date, start, fresh = np.datetime64(int(day), "D"), time.process_time(), ""
            try:
                night = dist_iova.nightly(job | {"fresh_every": given.fresh_every})
            except GateError as error:
                print(f"| {date} | not published: {error.args[0]} |", flush=True)
                continue
            seconds = time.process_time() - start
            if night.warm_starts and number % given.every == 0:
                run = dist_iova.train(night.data, Path(scratch, str(date)), **TRAIN)
                pairs.append((night.score, dist_iova.evaluate(run)[night.metric]))
                fresh = f"{pairs[-1][1]:.4f}"
            print(f"| {date} | {night.warm_starts} | {night.score:.4f} | {fresh} | {seconds:.0f} |", flush=True)
    changes = np.divide(*np.transpose(pairs)) - 1
    margin = stats.sem(changes) * stats.t.ppf(0.975, len(changes) - 1)
    print(f"Warm over fresh on {len(changes)} nights: {changes.mean():+.1%} ± {margin:.1%}, ", end="")
    print(f"from {changes.min():+.1%} to {changes.max():+.1%}")


if __name__ == "__main__":
    main()
