"""Can the implicit prior be made to pay? Trains `iova` with several estimators of log q(z) / N(z; 0, I).

For each it chooses β on validation, gives the test NDCG@10 over seeds, and holds the estimate T against the ratio
itself: the aggregated posterior of the training users is a mixture of Gaussians, which can be evaluated.

    python benchmarks/priors.py STORE [--only NAME]...
"""

import argparse
import math
import statistics
import tempfile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import dist_iova
from dist_iova.models.base import Activations, Metrics
from dist_iova.models.iova import Iova, IovaSettings
from dist_iova.models.layers import Dense, Gaussian
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Catalogue
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import TRAIN

CPU = torch.device("cpu")
MOST_USERS = 4000  # in the mixture


class Telescoping(Iova):
    """Rhodes, Xu and Gutmann (2020): the ratio is a product of easier ones, between blends of the two samples."""

    BRIDGES = 4

    def __init__(self, settings: IovaSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.discriminator[-1] = Dense(catalogue, settings.discriminator_layers[-1], self.BRIDGES)

    def log_ratio(self, z: Tensor) -> Tensor:
        return self.discriminator(z).sum(1)

    def classification(self, batch: Batch, activations: Activations) -> Metrics:
        posterior, standard = self.samples(batch, activations)
        blends = torch.linspace(0, 1, self.BRIDGES + 1)[:, None, None]
        z = (1 - blends**2).sqrt() * posterior + blends * standard
        ratios = self.discriminator(z.flatten(0, 1)).view(len(z), -1, self.BRIDGES)
        wrongness = torch.cat([-ratios[:-1].diagonal(0, 0, 2), ratios[1:].diagonal(0, 0, 2)])
        return {"loss": batch.mean(F.softplus(wrongness)) / self.BRIDGES}


class MomentMatched(Iova):
    """A Gaussian with the posterior's running mean and covariance takes the bulk of the ratio, and T the rest."""

    mean: Tensor
    covariance: Tensor

    def __init__(self, settings: IovaSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.register_buffer("mean", torch.zeros(settings.latent))
        self.register_buffer("covariance", torch.eye(settings.latent))

    def _whitened(self, z: Tensor) -> tuple[Tensor, Tensor]:
        factor = torch.linalg.cholesky(self.covariance)
        return torch.linalg.solve_triangular(factor.T, z - self.mean, upper=True, left=False), factor.diagonal().log()

    def log_ratio(self, z: Tensor) -> Tensor:
        white, log_scales = self._whitened(z)
        return (z.square() - white.square()).sum(1) / 2 - log_scales.sum() + super().log_ratio(white)

    def samples(self, batch: Batch, activations: Activations) -> tuple[Tensor, Tensor]:
        posterior, standard = super().samples(batch, activations)
        rate, centred = min(len(posterior) / 2000, 0.5), posterior - self.mean
        self.mean += rate * centred.mean(0)
        self.covariance.lerp_(centred.T @ centred / len(centred), rate)
        return self._whitened(posterior)[0], standard


NO_PRIOR, STRONG = {"implicit_prior": False}, {"discriminator_layers": [256, 256, 256], "discriminator_steps": 8}
DEEP = {"encoder_layers": [300], "decoder_layers": [300]}
TRIALS: dict[str, dict[str, Any]] = {
    "no T": NO_PRIOR,
    "T": {},
    "larger T, 8 steps": STRONG,
    "T with weight decay": {"discriminator_optimizer.weight_decay": 1.0},
    "telescoping T": {"name": "priors:Telescoping"},
    "moment-matched T": {"name": "priors:MomentMatched"},
    "latent 16, no T": {"latent": 16} | NO_PRIOR,
    "latent 16, T": {"latent": 16},
    "latent 16, telescoping T": {"latent": 16, "name": "priors:Telescoping"},
    "hidden layers, no T": DEEP | NO_PRIOR,
    "hidden layers, T": DEEP,
    "hidden layers, moment-matched T": DEEP | {"name": "priors:MomentMatched"},
}


@torch.no_grad()
def measure(run: RunFolder) -> dict[str, float]:
    """The mixture has the user's own posterior in `ratio`, which overstates it, and not in `ratio without own`."""
    model, matrix = run.load_model(Group(CPU)), run.training_store().matrix
    assert isinstance(model, Iova)
    users = np.random.default_rng(0).permutation(matrix.training_users())[:MOST_USERS]
    rows = next(BatchLoader(matrix, CPU).blocks([users])).rows(TRAIN)
    batch = Batch(rows, rows, rows.size, torch.zeros(()), torch.tensor(-1), 0, model.ops)
    posterior = model.encode(batch, {}, model.settings.dropout)
    z = posterior.sample(batch.normal("z", model.settings.latent))
    table = torch.stack([posterior.log_densities(point).sum(1) for point in z])
    standard = Gaussian.from_halves(z.new_zeros(1, 2 * z.shape[1])).log_densities(z).sum(1)
    ratio = table.logsumexp(1) - math.log(len(z)) - standard
    without = table.fill_diagonal_(-torch.inf).logsumexp(1) - math.log(len(z) - 1) - standard
    metrics = {"KL0": posterior.kl_to_standard().mean(), "ratio": ratio.mean(), "ratio without own": without.mean()}
    if model.settings.implicit_prior:
        estimate = model.log_ratio(z)
        metrics |= {"T": estimate.mean(), "correlation": torch.stack([estimate, ratio]).corrcoef()[0, 1]}
    return {name: float(value) for name, value in metrics.items()}


def trial(store: str, changes: dict[str, Any], beta: float, seed: int) -> dict[str, float]:
    settings = {"model": {"name": "iova", "beta": beta} | changes, "train.seed": seed, "train.device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        run = dist_iova.train(store, folder, settings=settings, refit=False, quiet=True)
        validation = run.metrics()[run.best_epoch - 1]["validation/ndcg@10"]
        return {"beta": beta, "validation": validation, "test": dist_iova.evaluate(run)["ndcg@10"], **measure(run)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--only", action="append", choices=TRIALS)
    parser.add_argument("--betas", type=float, nargs="+", default=[0.2, 0.4, 0.8])
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    for name in given.only or TRIALS:
        best = max((trial(given.store, TRIALS[name], beta, 0) for beta in given.betas), key=lambda t: t["validation"])
        trials = [best, *(trial(given.store, TRIALS[name], best["beta"], seed) for seed in range(1, given.seeds))]
        means = ", ".join(f"{key} {statistics.mean(each[key] for each in trials):.4g}" for key in best)
        print(f"{name}: {means}, sd of test {statistics.pstdev(each['test'] for each in trials):.2g}", flush=True)


if __name__ == "__main__":
    main()
