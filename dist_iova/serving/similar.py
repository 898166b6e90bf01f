"""The items most like an item, and the users most like a user."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.models.base import Model, RelatesItems
from dist_iova.ops.interface import Ops, Ranking
from dist_iova.ops.precision import tensor_cores
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.histories import Audience, store_to_serve
from dist_iova.serving.id_lists import IdIndex, Matched
from dist_iova.serving.output import as_table
from dist_iova.serving.vectors import item_side, stacked_users
from dist_iova.storage.files import Address
from dist_iova.store.rows import Rows

Search = Callable[[Rows, int], Ranking]
"""The k nearest others of each row's one entry."""


@dataclass(frozen=True)
class Similar:
    index: IdIndex
    search: Search
    device: torch.device

    @classmethod
    def items(cls, model: Model, index: IdIndex) -> "Similar":
        if model.item_side is not None:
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
    def users(cls, model: Model, run: RunFolder, data: Address | None) -> "Similar":
        item_side(model)
        audience = Audience.of(run, store_to_serve(run, data))
        index = IdIndex(audience.ids, "user", run.data.columns.get("user", {}).get("name"))
        return cls(index, _by_cosine(stacked_users(model, audience), model.ops), model.catalogue.device)

    def choose(self, ids: Any) -> Matched:
        if ids is None:
            return Matched(np.arange(len(self.index.ids)), 0)
        return self.index.match(ids, "--ids", needed=True)

    def tables(self, chosen: NDArray[np.int64], k: int, ids: pa.Array) -> Iterator[pa.Table]:
        k = min(int(k), len(ids))
        height = block_size(self.device, k)
        for start in range(0, len(chosen), height):
            asked = chosen[start : start + height]
            rows = Rows.packed(
                torch.from_numpy(asked).to(self.device, torch.int32), torch.arange(len(asked) + 1, device=self.device)
            )
            with torch.no_grad(), tensor_cores(False):
                found, scores = (tensor.cpu().numpy() for tensor in self.search(rows, k))
            yield as_table({self.index.role: (ids, asked), "similar": (ids, found)}, scores)


def _by_cosine(padded: Tensor, ops: Ops) -> Search:
    """Scales the vectors in place. A zero vector has no direction: it is like nothing, as padding is."""
    lengths = padded.norm(dim=1)
    blank = lengths == 0
    padded /= lengths.masked_fill(blank, torch.inf)[:, None]
    bias = torch.zeros_like(lengths).masked_fill(blank, -torch.inf)

    def search(rows: Rows, k: int) -> Ranking:
        found, scores = ops.top_k(padded[rows.items], padded, bias, rows, k)
        return Ranking(found.masked_fill(blank[rows.items, None], -1), scores.clamp(-1, 1))

    return search


def _by_weight(model: RelatesItems) -> Search:
    def search(rows: Rows, k: int) -> Ranking:
        found, weights = model.related(rows, k)
        return Ranking(found.masked_fill(weights <= 0, -1), weights)

    return search
