"""Items' and users' vectors as tables. The default model adds a sparse vector, which holds its item-item layers."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_iova.models.base import Model
from dist_iova.models.iova_plus import IovaPlus
from dist_iova.serving.histories import Histories
from dist_iova.serving.terms import UserTerms, item_item_layers
from dist_iova.serving.vectors import embedded, item_side

_ITEMS_AT_ONCE = 1 << 12


def dimensions(model: Model) -> dict[str, int]:
    found = {"dimensions": item_side(model).weight.values.shape[1] + _item_tails(model).shape[1]}
    if isinstance(model, IovaPlus):
        found["sparse_dimensions"] = len(item_item_layers(model)) * model.catalogue.items
    return found


def item_tables(model: Model, ids: pa.Array) -> Iterator[pa.Table]:
    """Yields the items' ids and vectors, a block at a time. Each vector ends with its item's bias."""
    weights, tails, sparse = item_side(model).weight.values, _item_tails(model), None
    if isinstance(model, IovaPlus):
        layers = (layer.valued_entries() for layer in item_item_layers(model))
        sparse = sp.hstack([_matrix(values, item, source, len(ids), model) for source, item, values in layers], "csr")
    for start in range(0, len(ids), _ITEMS_AT_ONCE):
        tile = slice(start, start + _ITEMS_AT_ONCE)
        columns = {"item": ids[tile], "vector": _as_lists(torch.cat([weights[tile], tails[tile]], 1))}
        yield pa.table(columns | ({} if sparse is None else _sparse_columns(sparse[tile])))


def user_tables(model: Model, histories: Histories, item_ids: pa.Array) -> Iterator[pa.Table]:
    """Yields the users' ids, their vectors, which end with 1, and the items that they disliked."""
    for chunk, users, history, vectors in embedded(model, histories):
        columns = {}
        if isinstance(model, IovaPlus):
            row, item, weights, blend = UserTerms.of(model, history)
            columns = _sparse_columns(sp.hstack([_matrix(w, row, item, len(users), model) for w in weights.T], "csr"))
            if blend is not None:
                vectors = torch.cat([blend.autoencoder * vectors, blend.tastes[:, 1:]], 1)
        if chunk.disliked is not None:
            disliked = chunk.disliked.take(users)
            columns["disliked"] = pa.LargeListArray.from_arrays(disliked.row_offsets, item_ids.take(disliked.indices))
        yield pa.table({"user": chunk.ids.take(users), "vector": _as_lists(F.pad(vectors, (0, 1), value=1))} | columns)


def _item_tails(model: Model) -> Tensor:
    """Returns what follows the items' weights: the bias or, on a log with times, the trends that stand in for it."""
    if isinstance(model, IovaPlus) and model.temporal:
        return model.temporal.blend.of_items(model.temporal.trends.features).roll(-1, 1)
    return item_side(model).bias.values[:, None]


def _matrix(values: Tensor, row: Tensor, item: Tensor, rows: int, model: Model) -> sp.csr_array:
    entries, *places = (tensor.cpu().numpy() for tensor in (values, row, item))
    return sp.csr_array((entries, places), shape=(rows, model.catalogue.items))


def _sparse_columns(matrix: sp.csr_array) -> dict[str, pa.Array]:
    arrays = {"sparse_indices": matrix.indices.astype(np.int32), "sparse_values": matrix.data}
    return {name: pa.LargeListArray.from_arrays(matrix.indptr, array) for name, array in arrays.items()}


def _as_lists(vectors: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.cpu().flatten().numpy(), vectors.shape[1])
