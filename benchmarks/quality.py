"""Trains on a store for each seed and each set of overrides, and prints test scores and training times.

python benchmarks/quality.py DATA "train.head=exact" "train.head=sampled" [--seeds 3]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import dist_iova
from dist_iova.config import parse_overrides


def measure(data: Path, overrides: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        settings = {**parse_overrides(overrides.split()), "train.seed": seed}
        run = dist_iova.train(data, out, settings=settings, refit=False, quiet=True)
        records, scores = run.metrics(), dist_iova.evaluate(run)
        validation = [record["seconds/evaluation"] for record in records[: run.best_epoch]]
        return {
            "ndcg@10": scores["ndcg@10"],
            "recall@20": scores["recall@20"],
            "best_epoch": run.best_epoch,
            "training_seconds_to_best": records[run.best_epoch - 1]["elapsed_seconds"] - sum(validation),
            "whole_run_seconds": records[-1]["elapsed_seconds"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for overrides in arguments.overrides:
        results = [measure(arguments.data, overrides, seed) for seed in range(arguments.seeds)]
        print(overrides, flush=True)
        for name in results[0]:
            values = [result[name] for result in results]
            print(f"  {name} {statistics.mean(values):.4f} ({min(values):.4f} to {max(values):.4f})", flush=True)


if __name__ == "__main__":
    main()
