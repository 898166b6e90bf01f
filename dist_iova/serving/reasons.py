"""Finds the items of a history that did most for each item of its list.

To rank again without each item would multiply the work by the history's length, so the fall in the score is estimated.
An item's weights in an item-item layer are known, and its part in the user's vector is taken from its vector alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_iova.errors import InputError
from dist_iova.models.base import Model
from dist_iova.models.iova_plus import IovaPlus
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.precision import tensor_cores
from dist_iova.serving.histories import short_histories
from dist_iova.serving.terms import UserTerms, item_item_layers
from dist_iova.serving.vectors import item_side, ranks_by_vectors
from dist_iova.store.rows import Rows

NAMED = 3  # items of the history, for each listed item
REASONS = "history", "repeat", "trend", "popular"
_LIFTED = 256  # items that one item is taken to raise, in a model that can only be asked for its lists
_VALUES_AT_ONCE = 1 << 20

type Effects = Callable[[Tensor], Tensor]
"""From users × listed items, to what each pair of a user and a history item adds to the scores of that user's."""


def require_explains(model: Model) -> None:
    if not model.serves_cold_users or model.reads_ratings:
        source = "ratings" if model.reads_ratings else "a vector that it learned for each user"
        raise InputError(
            f"The model {model.settings.name} ranks by {source}, so the items of a history do not explain its lists. "
            "Leave --explain out, or train the default model."
        )


@torch.no_grad()
def strongest_items(model: Model, history: Rows, listed: Tensor) -> tuple[Tensor, Tensor]:
    """Returns up to NAMED items for each listed one, filled out with -1, and whether it is in the history itself.

    `listed` and the results hold this worker's share of the rows, as the lists of `Model.rank` do.
    """
    owners = model.catalogue.owners
    listed = owners.all_gather_rows(listed, history.size)
    named, repeats = listed.new_full((*listed.shape, NAMED), -1), torch.zeros_like(listed, dtype=torch.bool)
    if history.lengths.any():
        with tensor_cores(False):
            user = UserTerms.of(model, history)
            effects, width = _effects(model, history, user), max(_VALUES_AT_ONCE // len(user.row), 1)
            for places in (slice(start, start + width) for start in range(0, listed.shape[1], width)):
                items = listed[:, places]
                named[:, places] = _greatest(effects(items), user, history.size)
                repeats[:, places] = _sums((items[user.row] == user.item[:, None]).float(), user, history.size) > 0
    return named[owners.share(history.size)], repeats[owners.share(history.size)]


def _effects(model: Model, history: Rows, user: UserTerms) -> Effects:
    sources, source = user.item.unique(return_inverse=True)
    alone = short_histories(sources, empty=1)
    if not isinstance(model, IovaPlus) and not ranks_by_vectors(model):
        lifts = _weight_finder(model, _lifts(model, alone))
        return lambda listed: lifts(source[:, None], listed[user.row])

    vectors = _embedded(model, alone)
    moves, scale = vectors[:-1] - vectors[-1], history.lengths[user.row, None].rsqrt()

    def by_vectors(listed: Tensor) -> Tensor:
        return scale * _products(model, moves, source, listed[user.row])

    if not isinstance(model, IovaPlus):
        return by_vectors
    layers = [_weight_finder(model, layer._replace(spans=layer.spans[sources])) for layer in item_item_layers(model)]
    hidden, power, blend = _embedded(model, history), model.settings.power, user.blend

    def by_both(listed: Tensor) -> Tensor:
        found = torch.stack([weights(source[:, None], listed[user.row]) for weights in layers], 2)
        links, moved = (found * user.weights[:, None]).sum(2), by_vectors(listed)
        if blend is not None:
            total = _sums(links, user, history.size)[user.row]
            fall = total.relu().log1p() - (total - links).relu().log1p()
            return blend.linked[user.row] * fall + blend.autoencoder[user.row] * moved
        logits = _products(model, hidden, torch.arange(history.size, device=listed.device), listed, biased=True)
        fall = logits.sigmoid().pow(power)[user.row] - (logits[user.row] - moved).sigmoid().pow(power)
        return links.lerp(fall, model.share)

    return by_both


def _embedded(model: Model, history: Rows) -> Tensor:
    return model.catalogue.owners.all_gather_rows(model.embed(history), history.size)


def _products(model: Model, vectors: Tensor, rows: Tensor, items: Tensor, biased: bool = False) -> Tensor:
    """Returns the product of each of `vectors[rows]` with the vectors of its row of `items`."""
    side, held, found = item_side(model), model.catalogue.held, vectors.new_zeros(items.shape)
    row, column = ((items >= held.start) & (items < held.stop)).nonzero().T
    if len(row):
        item = items[row, column] - held.start
        products = model.ops.pair_scores(vectors, side.weight.padded, rows[row], item)
        found[row, column] = products + side.bias.padded[item] if biased else products
    return model.catalogue.owners.all_reduce(found)


def _weight_finder(model: Model, by_source: Rows) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a look-up by row and item. Each row's items must rise, and count from the first that is held."""
    row, item, weights = by_source.valued_entries()
    keys = torch.cat([row << 32 | item + model.catalogue.held.start, row.new_full((1,), by_source.size << 32)])
    weights = torch.cat([weights, weights.new_zeros(1)])

    def find(rows: Tensor, items: Tensor) -> Tensor:
        wanted = rows << 32 | items
        places = torch.searchsorted(keys, wanted)
        return model.catalogue.owners.all_reduce(weights[places] * (keys[places] == wanted))

    return find


def _lifts(model: Model, alone: Rows) -> Rows:
    """Returns how far each one-item history raises its best items above their scores for the last, empty one."""
    catalogue, held = model.catalogue, model.catalogue.held

    def ranked(rows: Rows, k: int) -> list[Tensor]:
        ranking = model.rank(rows, Constraints(rows, hides_history=True), k)
        return [catalogue.owners.all_gather_rows(tensor, rows.size) for tensor in ranking]

    every, usual = ranked(alone.take(slice(-1, None)), catalogue.items)
    items, scores = ranked(alone.take(slice(-1)), min(_LIFTED, catalogue.items))
    items, order = items.sort(1)
    lifts = scores.gather(1, order) - usual.new_zeros(catalogue.items).index_put((every[0],), usual[0])[items]
    return Rows.of_table(items - held.start, lifts, (items >= held.start) & (items < held.stop))


def _sums(values: Tensor, user: UserTerms, size: int) -> Tensor:
    return values.new_zeros(size, values.shape[1]).index_add_(0, user.row, values)


def _greatest(effects: Tensor, user: UserTerms, size: int) -> Tensor:
    """Returns, for each user and column, the items with the greatest positive effects."""
    # A positive float sorts as its bits do, so one key orders by effect and then by item.
    keys = torch.where(effects > 0, effects.view(torch.int32).long() << 32 | user.item[:, None], -1)
    row, found = user.row[:, None].expand_as(keys), []
    for _ in range(NAMED):
        best = keys.new_full((size, keys.shape[1]), -1).scatter_reduce_(0, row, keys, "amax")
        keys = keys.masked_fill(keys == best[user.row], -1)
        found.append(torch.where(best < 0, -1, best & 0xFFFFFFFF))
    return torch.stack(found, 2)
