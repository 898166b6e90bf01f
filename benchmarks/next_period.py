"""The default model on what users did next, beside tuned baselines, and what each of its parts adds.

    python benchmarks/next_period.py DATA --out FOLDER [--logs NAME ...] [--parts]

DATA has a folder for each log, with a `log.parquet` of `user`, `item` and `time`. Stores and runs are kept in FOLDER,
and are not made again. Scores are test NDCG@10, and everything is chosen on the validation period.
Beside a baseline is the lead of the default model over it, with its paired 95% interval.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

import dist_iova
from dist_iova import models
from dist_iova.evaluation.comparison import METRIC, score_beside
from dist_iova.evaluation.ranking import score_test, tally_lists
from dist_iova.models.base import Model
from dist_iova.models.iova_plus import IovaPlus
from dist_iova.models.temporal.trends import ALL_TIME
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Ranker
from dist_iova.ops.select import open_catalogue
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.snapshot import Tensors
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import VALIDATION
from dist_iova.store.rows import Rows
from dist_iova.store.views import until_test, until_validation
from dist_iova.training.backtest import at_test_cut, tuned_baseline
from dist_iova.training.loop import Trainer

ALONE = Group(torch.device("cpu"))
LOGS = {  # whether each is scored on new items, with repeats, or both
    "online-retail": (True, False),
    "movietweetings": (False,),
    "amazon-beauty": (False,),
    "complete-journey": (True,),
    "deskdrop": (False, True),
}
EASE_ITEMS = 8000
PARTS = "autoencoder", "item-item regression", "what follows what", "trends"


def read(folder: Path) -> pd.DataFrame:
    log = pd.read_parquet(folder / "log.parquet")
    if folder.name == "online-retail":
        log = log[log.event == "purchase"]
    if folder.name == "complete-journey":
        log = log[log.groupby("item").user.transform("nunique") >= 10]
    return log[["user", "item", "time"]]


def events_of(history: Rows) -> pd.DataFrame:
    assert history.events is not None
    assert history.events.times is not None
    row, place = history.events.places()
    return pd.DataFrame({"row": row, "item": history.events.items[place], "time": history.events.times[place]})


class RecentEase(Model):
    """EASE over the items most wanted of late. An event's weight halves with every `half_life` later ones."""

    reads_events = True
    half_life: float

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

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        def scores(rows: slice) -> Tensor:
            frame, size = events_of(history.take(rows)), history.take(rows).size
            later = frame.groupby("row").time.rank(ascending=False) - 1  # the same for all of a basket
            weights = (0.5 ** (later / self.half_life).clip(upper=40)).groupby([frame.row, frame.item]).max()
            row, item = (torch.tensor(weights.index.get_level_values(level)) for level in (0, 1))
            pairs = Rows.of_lengths(item, row.bincount(minlength=size), torch.tensor(weights.values).float())
            dense = torch.zeros(size, len(self.ranker.padded))
            dense[:, self.kept] = self.ops.row_sums(self.weights, pairs)
            return dense

        return self.ranker.top_k(scores, constraints, k)


class PopularAgain(Model):
    """Buy-again, times a `power` of the item's recent popularity. `half_life` is in validation periods."""

    reads_events = True
    half_life: float

    def __init__(self, store: Store, power: float) -> None:
        super().__init__(None, open_catalogue(store.summary, "numba", "fp32", ALONE))
        self.ranker, recent = Ranker(self.catalogue), store.matrix.recent_counts(store.summary.period)
        self.factors = (recent / recent.max()) ** power
        self.ranker.fill(torch.from_numpy(recent / recent.max() * 1e-9))

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        def scores(rows: slice) -> Tensor:
            frame, dense = events_of(history.take(rows)), torch.zeros(history.take(rows).size, len(self.ranker.padded))
            ages = (frame.groupby("row").time.transform("max") - frame.time) / self.catalogue.period
            np.add.at(dense.numpy(), (frame.row, frame.item), 0.5 ** (ages / self.half_life) * self.factors[frame.item])
            return dense

        return self.ranker.top_k(scores, constraints, k)


GRIDS = {RecentEase: ((100, 500, 2500), (1, 3, 20, 100, np.inf)), PopularAgain: ((0.1, 0.25, 0.5, 1), (1, 4, 16))}


def tuned(kind: Any, store: Store, repeats: bool) -> Model:
    """Return the baseline with the setting and the half-life that validate best, counted up to the test period."""
    view, (settings, half_lives), scores = until_validation(store), GRIDS[kind], {}
    matrix = view.matrix.with_repeats() if repeats else view.matrix
    users, loader = np.flatnonzero(matrix.lengths(VALIDATION)), BatchLoader(matrix, ALONE.device, events=True)
    for setting in settings:
        model = kind(view, setting)
        for model.half_life in half_lives:
            tally = tally_lists(model, loader, users, VALIDATION, ALONE, repeats=repeats)
            scores[setting, model.half_life] = tally.means(len(users), ALONE)[METRIC]
    setting, half_life = max(scores, key=scores.__getitem__)
    model = kind(until_test(store), setting)
    model.half_life = half_life
    return cast(Model, model)


@contextmanager
def without(part: str, model: IovaPlus) -> Iterator[None]:
    assert model.temporal is not None
    trends = model.temporal.trends.features
    tensors: dict[str, Any] = {
        "autoencoder": model.averaged.head.weight.padded,
        "item-item regression": model.item_item.by_source.values,
        "what follows what": model.temporal.follows.by_source.values,
        "trends": trends,
    }
    tensor, kept = tensors[part], tensors[part].clone()
    tensor.copy_(kept[:, ALL_TIME, None] if tensor is trends else torch.zeros(()))
    yield
    tensor.copy_(kept)


def ablations(run: RunFolder, store: Store, model: Any, view: Store, tasks: tuple[bool, ...]) -> Iterator[tuple]:
    """Yield each part with the scores without it, for which the blend is fitted again."""
    trainer = Trainer(models.configure(run.settings), until_validation(store), ALONE, Link())
    first: Any = trainer.model
    run.weights.read_into(Tensors.of(first))
    for part in PARTS:
        with without(part, first), without(part, model):
            trainer.fit_blend()
            model.temporal.blend.load_state_dict(first.temporal.blend.state_dict())
            yield part, [score_test(model, view, ALONE, repeats=repeats).means[METRIC] for repeats in tasks]
    model.temporal = None
    yield "all that reads time", [score_test(model, view, ALONE, repeats=repeats).means[METRIC] for repeats in tasks]


def measure(log: Path, out: Path, with_parts: bool) -> dict[str, dict[str, str]]:
    tasks = LOGS[log.name]
    store = Store.open(out / "data") if (out / "data").exists() else dist_iova.prepare(read(log), out / "data")
    run = RunFolder.found_at(out / "run")
    if not (run and run.finished):
        run = dist_iova.train(store, out / "run", resume=True, refit=False, quiet=True)
    start = time.process_time()
    model, view = at_test_cut(run, store, ALONE)
    print(f"{log.name}: catching up took {time.process_time() - start:.1f} CPU seconds", flush=True)
    columns = {}
    for repeats in tasks:
        baselines = {name: tuned_baseline(name, store, ALONE) for name in ("recent-pop", "buy-again")[: 1 + repeats]}
        baselines["recent EASE"] = tuned(RecentEase, store, repeats)
        if repeats:
            baselines["buy-again × popularity"] = tuned(PopularAgain, store, repeats)
        found = score_beside(model, baselines, view, ALONE, repeats)
        column = {"users": f"{found['users']:,}", "iova-plus": f"{found[METRIC]:.4f}"}
        for name in baselines:
            score, lead, half = (found[f"{name}/{key}"] for key in (METRIC, "lead", "margin"))
            column[name] = f"{score:.4f} ({lead / score:+.1%} ± {half / score:.1%})"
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
