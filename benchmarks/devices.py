"""Times the default model's whole `train` on the GPU, and sets its scores on real data beside the CPU's.

DIST_IOVA_DATA=FOLDER python benchmarks/devices.py
"""

import os
import tempfile
import time
from pathlib import Path

import dist_iova
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.store.folder import Store
from dist_iova.tools.bench import SHAPES


def row(name: str, store: Store, device: str, out: Path) -> str:
    start = time.perf_counter()
    run = dist_iova.train(store, out, settings={"train.device": device}, refit=False, quiet=True)
    seconds, scores = time.perf_counter() - start, dist_iova.evaluate(run, device=device)
    cells = name, run.execution.device, len(run.metrics()), f"{seconds:.1f}"
    return f"| {' | '.join(map(str, cells))} | {scores['ndcg@10']:.4f} | {scores['recall@20']:.4f} |"


def main() -> None:
    data = Path(os.environ["DIST_IOVA_DATA"])
    print("| Data | Device | Epochs | `train`, s | NDCG@10 | Recall@20 |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ten_core = {"user": 0, "item": 1, "rating": 2, "min_rating": 3, "min_user": 10, "min_item": 10}
        stores = {
            "MovieLens-1M": dist_iova.prepare(data / "ml-1m/ratings.csv.gz", folder / "ml-1m", **ten_core),  # type: ignore[arg-type]
            "Gowalla": dist_iova.prepare(
                data / "gowalla/train.txt", folder / "gowalla", test=data / "gowalla/test.txt"
            ),
            "ml-20m (synthetic)": dist_iova.prepare(planted_tastes(*SHAPES["ml-20m"]), folder / "ml-20m"),
        }
        cases = [(name, "cuda") for name in stores] + [("MovieLens-1M", "cpu")]
        for number, (name, device) in enumerate(cases):
            print(row(name, stores[name], device, folder / f"run-{number}"))


if __name__ == "__main__":
    main()
