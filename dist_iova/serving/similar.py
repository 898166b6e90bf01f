"""The items most like an item, and the users most like a user."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.models.abilities import RelatesItems
from dist_iova.models.base import Model
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ops, Ranking
from dist_iova.ops.precision import tensor_cores
from dist_iova.serving.filters import Filters
from dist_iova.serving.histories import Histories, short_histories
from dist_iova.serving.id_index import IdIndex, Matched
from dist_iova.serving.output import as_table
from dist_iova.serving.vectors import ranks_by_vectors, stacked_users
from dist_iova.store.rows import Rows

type Search = Callable[[Rows, Tensor | None, int], Ranking]
"""Finds the k nearest others of each row's one entry, among those that are not denied."""


@dataclass(frozen=True)
class Similar:
    index: IdIndex
    search: Search
    device: torch.device

    @classmethod
    def items(cls, model: Model, index: IdIndex) -> "Similar":
        if model.item_side is not None and model.serves_cold_users and not ranks_by_vectors(model):
            search = _by_lists(model)
        elif model.item_side is not None:
            search = _by_cosine(model.item_side.weight.padded.clone(), model.ops)
        elif isinstance(model, RelatesItems):
            search = _by_weight(model)
        else:
            raise InputError(
                f"The model {model.settings.name} has neither a vector for each item nor weights between items. "
                "Train one that has, such as iova or item-knn."
            )
        return cls(index, search, model.catalogue.device)

    @classmethod
    def users(cls, model: Model, histories: Histories, index: IdIndex) -> "Similar":
        return cls(index, _by_cosine(stacked_users(model, histories), model.ops), model.catalogue.device)

    def choose(self, ids: Any) -> Matched:
        if ids is None:
            return Matched(np.arange(len(self.index.ids)), 0)
        return self.index.match(ids, "The list of ids", needed=True)

    def tables(
        self, chosen: NDArray[np.int64], k: int, ids: pa.Array, filters: Filters, details: Mapping[str, pa.Array]
    ) -> Iterator[pa.Table]:
        k = min(int(k), len(ids))
        denied = None if filters.denied is None else torch.from_numpy(filters.denied).to(self.device)
        height = block_size(self.device, k if denied is None else len(ids))  # `_by_weight` then ranks every item
        for start in range(0, len(chosen), height):
            asked = chosen[start : start + height]
            rows = short_histories(torch.from_numpy(asked).to(self.device))
            with torch.no_grad(), tensor_cores(False):
                found, scores = (tensor.cpu().numpy() for tensor in self.search(rows, denied, k))
            yield as_table({self.index.role: (ids, asked), "similar": (ids, found)}, scores, details)


def _by_lists(model: Model) -> Search:
    """For a model whose vectors are only a part of it: the list of a user who has had nothing but the item."""
    return lambda rows, denied, k: model.rank(rows, Constraints(rows, denied, hides_history=True), k)


def _by_cosine(padded: Tensor, ops: Ops) -> Search:
    """Scales the vectors in place. A zero vector has no direction: it is like nothing, as padding is."""
    lengths = padded.norm(dim=1)
    blank = lengths == 0
    padded /= lengths.masked_fill(blank, torch.inf)[:, None]
    bias = torch.zeros_like(lengths).masked_fill(blank, -torch.inf)

    def search(rows: Rows, denied: Tensor | None, k: int) -> Ranking:
        masked = bias if denied is None else Constraints(rows, denied).masked(bias, range(len(denied)))
        found, scores = ops.top_k(padded[rows.items], padded, masked, rows, k)
        return Ranking(found.masked_fill(blank[rows.items, None], -1), scores.clamp(-1, 1))

    return search


def _by_weight(model: RelatesItems) -> Search:
    def search(rows: Rows, denied: Tensor | None, k: int) -> Ranking:
        found, weights = model.related(rows, k if denied is None else len(denied))
        if denied is not None:
            weights, order = weights.masked_fill(denied[found], 0).sort(dim=1, descending=True, stable=True)
            found, weights = found.gather(1, order[:, :k]), weights[:, :k]
        return Ranking(found.masked_fill(weights <= 0, -1), weights)

    return search
