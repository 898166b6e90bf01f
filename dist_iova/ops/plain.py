"""The definition of each wide operation, in dense PyTorch. The fast versions must match it in value and gradient."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_iova.config import Likelihood
from dist_iova.ops.interface import ADAM_EPSILON, BlendTerms, Mixture, Ranking, Rule, Sink, Slot, Wide
from dist_iova.ops.noise import BITS, FIRST_MULTIPLIER, GOLDEN, SECOND_MULTIPLIER, Dropout, Stream
from dist_iova.store.rows import Rows

_VALUES_AT_ONCE = 1 << 24


def _shift(x: Tensor, places: int) -> Tensor:
    """A logical right shift, which torch lacks for signed integers."""
    return (x >> places) & ((1 << 64 - places) - 1)


def _absorb(state: Tensor | int, value: Tensor) -> Tensor:
    x = state + value * (GOLDEN - 2**64)
    x = (x ^ _shift(x, 30)) * (FIRST_MULTIPLIER - 2**64)
    x = (x ^ _shift(x, 27)) * (SECOND_MULTIPLIER - 2**64)
    return x ^ _shift(x, 31)


def random_bits(stream: Stream, key: Tensor, column: Tensor) -> Tensor:
    return _shift(_absorb(_absorb(_absorb(stream.salt, stream.step), key), column), 64 - BITS)


def input_values(rows: Rows, row: Tensor, item: Tensor, dropout: Dropout) -> Tensor:
    """The entries of the normalised, dropped-out input."""
    kept = random_bits(dropout.stream, rows.users[row], item) >= dropout.threshold
    return kept * dropout.gain / rows.lengths[row].sqrt()


def _dense(rows: Rows, items: int, dropout: Dropout | None = None) -> Tensor:
    row, item = rows.entries()
    dense = torch.zeros(rows.size, items, device=row.device)
    dense[row, item] = 1.0 if dropout is None else input_values(rows, row, item, dropout)
    return dense


def _valued(rows: Rows, items: int) -> Tensor:
    row, item, values = rows.valued_entries()
    return values.new_zeros(rows.size, items).index_put_((row, item), values, accumulate=True)


def blend_with(sparse_product: Callable[[Rows, Rows, int], Tensor], scores: Tensor, terms: BlendTerms) -> Tensor:
    one, other = (sparse_product(*pair, scores.shape[1]) for pair in zip(terms.histories, terms.by_source, strict=True))
    linked = one.add_(other).relu_().log1p_()
    scores.mul_(terms.scale).addcmul_(linked, terms.link_scale).addmm_(terms.tastes, terms.of_items)
    return linked.flatten()[terms.histories[0].places()[0] * scores.shape[1] + terms.columns]


class PlainOps:
    def uniform(self, stream: Stream, keys: Tensor, width: int) -> Tensor:
        bits = random_bits(stream, keys[:, None], torch.arange(width, device=keys.device))
        return (2 * bits + 1 - 2**BITS) / 2**BITS

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right.T

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(inputs, weight, bias)

    def bag(self, weights: Tensor, rows: Rows, dropout: Dropout) -> Tensor:
        return _dense(rows, len(weights), dropout).to(weights.dtype) @ weights

    def bag_backward(self, items: int, rows: Rows, dropout: Dropout, upstream: Tensor, sink: Sink) -> None:
        sink(slice(0, items), _dense(rows, items, dropout).to(upstream.dtype).T @ upstream)

    def head(
        self, hidden: Tensor, weights: Wide, bias: Wide, rows: Rows, likelihood: Likelihood, scale: float
    ) -> tuple[Tensor, Tensor]:
        h, w, b = (tensor.detach().requires_grad_() for tensor in (hidden, weights.values, bias.values))
        target = _dense(rows, len(w)).bool()
        with torch.enable_grad():
            logits = h.to(w.dtype) @ w.T + b
            if likelihood == "bernoulli":
                loss = scale * F.softplus(torch.where(target, -logits, logits)).sum()
            else:
                loss = -scale * logits.log_softmax(1)[target].sum()
        d_hidden, *gradients = torch.autograd.grad(loss, (h, w, b))
        for table, gradient in zip((weights, bias), gradients, strict=True):
            if table.sink:
                table.sink(slice(0, len(w)), gradient)
        return loss.detach(), d_hidden

    def softplus_to_gradient(self, logits: Tensor, bias: Tensor) -> Tensor:
        loss = F.softplus(logits.add_(bias)).sum()
        logits.sigmoid_()
        return loss

    def pair_scores(self, hidden: Tensor, weights: Tensor, row: Tensor, item: Tensor) -> Tensor:
        return (hidden[row] * weights[item]).sum(1)

    def pair_sums(self, tile: slice, line: Tensor, source: Tensor, source_line: Tensor, factor: Tensor) -> Tensor:
        inside = (line >= tile.start) & (line < tile.stop)
        terms = (factor[:, None] * source[source_line])[inside]
        return terms.new_zeros(tile.stop - tile.start, source.shape[1]).index_add_(0, line[inside] - tile.start, terms)

    def row_sums(self, factors: Tensor, rows: Rows) -> Tensor:
        return _valued(rows, len(factors)) @ factors

    def row_grams(self, factors: Tensor, rows: Rows, vectors: Tensor) -> Tensor:
        return (vectors @ factors.T * _dense(rows, len(factors))) @ factors

    def sparse_product(self, left: Rows, right: Rows, width: int) -> Tensor:
        """Dense over the lines that `left` uses, and no others: all of `right` could be items²."""
        row, line, values = left.valued_entries()
        used, column = line.unique(return_inverse=True)
        dense = values.new_zeros(left.size, len(used)).index_put_((row, column), values, accumulate=True)
        out = values.new_zeros(left.size, width)
        for lines in torch.arange(len(used), device=used.device).split(max(_VALUES_AT_ONCE // max(width, 1), 1)):
            out += dense[:, lines] @ _valued(right._replace(spans=right.spans[used[lines]]), width)
        return out

    def top_k(self, hidden: Tensor, weights: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        return self.best_of(hidden @ weights.T, bias, seen, k)

    def mixed_top_k(self, mixture: Mixture, bias: Tensor, seen: Rows, k: int) -> Ranking:
        dense = (self.product(mixture.hidden, mixture.weights) + mixture.bias).sigmoid() ** mixture.power
        sparse = self.sparse_product(mixture.history, mixture.by_source, len(bias))
        return self.best_of(sparse.lerp(dense, mixture.share), bias, seen, k)

    def blend(self, scores: Tensor, terms: BlendTerms) -> Tensor:
        return blend_with(self.sparse_product, scores, terms)

    def best_of(self, scores: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        scores = (scores + bias).masked_fill(_dense(seen, len(bias)).bool(), -torch.inf)
        scores, items = F.pad(scores, (0, k), value=-torch.inf).sort(dim=1, descending=True, stable=True)
        return Ranking(items.masked_fill(scores == -torch.inf, -1)[:, :k], scores[:, :k])

    def step(self, slot: Slot, where: slice | Tensor, gradient: Tensor, rule: Rule) -> None:
        rate, first_power, second_power = rule.schedule
        direction = gradient.to(slot.weights.dtype)
        if slot.first_moment is not None and slot.second_moment is not None:
            first = slot.first_moment[where] = slot.first_moment[where].lerp(direction, 1 - rule.beta1)
            second = slot.second_moment[where] = slot.second_moment[where].lerp(direction**2, 1 - rule.beta2)
            direction = first / (1 - first_power) / ((second / (1 - second_power)).sqrt() + ADAM_EPSILON)
        slot.weights[where] = slot.weights[where] * (1 - rate * rule.weight_decay) - rate * direction
        if slot.rounded is not None:
            slot.rounded[where] = slot.weights[where].to(slot.rounded.dtype)
