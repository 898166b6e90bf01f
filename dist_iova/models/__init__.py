"""One file a model. To add one, write its file and list it in `MODELS`."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from dist_iova.config import Config, flatten, override
from dist_iova.errors import InputError
from dist_iova.models.autoencoders.cdae import Cdae
from dist_iova.models.autoencoders.evcf import Evcf
from dist_iova.models.autoencoders.macridvae import MacridVae
from dist_iova.models.autoencoders.mult_dae import MultDae
from dist_iova.models.autoencoders.mult_vae import MultVae
from dist_iova.models.autoencoders.recvae import RecVae
from dist_iova.models.base import Model
from dist_iova.models.factorisation.bpr import Bpr
from dist_iova.models.factorisation.enmf import Enmf
from dist_iova.models.factorisation.mf import Mf
from dist_iova.models.factorisation.neumf import NeuMf
from dist_iova.models.factorisation.wmf import Wmf
from dist_iova.models.iova import VARIANTS, Iova
from dist_iova.models.iova_plus import IovaPlus
from dist_iova.models.neighbourhood.ease import Ease
from dist_iova.models.neighbourhood.item_ridge import ItemRidge
from dist_iova.models.neighbourhood.knn import ItemKnn, UserKnn
from dist_iova.models.neighbourhood.pop import Pop
from dist_iova.models.search_space import Space
from dist_iova.models.temporal.baselines import BuyAgain, RecentPop
from dist_iova.ops.layers import Catalogue

MODELS: dict[str, type[Model]] = {
    "iova-plus": IovaPlus,
    "iova": Iova,
    **dict.fromkeys(VARIANTS, Iova),
    "mult-vae": MultVae,
    "mult-dae": MultDae,
    "cdae": Cdae,
    "recvae": RecVae,
    "macridvae": MacridVae,
    "evcf": Evcf,
    "wmf": Wmf,
    "bpr": Bpr,
    "enmf": Enmf,
    "neumf": NeuMf,
    "mf": Mf,
    "pop": Pop,
    "recent-pop": RecentPop,
    "buy-again": BuyAgain,
    "item-knn": ItemKnn,
    "user-knn": UserKnn,
    "ease": Ease,
    "item-ridge": ItemRidge,
}
DEFAULT_MODEL = "iova-plus"


def find(name: str) -> type[Model]:
    """A model of this package or, as `module:Class`, of the user's."""
    if name in MODELS:
        return MODELS[name]
    if ":" not in name:
        raise InputError(f"Unknown model {name!r}. Choose one of: {', '.join(MODELS)}; or give module:Class.")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"The model {name!r} cannot be imported ({error}). Put its folder on PYTHONPATH.") from None
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise InputError(f"The model {name!r} is not a subclass of dist_iova.models.base.Model.")
    return found


def default_space(name: str) -> Space | None:
    """Return what `tune` searches for a model, or None if the model declares nothing."""
    return getattr(find(name), "search_space", None)


def configure(changes: Mapping[str, Any]) -> Config:
    """The defaults of the model that `changes` names, with `changes` applied."""
    name = str(dict(flatten(changes)).get("model.name", DEFAULT_MODEL))
    settings = find(name).Settings
    return override(Config[settings](model=settings(name=name, **VARIANTS.get(name, {}))), changes)  # type: ignore[valid-type]


def build(config: Config, catalogue: Catalogue) -> Model:
    """Return a model whose weights are yet to be initialised or loaded."""
    # Torch's own layers draw from its global generator, and must start alike on every worker.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.train.seed)
        return find(config.model.name)(config.model.resolved(catalogue.statistics), catalogue).to(catalogue.device)
