"""What the plain and the fast operations have in common."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from dist_iova.config import Likelihood
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.store.rows import Rows

ADAM_EPSILON = 1e-8

# A ranking key is one int64: the score's bits in sortable form, above the complement of the item index.
LOW_WORD = 0xFFFFFFFF
NO_ITEM = -0x7F800001 << 32 | LOW_WORD  # the best key that a score of -inf can have

Sink = Callable[[slice | Tensor, Tensor], None]
"""Takes the gradient of some rows of a table, given as a slice or as distinct indices. It may update them at once."""


class Wide(NamedTuple):
    """A table as an operation reads it, and where its gradient goes. Without a sink it is frozen."""

    values: Tensor
    sink: Sink | None = None


class Slot(NamedTuple):
    """A tensor under an optimiser, with whatever the same pass must update."""

    weights: Tensor
    first_moment: Tensor | None
    second_moment: Tensor | None
    rounded: Tensor | None  # the bf16 copy


class Rule(NamedTuple):
    """One optimiser step: Adam for a slot with moments, else SGD."""

    schedule: Tensor  # float64 on the device: the learning rate, β₁ᵗ and β₂ᵗ
    beta1: float
    beta2: float
    weight_decay: float


class Ranking(NamedTuple):
    """Best first, ties by item index. Where too few items can be listed, the item is -1 and the score -inf."""

    items: Tensor
    scores: Tensor


class Mixture(NamedTuple):
    """The scores `share * sigmoid(hidden @ weights.T + bias) ** power + (1 - share) * history @ by_source`."""

    hidden: Tensor
    weights: Tensor
    bias: Tensor
    power: float
    share: Tensor
    history: Rows
    by_source: Rows  # for each item of the catalogue, its weights on the items held, which rise


class BlendTerms(NamedTuple):
    """Turns scores into `scale * scores + link_scale * linked + tastes @ of_items`.

    `linked` is log(1 + s), with s the sum of two sparse products, or 0 where that is negative.
    """

    scale: Tensor  # rows × 1, as is `link_scale`
    link_scale: Tensor
    tastes: Tensor  # rows × 3
    of_items: Tensor
    histories: tuple[Rows, Rows]  # packed, and the same but for their values
    by_source: tuple[Rows, Rows]
    columns: Tensor  # one for each entry of the histories, at which `linked` is wanted


class Gram(Protocol):
    """The weighted Gram matrix XᵀWX of some rows, which never exists whole."""

    def nearest(self, items: Tensor, count: int, shrink: float) -> tuple[Tensor, Tensor]:
        """Returns each item's nearest others by shrunk cosine (ties by index, -1 for none), and their entries."""

    def among(self, found: Tensor) -> Tensor:
        """Returns, for each row of items, at least the upper triangle of their entries, with zeros at -1."""


class Ops(Protocol):
    def uniform(self, stream: Stream, keys: Tensor, width: int) -> Tensor:
        """`width` values in (-1, 1) for each key."""

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.T`."""

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """A narrow affine layer, under autograd."""

    def bag(self, weights: Tensor, rows: Rows, dropout: Dropout) -> Tensor:
        """The rows, scaled to unit length and then dropped out, times `weights`."""

    def bag_backward(self, items: int, rows: Rows, dropout: Dropout, upstream: Tensor, sink: Sink) -> None:
        """Send the gradient of a bag's weights to `sink`."""

    def head(
        self, hidden: Tensor, weights: Wide, bias: Wide, rows: Rows, likelihood: Likelihood, scale: float
    ) -> tuple[Tensor, Tensor]:
        """`scale` times the summed loss, and its gradient at `hidden`. The tables' gradients go to their sinks."""

    def softplus_to_gradient(self, logits: Tensor, bias: Tensor) -> Tensor:
        """Returns the summed softplus of `logits + bias`, and overwrites the logits with its gradient."""

    def pair_scores(self, hidden: Tensor, weights: Tensor, row: Tensor, item: Tensor) -> Tensor:
        """`hidden[row] · weights[item]` for each pair."""

    def pair_sums(self, tile: slice, line: Tensor, source: Tensor, source_line: Tensor, factor: Tensor) -> Tensor:
        """The rows `tile` of an array to which each pair adds `factor * source[source_line]` at row `line`."""

    def row_sums(self, factors: Tensor, rows: Rows) -> Tensor:
        """The rows, with their values, times `factors`."""

    def row_grams(self, factors: Tensor, rows: Rows, vectors: Tensor) -> Tensor:
        """For each row and its vector v, Σ q (q · v) over its items' `factors` q."""

    def sparse_product(self, left: Rows, right: Rows, width: int) -> Tensor:
        """The dense product of two sparse matrices, with their values."""

    def blend(self, scores: Tensor, terms: BlendTerms) -> Tensor:
        """Overwrite `scores` as `terms` describes, and return `linked` at its columns."""

    def best_of(self, scores: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        """As `top_k`, from scores that it may overwrite."""

    def top_k(self, hidden: Tensor, weights: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        """Each row's k best items that are neither seen nor have a bias of -inf."""

    def mixed_top_k(self, mixture: Mixture, bias: Tensor, seen: Rows, k: int) -> Ranking:
        """As `top_k`, for a mixture's scores."""

    def step(self, slot: Slot, where: slice | Tensor, gradient: Tensor, rule: Rule) -> None:
        """Update the rows `where` of a slot."""
