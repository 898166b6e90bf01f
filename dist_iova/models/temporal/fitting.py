"""Fits the blend, by ranking the items that users chose in the validation period above a sample of the rest."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_iova.models.temporal.blend import Blend, Temporal, own_features
from dist_iova.models.temporal.history import History, describe
from dist_iova.models.temporal.trends import LAST_PERIOD
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Rule, Slot
from dist_iova.ops.item_item import ItemItem
from dist_iova.ops.layers import Head, Ranker
from dist_iova.ops.plain import PlainOps
from dist_iova.store.rows import Rows

# A user's candidates, in order: new items that were drawn, new ones that were chosen, and the same of their own items.
_NEW, _CHOSEN, _OWN = 144, 16, 64
_FIRST_OWN = _NEW + _CHOSEN
_STEPS, _USERS_A_STEP, _LEARNING_RATE = 150, 192, 0.03
_BETAS = 0.9, 0.999  # of Adam
_PENALTY = 0.7  # on the squared weights, against a loss that is summed over users
_RIVALS = 48  # the best of the items drawn, among which a chosen one is ranked
_HALF_GAIN = 16  # the rank at which a chosen item counts half
_USUAL_TASTES = 0.02, 0.98  # quantiles


class Examples(NamedTuple):
    """Users × candidates, on the host."""

    items: Tensor
    counts: Tensor  # how many items each stands for, which is 0 for padding
    links: Tensor
    affinity: Tensor
    pair_features: Tensor  # of the own items alone
    user_features: Tensor

    def take(self, users: Tensor) -> "Examples":
        return Examples(*(tensor[users] for tensor in self))


class Sources(NamedTuple):
    """The parts of a model that the blend draws on."""

    temporal: Temporal
    head: Head
    item_item: ItemItem
    ranker: Ranker


def draw_examples(sources: Sources, past: Rows, hidden: Tensor, later: Rows, generator: torch.Generator) -> Examples:
    """Return candidates for users with this `past`, who went on to the `later` events. All owners return the same."""
    temporal, head, item_item, _ = sources
    assert past.events is not None
    catalogue, history = temporal.catalogue, describe(past.events, temporal.trends)
    held, size, device = catalogue.held, past.size, catalogue.device

    def noise(count: int) -> Tensor:
        return torch.empty(count).exponential_(generator=generator).to(device)

    pair_items = history.pairs.items.long()
    keys, (row, item) = history.row * catalogue.items + pair_items, later.entries()
    wanted = torch.unique(row * catalogue.items + item)
    pair = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    repeated = keys[pair] == wanted

    def chosen(which: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        priority = noise(len(wanted))[which]
        place, _ = _first_in_rows(wanted[which] // catalogue.items, priority, size, _CHOSEN)
        taken = (place >= 0).sum(1, keepdim=True)
        among = (wanted[which] // catalogue.items).bincount(minlength=size)[:, None]
        return F.pad(values[which], (0, 1))[place], (place >= 0) * among / taken.clamp(min=1)

    likely = history.pair_features[:, 2]
    own, priority = _first_in_rows(history.row, likely + noise(len(keys)), size, _OWN + 1)
    own_counts = (priority[:, -1:] - likely[own[:, :-1]]).exp().clamp(min=1) * (own[:, :-1] >= 0)
    affinity = catalogue.ops.product(hidden, head.weight.padded)
    shifts = torch.randint(catalogue.items, (size, 1), generator=generator).to(device)
    new, new_counts = _draw_new(sources, history, affinity, noise(catalogue.items), shifts)
    (new_chosen, new_shares), (own_chosen, own_shares) = (
        chosen(~repeated, wanted % catalogue.items),
        chosen(repeated, pair),
    )
    pairs = torch.cat([own[:, :-1], own_chosen], 1)
    items = torch.cat([new, new_chosen, pair_items[pairs]], 1)

    def gathered(scores: Tensor) -> Tensor:
        mine = (items >= held.start) & (items < held.stop)
        return scores.gather(1, (items - held.start) * mine) * mine if len(held) else scores.new_zeros(items.shape)

    layers = item_item, temporal.follows
    links = [gathered(layer(history.weighted(way))) for layer in layers for way in history.weightings.T]
    found = catalogue.owners.all_reduce(torch.stack([*links, gathered(affinity)], 2))
    counts = torch.cat([new_counts, new_shares, own_counts, own_shares], 1)
    tensors = items, counts, found[..., :-1], found[..., -1], history.pair_features[pairs], history.user_features
    return Examples(*(tensor.cpu() for tensor in tensors))


def _draw_new(
    sources: Sources, history: History, affinity: Tensor, noise: Tensor, shifts: Tensor
) -> tuple[Tensor, Tensor]:
    """Priority sampling (Duffield, Lund and Thorup, 2007) of items that any one source favours.

    Each user reads the noise from a place of their own. Were it shared, most rare items would never be drawn, and
    nothing would keep the blend from ranking them first.
    """
    temporal, head, item_item, ranker = sources
    catalogue, recent = temporal.catalogue, history.weighted(history.weightings[:, :3].sum(1))

    def held(values: Tensor) -> Tensor:
        return F.pad(values[catalogue.held.start : catalogue.held.stop], (0, len(ranker.padded) - len(catalogue.held)))

    trend = (1.5 * temporal.trends.features[:, LAST_PERIOD - 1 : LAST_PERIOD + 1]).softmax(0).sum(1)
    priority = held(trend + 0.5 / catalogue.items).repeat(len(affinity), 1)
    for scores in ((affinity + head.bias.padded).sigmoid_(), item_item(recent).relu_(), temporal.follows(recent)):
        totals = catalogue.owners.all_reduce(scores.square_().sum(1, keepdim=True))
        priority.addcdiv_(scores, totals + 1e-20)
    noise = torch.cat([noise, noise])
    for own, start in zip(priority.log_(), (shifts[:, 0] + catalogue.held.start).tolist(), strict=True):
        own[: len(catalogue.held)] += noise[start : start + len(catalogue.held)]
    ranking = ranker.top_k(lambda rows: priority[rows], Constraints(history.pairs), _NEW + 1)
    items, scores = (catalogue.owners.all_gather_rows(tensor, len(affinity)) for tensor in ranking)
    counts = (scores[:, -1:] - scores + noise[items + shifts]).exp().clamp(min=1)
    return items[:, :-1].clamp(min=0), torch.where(items >= 0, counts, 0)[:, :-1]


def _first_in_rows(row: Tensor, priority: Tensor, size: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the places and the priorities of each row's first entries, filled up with -1 and -inf. Rows must rise."""
    order = priority.argsort(descending=True, stable=True)
    order = order[row[order].argsort(stable=True)]
    rank = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    places, kept = row.new_full((size, width), -1), rank < width
    places[row[kept], rank[kept]] = order[kept]
    return places, F.pad(priority, (0, 1), value=-torch.inf)[places]


def fit_blend(batches: Iterable[Examples], item_features: Tensor, generator: torch.Generator) -> Blend:
    """Return one blend for lists of new items and lists with repeats."""
    examples, blend = Examples(*map(torch.cat, zip(*batches, strict=True))), Blend()
    users = len(examples.items)
    blend.break_symmetry(generator)
    blend.user.standardise(examples.user_features)
    blend.item.standardise(item_features[examples.items[examples.counts > 0]])
    sample = examples.take(torch.arange(min(users, 1024)))
    blend.own.standardise(_scores(blend, sample, item_features)[1][sample.counts[:, _FIRST_OWN:] > 0])
    weights = [weight for layer in (blend.user, blend.item, blend.own) for weight in layer.weights]
    first = [weight.clone() for weight in weights]
    parameters = list(blend.requires_grad_().parameters())
    # Not torch.optim, which takes seconds to import its compiler.
    slots = [Slot(each.detach(), torch.zeros_like(each), torch.zeros_like(each), None) for each in parameters]
    for step in range(_STEPS):
        batch = examples.take(torch.randperm(users, generator=generator)[:_USERS_A_STEP])
        with torch.enable_grad():
            penalty = sum((weight - start).square().sum() for weight, start in zip(weights, first, strict=True))
            loss = _loss(_scores(blend, batch, item_features)[0], batch.counts) + _PENALTY / users * penalty
        rate = _LEARNING_RATE * min(1, 2 * (1 - step / _STEPS))
        rule = Rule(torch.tensor([rate, *(beta ** (step + 1) for beta in _BETAS)]), *_BETAS, weight_decay=0)
        for slot, gradient in zip(slots, torch.autograd.grad(loss, parameters), strict=True):
            PlainOps().step(slot, slice(None), gradient, rule)
    tastes = blend.requires_grad_(False).of_users(examples.user_features).tastes[:, 1:]
    blend.taste_bounds.copy_(tastes.quantile(torch.tensor(_USUAL_TASTES), 0))
    return blend


def _scores(blend: Blend, batch: Examples, item_features: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `Temporal.scorer` would for the candidates, and the features of those that are the user's own."""
    user, features = blend.of_users(batch.user_features), F.embedding(batch.items, item_features)
    linked = (batch.links @ user.links[..., None])[..., 0].relu().log1p()
    trend = blend.of_items(features.flatten(0, 1)).unflatten(0, batch.items.shape) @ user.tastes[..., None]
    of_user = batch.user_features[:, None].expand(-1, _OWN + _CHOSEN, -1)
    own = own_features(batch.pair_features, of_user, *(x[:, _FIRST_OWN:] for x in (features, batch.affinity, linked)))
    scores = user.autoencoder * batch.affinity + user.linked * linked + trend[..., 0]
    return scores + F.pad(blend.of_own_items(own), (_FIRST_OWN, 0)), own


def _loss(scores: Tensor, counts: Tensor) -> Tensor:
    """Return minus the chosen items' mean gain among new items, and among all.

    The gain falls with a smooth estimate of the rank, so an item that nothing foretold hardly counts. Under a softmax
    loss, one surprise hit in the validation period decides the weights of the trends.
    """
    parts = [_NEW, _CHOSEN, _OWN, _CHOSEN]
    new, new_chosen, own, own_chosen = (2 * scores).split(parts, 1)
    new_counts, new_shares, own_counts, own_shares = counts.split(parts, 1)

    def gain(rivals: Tensor, counts: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        best = (rivals + counts.log()).topk(_RIVALS, sorted=False).indices
        user, slot = shares.nonzero().T
        ahead = (rivals.gather(1, best).index_select(0, user) - chosen[user, slot, None]).sigmoid()
        ranks = (ahead * counts.gather(1, best)[user]).sum(1)
        weights = (shares * shares.sum(1, keepdim=True).clamp(min=1) ** -0.6)[user, slot]
        return (weights / (1 + ranks / _HALF_GAIN)).sum() / weights.sum().clamp(min=1)

    of_new, of_own = (new, new_counts, new_chosen, new_shares), (own, own_counts, own_chosen, own_shares)
    return -gain(*of_new) - gain(*(torch.cat(both, 1) for both in zip(of_new, of_own, strict=True)))
