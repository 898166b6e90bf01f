"""One file a model. To add one, write its file and list it in `MODELS`."""

from collections.abc import Mapping
from typing import Any

from dist_iova.config import Config, flatten, override
from dist_iova.errors import InputError
from dist_iova.models.base import Model
from dist_iova.models.iova import Iova
from dist_iova.models.mult_vae import MultVae
from dist_iova.ops.layers import Catalogue

MODELS: dict[str, type[Model]] = {"iova": Iova, "mult-vae": MultVae}
DEFAULT_MODEL = "iova"


def configure(changes: Mapping[str, Any]) -> Config:
    """The defaults of the model that `changes` names, with `changes` applied."""
    name = dict(flatten(changes)).get("model.name", DEFAULT_MODEL)
    if str(name) not in MODELS:
        raise InputError(f"Unknown model {name!r}. Choose one of: {', '.join(MODELS)}.")
    settings = MODELS[name].Settings
    return override(Config[settings](model=settings(name=name)), changes)  # type: ignore[valid-type]


def build(config: Config, catalogue: Catalogue) -> Model:
    """A model whose weights are yet to be initialised or loaded."""
    return MODELS[config.model.name](config.model, catalogue).to(catalogue.device)
