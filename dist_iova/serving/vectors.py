"""The vectors of a run's items and users, from the weights that it serves."""

from collections.abc import Iterator

import numpy as np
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
from dist_iova.serving.histories import Histories
from dist_iova.store.folder import Store
from dist_iova.store.loader import Users
from dist_iova.store.rows import Rows
from dist_iova.training.planning.memory import outline

type Vectors = NDArray[np.float32]
_CPU = Group(torch.device("cpu"))


def has_vectors(run: RunFolder) -> bool:
    return outline(models.configure(run.settings), run.data.summary).item_side is not None


def run_vectors(
    run: RunFolder, store: Store | None = None, users: Users | None = None
) -> tuple[Vectors, Vectors | None]:
    """Returns a row for each of `run.served.item_ids`, without the bias, and one for each of the store's `users`."""
    model = run.served.load_model(_CPU)
    items = item_side(model).weight.values.numpy()
    if store is None or users is None:
        return items, None
    return items, stacked_users(model, Histories.of_store(run.served, store).take(users))[: len(users)].numpy()


def item_side(model: Model) -> Head | Factors:
    if model.item_side is None:
        raise InputError(
            f"The model {model.settings.name} has no vectors for items and users. Train one that has, such as iova."
        )
    return model.item_side


def ranks_by_vectors(model: Model) -> bool:
    """Whether a score is nothing but the product of the two vectors plus the item's bias."""
    return type(model).lists is Model.lists


def embedded(model: Model, histories: Histories) -> Iterator[tuple[Histories, Users, Rows, Tensor]]:
    """Yields the users' vectors a block at a time, after their chunk, their places in it and their histories."""
    device = model.catalogue.device
    height = block_size(device, 1)
    for _, chunk in histories.chunks(height):
        batches = Group(device).deal(np.arange(len(chunk.ids)), height)
        for users, history in zip(batches, chunk.batches(model, batches), strict=True):
            with torch.no_grad(), tensor_cores(model.catalogue.precision == "bf16"):
                vectors = model.embed(history)
            yield chunk, users, history, vectors


def stacked_users(model: Model, histories: Histories) -> Tensor:
    """Returns every user's vector, padded with zeros as a table is."""
    items, done = item_side(model).weight.values, 0
    stacked = items.new_zeros(aligned(len(histories.ids)), items.shape[1])
    for *_, vectors in embedded(model, histories):
        stacked[done : done + len(vectors)] = vectors
        done += len(vectors)
    return stacked
