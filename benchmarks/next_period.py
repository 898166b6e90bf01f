"""The default model on what users did next, beside tuned baselines, and what each of its parts adds.

    python benchmarks/next_period.py DATA --out FOLDER [--logs NAME ...] [--parts]

DATA has a folder for each log, with a `log.parquet` of `user`, `item` and `time`. Stores and runs are kept in FOLDER,
and are not made again. Scores are test NDCG@10, and everything is chosen on the validation period.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

import dist_iova
from dist_iova import models
from dist_iova.evaluation.comparison import METRIC, score_beside
from dist_iova.evaluation.ranking import score_test, tally_lists
from dist_iova.models.base import Model
from dist_iova.models.temporal.trends import ALL_TIME
from dist_iova.ops.layers import Ranker
from dist_iova.ops.select import open_catalogue
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.snapshot import Tensors
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import VALIDATION
from dist_iova.store.views import until_validation
from dist_iova.training.backtest import at_test_cut, tuned_baseline
from dist_iova.training.events import Link
from dist_iova.training.loop import Trainer

ALONE = Group(torch.device("cpu"))
LOGS = {  # whether each is scored on new items, with repeats, or both
    "online-retail": (True, False),
    "movietweetings": (False,),
    "amazon-beauty": (False,),
    "complete-journey": (True,),
    "deskdrop": (False, True),
}
EASE_ITEMS, PENALTIES, HALF_LIVES = 8000, (100, 500, 2500), (1, 3, 20, 100, np.inf)
PARTS = "autoencoder", "item-item regression", "what follows what", "trends"


def read(folder: Path) -> pd.DataFrame:
    log = pd.read_parquet(folder / "log.parquet")
    if folder.name == "online-retail":
        log = log[log.event == "purchase"]
    if folder.name == "complete-journey":
        log = log[log.groupby("item").user.transform("nunique") >= 10]
    return log[["user", "item", "time"]]


class RecentEase(Model):
    """EASE over the items most wanted of late. An event's weight halves with every `half_life` later ones."""

    reads_events = True
    half_life = np.inf

    def __init__(self, store: Store, penalty: float) -> None:
        super().__init__(None, open_catalogue(store.summary, "numba", "fp32", ALONE))
        matrix, self.ranker = store.matrix, Ranker(self.catalogue)
        recent = matrix.recent_counts(4 * store.summary.period)
        self.kept = torch.from_numpy(np.argsort(-recent, kind="stable")[:EASE_ITEMS].copy())
        indices, offsets = np.concatenate(list(matrix.in_training(matrix.indices))), matrix.training_lengths().cumsum()
        rows = sp.csr_array((np.ones(len(indices), np.float32), indices, np.append(0, offsets)))[:, self.kept.numpy()]
        gram = torch.from_numpy((rows.T @ rows).toarray()) + penalty * torch.eye(len(self.kept))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        self.weights = torch.zeros(matrix.items, len(self.kept))
        self.weights[self.kept] = (inverse / -inverse.diagonal()).fill_diagonal_(0)
        self.ranker.fill(torch.from_numpy(recent / recent.max() * 1e-6))

    def lists(self, history, constraints, k):
        def scores(rows):
            events = history.events.take(rows)
            row, place = events.places()
            frame = pd.DataFrame({"row": row, "item": events.items[place], "time": events.times[place]})
            later = frame.groupby("row").time.rank(ascending=False) - 1  # the same for all of a basket
            weights = (0.5 ** (later / self.half_life).clip(upper=40)).groupby([frame.row, frame.item]).max()
            row, item = (torch.tensor(weights.index.get_level_values(level)) for level in (0, 1))
            pairs = events.of_lengths(item, row.bincount(minlength=events.size), torch.tensor(weights.values).float())
            dense = torch.zeros(events.size, len(self.ranker.padded))
            dense[:, self.kept] = self.ops.row_sums(self.weights, pairs)
            return dense

        return self.ranker.top_k(scores, constraints, k)


def tuned_ease(store: Store, tasks: tuple[bool, ...]) -> dict[bool, tuple[float, float]]:
    """Return the penalty and the half-life that validate best, on new items and with repeats."""
    view, scores = until_validation(store), {repeats: {} for repeats in tasks}
    for penalty in PENALTIES:
        model = RecentEase(view, penalty)
        for repeats, model.half_life in product(tasks, HALF_LIVES):
            matrix = view.matrix.with_repeats() if repeats else view.matrix
            users, loader = np.flatnonzero(matrix.lengths(VALIDATION)), BatchLoader(matrix, ALONE.device, events=True)
            tally = tally_lists(model, loader, users, VALIDATION, ALONE, repeats=repeats)
            scores[repeats][penalty, model.half_life] = tally.means(len(users), ALONE)[METRIC]
    return {repeats: max(found, key=found.get) for repeats, found in scores.items()}


@contextmanager
def without(part: str, model: Model) -> Iterator[None]:
    trends = model.temporal.trends.features
    tensor = {
        "autoencoder": model.averaged.head.weight.padded,
        "item-item regression": model.item_item.by_source.values,
        "what follows what": model.temporal.follows.by_source.values,
        "trends": trends,
    }[part]
    kept = tensor.clone()
    tensor.copy_(kept[:, ALL_TIME, None] if tensor is trends else torch.zeros(()))
    yield
    tensor.copy_(kept)


def ablations(run: RunFolder, store: Store, model: Model, view: Store, tasks: tuple[bool, ...]) -> Iterator[tuple]:
    """Yield each part with the scores without it, for which the blend is fitted again."""
    trainer = Trainer(models.configure(run.settings), until_validation(store), ALONE, Link())
    run.weights.read_into(Tensors.of(trainer.model))
    for part in PARTS:
        with without(part, trainer.model), without(part, model):
            trainer.fit_blend()
            model.temporal.blend.load_state_dict(trainer.model.temporal.blend.state_dict())
            yield part, [score_test(model, view, ALONE, repeats=repeats).means[METRIC] for repeats in tasks]
    model.temporal = None
    yield "all that reads time", [score_test(model, view, ALONE, repeats=repeats).means[METRIC] for repeats in tasks]


def measure(log: Path, out: Path, with_parts: bool) -> dict[str, dict[str, str]]:
    tasks = LOGS[log.name]
    store = Store.open(out / "data") if (out / "data").exists() else dist_iova.prepare(read(log), out / "data")
    run = dist_iova.train(store, out / "run", resume=True, refit=False, quiet=True)
    start = time.process_time()
    model, view = at_test_cut(run, store, ALONE)
    print(f"{log.name}: catching up took {time.process_time() - start:.1f} CPU seconds", flush=True)
    columns = {}
    for repeats, (penalty, half_life) in tuned_ease(store, tasks).items():
        baselines = {name: tuned_baseline(name, store, ALONE) for name in ("recent-pop", "buy-again")[: 1 + repeats]}
        baselines["recent EASE"] = RecentEase(view, penalty)
        baselines["recent EASE"].half_life = half_life
        found = score_beside(model, baselines, view, ALONE, repeats)
        scores = {name: found[f"{name}/{METRIC}"] for name in baselines}
        best = max(scores, key=scores.get)
        lead = f"{found[f'{best}/lead'] / scores[best]:+.1%} ± {found[f'{best}/margin'] / scores[best]:.1%}"
        column = {"users": f"{found['users']:,}", "iova-plus": f"{found[METRIC]:.4f}", "over the best baseline": lead}
        column |= {name: f"{score:.4f}" for name, score in scores.items()}
        columns[f"{log.name}, {'repeats' if repeats else 'new items'}"] = column
    for part, scores in ablations(run, store, model, view, tasks) if with_parts else ():
        for column, score in zip(columns.values(), scores, strict=True):
            column[f"without {part}"] = f"{score:.4f}"
    return columns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--parts", action="store_true", help="also score the model without each of its parts")
    given = parser.parse_args()
    for name in given.logs:
        print(
            pd.DataFrame(measure(given.data / name, given.out / name, given.parts)).fillna("").to_string(), flush=True
        )
