"""Takes the default model's score apart, for reasons and for a vector index."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_iova.models.base import Model
from dist_iova.models.iova_plus import IovaPlus
from dist_iova.models.temporal.blend import UserWeights
from dist_iova.models.temporal.history import describe
from dist_iova.store.rows import Rows


class UserTerms(NamedTuple):
    """What some users' histories put into a score, apart from their vectors."""

    row: Tensor  # of each pair of a user and one of their distinct items
    item: Tensor
    weights: Tensor  # pairs × item-item layers: what each pair sends through each layer
    blend: UserWeights | None = None  # on a log with times

    @classmethod
    def of(cls, model: Model, history: Rows) -> "UserTerms":
        if not isinstance(model, IovaPlus) or not model.temporal or history.events is None:
            row, item = history.entries()
            return cls(row, item, torch.ones(len(row), 1, device=row.device))
        described = describe(history.events, model.temporal.trends, with_pair_features=False)
        blend = model.temporal.blend.of_users(described.user_features)
        weights = (blend.links[described.row].unflatten(1, (2, -1)) * described.weightings[:, None]).sum(2)
        return cls(described.row, described.pairs.items.long(), weights, blend)


def item_item_layers(model: IovaPlus) -> list[Rows]:
    """Returns, for each layer, every item's weights in the scores of the items held."""
    return [model.item_item.by_source, *([model.temporal.follows.by_source] if model.temporal else [])]
