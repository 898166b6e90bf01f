"""The wide operations, a tile of items at a time, over a set of kernels (`cpu` or `gpu`).

No dense input or target exists. A tile's logits become their own gradient, and the tile's weight gradient goes to its
sink while it is still in cache, so memory beyond the tables is a few tiles.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dist_iova.config import Likelihood
from dist_iova.ops.interface import LOW_WORD, NO_ITEM, Mixture, Ranking, Sink, Wide
from dist_iova.ops.noise import Dropout
from dist_iova.parallel.group import ALIGNMENT, Group
from dist_iova.store.rows import Rows

if TYPE_CHECKING:
    from dist_iova.ops.cpu.rare_items import RareItems

KEPT_LOGIT_BYTES = 1 << 30
"""Logits that the multinomial head keeps between its two passes (or the table's size, if more). The rest is redone."""

_MAGNITUDE = 0x7FFFFFFF


class FastOps:
    """The tables may be one of the `owners`' slices of the catalogue, starting at item `first`.

    A bag, a loss and the gradient at `hidden` are then this slice's terms of the whole, and a ranking is of its items.
    """

    def __init__(self, kernels: ModuleType, owners: Group | None = None, first: int = 0) -> None:
        self.kernels, self._owners, self._first = kernels, owners, first
        self.uniform = kernels.uniform
        self.product = kernels.product
        self.linear = kernels.linear
        self.pair_scores = kernels.pair_scores
        self.pair_sums = kernels.pair_sums
        self.row_sums = kernels.row_sums
        self.row_grams = kernels.row_grams
        self.sparse_product = kernels.sparse_product
        self.blend = kernels.blend
        self.step = kernels.step
        self._rooms: list[Tensor] = []  # never freed, because captured graphs hold their addresses
        self._rare: tuple[tuple[object, ...], Mixture, RareItems | None] | None = None

    def _tiles(self, items: int, height: int) -> Iterator[slice]:
        """Slices of the catalogue for which a `height` × tile array is of the size that the kernels like."""
        width = max(self.kernels.TILE_ELEMENTS // height, self.kernels.MIN_TILE_ITEMS)
        tiles = max(-(-items // width), 1)
        width = max(-(-items // (tiles * ALIGNMENT)), 1) * ALIGNMENT
        return (slice(start, min(start + width, items)) for start in range(0, items, width))

    def _room_for_logits(self, rows: int, table: Tensor) -> Tensor:
        """Reused from step to step: on a CPU, faulting in fresh pages would add a third to the step."""
        size = min(rows * len(table), max(KEPT_LOGIT_BYTES // table.itemsize, table.numel()))
        for room in self._rooms:
            if len(room) >= size and room.dtype == table.dtype:
                return room
        self._rooms.append(table.new_empty(size))
        return self._rooms[-1]

    def bag(self, weights: Tensor, rows: Rows, dropout: Dropout) -> Tensor:
        return self.kernels.bag(weights, self._first, rows, dropout)

    def bag_backward(self, items: int, rows: Rows, dropout: Dropout, upstream: Tensor, sink: Sink) -> None:
        upstream = upstream.contiguous()
        for tile in self._tiles(items, upstream.shape[1]):
            in_catalogue = slice(self._first + tile.start, self._first + tile.stop)
            sink(tile, self.kernels.bag_gradient(in_catalogue, rows, dropout, upstream))

    def head(
        self, hidden: Tensor, weights: Wide, bias: Wide, rows: Rows, likelihood: Likelihood, scale: float
    ) -> tuple[Tensor, Tensor]:
        kernels, table = self.kernels, weights.values
        tiles = list(self._tiles(len(table), max(hidden.shape)))
        rounded, scaled = hidden.to(table.dtype).contiguous(), (hidden * scale).to(table.dtype)
        normaliser, kept = None, dict[int, Tensor]()
        if likelihood == "multinomial":
            normaliser = hidden.new_full((rows.size,), -torch.inf)
            room = self._room_for_logits(rows.size, table)
            for tile in tiles:
                if rows.size * tile.stop <= len(room):
                    space = room[rows.size * tile.start : rows.size * tile.stop]
                    kept[tile.start] = space.view(rows.size, tile.stop - tile.start)
                logits = kernels.product(rounded, table[tile], kept.get(tile.start))
                kernels.add_log_sum_exp(logits, bias.values[tile], normaliser)
            if self._owners:
                normaliser = self._owners.log_sum_exp(normaliser)

        losses, d_hidden, d_bias = hidden.new_zeros(rows.size), torch.zeros_like(hidden), torch.empty_like(bias.values)
        for tile in tiles:
            logits = kept.pop(tile.start) if tile.start in kept else kernels.product(rounded, table[tile])
            kernels.logits_to_gradient(logits, bias.values[tile], self._first + tile.start, rows, normaliser, losses)
            # Before the sink, which may change these weights.
            d_hidden += kernels.product(logits, table[tile].T)
            if weights.sink:
                weights.sink(tile, kernels.product(logits.T, scaled.T))
            if bias.sink:
                torch.sum(logits, 0, dtype=torch.float32, out=d_bias[tile])
        if bias.sink:
            bias.sink(slice(0, len(table)), d_bias.mul_(scale))
        return losses.sum() * scale, d_hidden.mul_(scale)

    def softplus_to_gradient(self, logits: Tensor, bias: Tensor) -> Tensor:
        losses, spans = bias.new_zeros(len(logits)), bias.new_zeros(len(logits), 3, dtype=torch.int64)
        if logits.numel():  # the Bernoulli loss of rows that are empty
            self.kernels.logits_to_gradient(logits, bias, 0, Rows(spans.new_zeros(1).int(), spans), None, losses)
        return losses.sum()

    def top_k(self, hidden: Tensor, weights: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        return self._unpacked(self._best_by_tile(lambda tile: self.product(hidden, weights[tile]), bias, seen, k))

    def mixed_top_k(self, mixture: Mixture, bias: Tensor, seen: Rows, k: int) -> Ranking:
        rare = self._rare_items(mixture)
        if rare is None:
            return self._unpacked(self._best_mixed(mixture, bias, seen, k))
        best = self._best_mixed(*rare.embedded(mixture, bias, seen), k)
        return self._unpacked(rare.keep_best(mixture, bias, seen, best))

    def _rare_items(self, mixture: Mixture) -> "RareItems | None":
        """Return them where they are worth passing over, which on a GPU they are not. They are found once."""
        if not hasattr(self.kernels, "RareItems"):
            return None
        tensors = mixture.weights, mixture.bias, mixture.by_source.items
        key = mixture.power, *((id(tensor), tensor._version) for tensor in tensors)
        if self._rare is None or self._rare[0] != key:
            has_vector = mixture.weights.norm(dim=1) > 0
            worthwhile = 4 * has_vector.sum() < 3 * len(has_vector)
            # The mixture is kept so that no other tensor can take those ids.
            self._rare = key, mixture, self.kernels.RareItems(mixture, has_vector, self._first) if worthwhile else None
        return self._rare[2]

    def _best_mixed(self, mixture: Mixture, bias: Tensor, seen: Rows, k: int) -> Tensor:
        def scores(tile: slice) -> Tensor:
            logits = self.product(mixture.hidden, mixture.weights[tile])
            self.kernels.mix(logits, tile, mixture)
            return logits

        return self._best_by_tile(scores, bias, seen, k)

    def _best_by_tile(self, scores: Callable[[slice], Tensor], bias: Tensor, seen: Rows, k: int) -> Tensor:
        best = torch.full((seen.size, k), NO_ITEM, device=bias.device)
        for tile in self._tiles(len(bias), seen.size // self.kernels.RANKING_TILE_FACTOR + 1) if seen.size else ():
            best = self.kernels.keep_best(scores(tile), bias[tile], self._first + tile.start, seen, best)
        return best

    def best_of(self, scores: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        best = torch.full((seen.size, k), NO_ITEM, device=scores.device)
        if scores.numel():
            best = self.kernels.keep_best(scores.contiguous(), bias, self._first, seen, best)
        return self._unpacked(best)

    def _unpacked(self, best: Tensor) -> Ranking:
        best = self.kernels.best_first(best)
        bits = (best >> 32).int()
        scores = (bits ^ (bits >> 31 & _MAGNITUDE)).view(torch.float32)
        return Ranking((~best & LOW_WORD).masked_fill_(best <= NO_ITEM, -1), scores)
