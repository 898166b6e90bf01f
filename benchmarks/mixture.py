"""EASE mixed with a plain VAE: what `iova-plus` would score with none of its own parts, and no implicit prior.

python benchmarks/mixture.py STORE
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import dist_iova
from dist_iova.evaluation.ranking import score_test_split, tally_lists
from dist_iova.models.base import Model
from dist_iova.models.neighbourhood.ease import Ease
from dist_iova.models.vae import Vae
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.parallel.group import Group
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import VALIDATION
from dist_iova.store.rows import Rows

ALONE = Group(torch.device("cpu"))


class Mixture(Model):
    def __init__(self, ease: Model, vae: Model, share: float) -> None:
        assert isinstance(ease, Ease) and isinstance(vae, Vae)
        super().__init__(None, ease.catalogue)
        self.ease, self.vae, self.share = ease, vae, share

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        head = self.vae.item_side
        probabilities = (self.ops.product(self.vae.embed(history), head.weight.padded) + head.bias.padded).sigmoid()
        scores = self.ops.row_sums(self.ease.weight.values, history).lerp_(probabilities, self.share)
        return self.ops.best_of(scores, self.ease.ranker.padded, constraints.excluded, k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Store.open)
    store = parser.parse_args().store
    loader, users = BatchLoader(store.matrix, ALONE.device), np.flatnonzero(store.matrix.lengths(VALIDATION))

    def trained(name: str, seed: int) -> Model:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"train.seed": seed, "train.device": "cpu"}
            return dist_iova.train(
                store, Path(folder), model=name, settings=settings, refit=False, quiet=True
            ).load_model(ALONE)

    def validation(mixture: Mixture) -> float:
        return tally_lists(mixture, loader, users, VALIDATION, ALONE).means(len(users), ALONE)["ndcg@10"]

    ease, scores = trained("ease", 0), []
    for seed in range(3):
        vae = trained("iova-noiop", seed)
        best = max((Mixture(ease, vae, tenths / 10) for tenths in range(1, 10)), key=validation)
        scores.append(score_test_split(best, store, ALONE)["ndcg@10"])
        print(f"seed {seed}: share {best.share}, test NDCG@10 {scores[-1]:.4f}", flush=True)
    print(f"mean {statistics.mean(scores):.4f}")


if __name__ == "__main__":
    main()
