"""The default model beside RecTools' SASRec on the same cut, with ten times our CPU time for SASRec.

    python benchmarks/sasrec.py DATA --out FOLDER --python PYTHON_WITH_RECTOOLS [--logs NAME ...]

DATA is as for next_period.py. SASRec trains on every event before the test period. Its lists are scored on the test
period after each tenth of its time, and the best score is kept, which favours it.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

K, TIMES_OURS = 10, 10


def sasrec(folder: Path, seconds: float) -> None:
    """Runs in RecTools' environment, and saves lists with and without a user's own items."""
    import pytorch_lightning as lightning
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    def trainer() -> Any:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        return lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, **quiet)

    lightning.seed_everything(0)
    events, users = pd.read_parquet(folder / "events.parquet"), np.load(folder / "users.npy")
    dataset, length = Dataset.construct(events), min(int(events["user_id"].value_counts().quantile(0.95)), 50)
    sizes = {"n_factors": 64, "n_blocks": 2, "n_heads": 2, "session_max_len": length, "dropout_rate": 0.3}
    model = SASRecModel(loss="sampled_softmax", n_negatives=64, lr=3e-3, get_trainer_func=trainer, **sizes)
    spent, epochs, saved = 0.0, 0, 0
    while spent < seconds:
        start = time.process_time()
        model.fit_partial(dataset, 1, 1)
        spent, epochs = spent + time.process_time() - start, epochs + 1
        if spent > (saved + 1) * seconds / 10:
            saved += 1
            for repeats in (False, True):
                lists = model.recommend(users, dataset, K, not repeats, on_unsupported_targets="ignore")
                lists.to_parquet(folder / f"lists-{repeats}-{epochs}.parquet")


def compare(log: Path, folder: Path, python: Path) -> None:
    import torch
    from next_period import ALONE, LOGS, read

    import dist_iova
    from dist_iova.evaluation.comparison import METRIC
    from dist_iova.evaluation.ranking import score_test
    from dist_iova.models.base import Model
    from dist_iova.ops.constraints import Constraints
    from dist_iova.ops.interface import Ranking
    from dist_iova.store.matrix import TEST
    from dist_iova.store.rows import Rows
    from dist_iova.training.backtest import at_test_cut
    from dist_iova.training.shared_rows import SharedRows

    class Saved(Model):
        def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
            lists, items = pd.read_parquet(self.settings), torch.full((view.matrix.users, k), -1)
            items[lists["user_id"].tolist(), (lists["rank"] - 1).tolist()] = torch.tensor(lists["item_id"].tolist())
            return Ranking(items[history.users], torch.zeros(history.size, k))

    store, start = dist_iova.prepare(read(log), folder / "data"), time.process_time()
    ours, view = at_test_cut(dist_iova.train(store, folder / "run", refit=False, quiet=True), store, ALONE)
    seconds, events = time.process_time() - start, view.matrix.events
    rows = SharedRows(view.matrix, ALONE).events()
    assert events is not None and rows.times is not None
    user, item, moment = rows.entries()[0].numpy(), rows.items.numpy(), rows.times.numpy()
    frame = pd.DataFrame({"user_id": user, "item_id": item, "datetime": pd.to_datetime(moment, unit="s"), "weight": 1})
    # The order within a basket would tell SASRec the items' numbers.
    frame.sample(frac=1, random_state=0).to_parquet(folder / "events.parquet")
    np.save(folder / "users.npy", np.flatnonzero(events.lengths(TEST)))
    subprocess.run([python.absolute(), __file__, "sasrec", folder, str(TIMES_OURS * seconds)], check=True)
    for repeats in LOGS[log.name]:
        saved = {int(path.stem.rpartition("-")[2]): path for path in folder.glob(f"lists-{repeats}-*")}
        models = {"ours": ours} | {epoch: Saved(saved[epoch], ours.catalogue) for epoch in sorted(saved)}
        scores = {name: score_test(model, view, ALONE, repeats=repeats).means[METRIC] for name, model in models.items()}
        best = max(saved, key=scores.__getitem__)
        print(
            f"{log.name}, {'repeats' if repeats else 'new items'}: {scores['ours']:.4f} in {seconds:.0f} CPU s. "
            f"SASRec: {scores[best]:.4f} at epoch {best} of {max(saved)}.",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--python", type=Path, required=True, help="an interpreter with rectools[torch] and pyarrow")
    parser.add_argument("--logs", nargs="+", default=["online-retail", "movietweetings", "amazon-beauty"])
    given = parser.parse_args()
    for name in given.logs:
        compare(given.data / name, given.out / name, given.python)


if __name__ == "__main__":
    sasrec(Path(sys.argv[2]), float(sys.argv[3])) if sys.argv[1:2] == ["sasrec"] else main()
