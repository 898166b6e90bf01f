"""Trains every model on a store, and prints its test score and its cost.

python benchmarks/models.py DATA [--recipes PREFIX] [--only MODEL ...]

A model takes the shipped recipe PREFIX-MODEL if there is one, and else its defaults.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import dist_iova
from dist_iova.config import shipped_recipes
from dist_iova.models import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipes", default="")
    parser.add_argument("--only", nargs="+", default=list(MODELS))
    arguments = parser.parse_args()
    print("| Model | NDCG@10 | RMSE | Best epoch | Epoch, s | Whole run, s |\n|---|--:|--:|--:|--:|--:|")
    for name in arguments.only:
        recipe = shipped_recipes().get(f"{arguments.recipes}-{name}")
        with tempfile.TemporaryDirectory() as out:
            run = dist_iova.train(arguments.data, out, model=name, config=recipe, refit=False, quiet=True)
            records, scores, users = run.metrics(), dist_iova.evaluate(run), run.data.summary.training_users
            seconds = [users / record["users_per_second"] for record in records]
            # A kNN model finds all its neighbours in the first.
            epoch = seconds[0] if name.endswith("knn") else statistics.median(seconds)
            rmse = f"{scores['rmse']:.4f}" if "rmse" in scores else ""
            cells = (
                f"{scores['ndcg@10']:.4f}",
                rmse,
                run.best_epoch,
                f"{epoch:.3f}",
                round(records[-1]["elapsed_seconds"]),
            )
        print(f"| `{name}` | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
