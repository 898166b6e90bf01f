"""What `tune` searches for each model. The ranges span dense data, such as MovieLens, and sparse, such as books."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from dist_iova.config import Section
from dist_iova.models.iova import VARIANTS


class Range(Section):
    """Of whole numbers, if the setting is one."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high and, with log, above 0")
        return self


Space = dict[str, Range | Annotated[list[Any], Field(min_length=1)]]


def _log(low: float, high: float) -> Range:
    return Range(low=low, high=high, log=True)


_RATE, _DECAY = "model.optimizer.learning_rate", "model.optimizer.weight_decay"
_DROPOUT, _FACTORS = Range(low=0.1, high=0.8), _log(32, 256)
_VAE: Space = {
    _RATE: _log(5e-4, 1e-2),
    "model.dropout": _DROPOUT,
    "model.beta": _log(0.05, 1.5),
    "model.latent": _log(32, 512),
}
_KNN: Space = {"model.shrink": _log(0.5, 500)}  # each trial validates its own numbers of neighbours

SPACES: dict[str, Space] = {
    **dict.fromkeys(("iova", *VARIANTS), _VAE),
    # Its beta is for a history of the mean length. Each trial validates its own share.
    "iova-plus": _VAE | {"model.beta": _log(0.15, 2.4), "model.penalty": _log(10, 1000)},
    "mult-vae": _VAE | {_RATE: _log(3e-4, 5e-3)},
    "evcf": _VAE | {_RATE: _log(3e-4, 5e-3), "model.latent": _FACTORS},
    "mult-dae": {
        _RATE: _log(5e-4, 1e-2),
        _DECAY: _log(0.01, 1),
        "model.dropout": _DROPOUT,
        "model.layers": [[100], [200], [400], [600]],
    },
    "cdae": {
        _RATE: _log(1e-3, 2e-2),
        _DECAY: _log(0.005, 0.5),
        "model.dropout": _DROPOUT,
        "model.width": _log(64, 512),
    },
    "recvae": {
        _RATE: _log(1e-4, 2e-3),
        "model.dropout": Range(low=0.2, high=0.7),
        "model.gamma": _log(1e-3, 0.1),
        "model.latent": _log(64, 400),
    },
    "macridvae": {
        _RATE: _log(5e-4, 1e-2),
        "model.dropout": _DROPOUT,
        "model.beta": _log(0.02, 2),
        "model.concepts": Range(low=2, high=10),
        "model.temperature": _log(0.05, 0.2),
    },
    "wmf": {"model.factors": _FACTORS, "model.penalty": _log(1e-3, 0.2), "model.unobserved_weight": _log(5e-3, 1)},
    "bpr": {_RATE: _log(2e-3, 3e-2), "model.factors": _FACTORS, "model.penalty": _log(5e-4, 0.05)},
    "enmf": {
        _RATE: _log(2e-3, 3e-2),
        "model.factors": _FACTORS,
        "model.dropout": Range(low=0, high=0.7),
        "model.negative_weight": _log(5e-3, 0.7),
    },
    "neumf": {
        _RATE: _log(2e-3, 3e-2),
        "model.factors": _log(16, 128),
        "model.negatives": Range(low=2, high=8),
        "model.penalty": _log(5e-4, 0.05),
    },
    "mf": {
        "model.factors": _log(8, 128),
        "model.penalty": _log(0.5, 30),
        "model.penalty_per_rating": _log(5e-3, 0.3),
    },
    "item-knn": _KNN,
    "user-knn": _KNN,
    "ease": {"model.penalty": _log(5, 5000)},
    "pop": {},
}
