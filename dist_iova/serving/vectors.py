"""The vectors of a run's items and users, from the weights that it serves."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from dist_iova import models
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.models.base import Factors, Model
from dist_iova.ops.layers import Head, aligned
from dist_iova.ops.precision import tensor_cores
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.histories import Audience
from dist_iova.store.folder import Store
from dist_iova.store.loader import Users
from dist_iova.store.matrix import EVERYTHING
from dist_iova.training.planning.memory import outline

_CPU = Group(torch.device("cpu"))


def has_vectors(run: RunFolder) -> bool:
    return outline(models.configure(run.settings), run.data.summary).item_side is not None


def item_vectors(run: RunFolder) -> NDArray[np.float32]:
    """A row for each of `run.item_ids`, without the bias."""
    return item_side(run.served.load_model(_CPU)).weight.values.numpy()


def user_vectors(run: RunFolder, store: Store, users: Users) -> NDArray[np.float32]:
    """A row for each of these users of the store, from all of their events."""
    return stacked_users(run.served.load_model(_CPU), Audience.of(run, store), users)[: len(users)].numpy()


def item_side(model: Model) -> Head | Factors:
    if model.item_side is None:
        raise InputError(
            f"The model {model.settings.name} has no vectors for items and users. Train one that has, such as iova."
        )
    return model.item_side


def ranks_by_vectors(model: Model) -> bool:
    """Whether a score is nothing but the product of the two vectors plus the item's bias."""
    return type(model).lists is Model.lists


def embedded(model: Model, audience: Audience, chosen: Users | None = None) -> Iterator[tuple[pa.Array, Tensor]]:
    """The users' ids and vectors, a block at a time."""
    device = model.catalogue.device
    for loader, users, ids, _ in audience.chunks(model, chosen=chosen):
        for block in loader.blocks(Group(device).deal(users, block_size(device, 1))):
            history = block.rows(EVERYTHING)
            with torch.no_grad(), tensor_cores(model.catalogue.precision == "bf16"):
                vectors = model.embed(history.as_cold_users() if audience.cold_users else history)
            yield ids.take(block.users.cpu().numpy()), vectors


def stacked_users(model: Model, audience: Audience, chosen: Users | None = None) -> Tensor:
    """Padded with zeros, as a table is."""
    items, done = item_side(model).weight.values, 0
    stacked = items.new_zeros(aligned(audience.matrix.users if chosen is None else len(chosen)), items.shape[1])
    for _, vectors in embedded(model, audience, chosen):
        stacked[done : done + len(vectors)] = vectors
        done += len(vectors)
    return stacked
