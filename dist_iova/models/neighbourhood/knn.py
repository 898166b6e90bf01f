"""Nearest neighbours among items (Sarwar, Karypis, Konstan and Riedl, 2001) or among users."""

from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from dist_iova.config import Auto, ModelSettings, Statistics, TrainingDefaults
from dist_iova.models.abilities import TrainingRows
from dist_iova.models.base import Solved
from dist_iova.models.search_space import Space, log_uniform
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Ranker, aligned
from dist_iova.store.rows import COLD_USER, Rows

TIE_BREAK = 1e-6  # times an item's frequency, so that items with no evidence come in order of popularity
_CANDIDATES = 400, 200, 100, 50, 25, 12
_WITHOUT_VALIDATION = 100


class KnnSettings(ModelSettings):
    neighbours: PositiveInt | Auto = "auto"
    threshold: NonNegativeFloat = 0.0  # a neighbour's similarity must exceed it
    similarity: Literal["cosine", "pearson"] = "cosine"
    shrink: NonNegativeFloat = 0.0  # added to the product of the norms
    ratings: Literal["ignored", "raw", "centred"] = "ignored"

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return TrainingDefaults(patience=len(_CANDIDATES))  # neighbouring candidates often tie


class _Moments(NamedTuple):
    """Of sparse vectors whose missing entries are 0. For a cosine, nothing is centred."""

    shift: Tensor
    norm: Tensor
    dimension: int


class _Knn(Solved):
    Settings = KnnSettings
    search_space: ClassVar[Space] = {"model.shrink": log_uniform(0.5, 500)}  # validation chooses the neighbours
    settings: KnnSettings
    kept: Tensor  # the number of neighbours

    def __init__(self, settings: KnnSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.ranker = Ranker(catalogue)
        self.register_buffer("kept", torch.zeros((), dtype=torch.int64))

    @property
    def reads_ratings(self) -> bool:
        return self.settings.ratings != "ignored"

    def rounds(self, validated: bool) -> int:
        return len(self._candidates(validated))

    @torch.no_grad()
    def initialise(self, seed: int, frequencies: Tensor) -> None:
        self.ranker.fill(TIE_BREAK * frequencies)

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        if round == 0:
            self._remember(data, self._weighted(data.rows))
        return {"neighbours": self.kept.fill_(self._candidates(data.validated)[round]).item()}

    def _remember(self, data: TrainingRows, by_user: Rows) -> None:
        raise NotImplementedError

    def _candidates(self, validated: bool) -> tuple[int, ...]:
        given = self.settings.neighbours
        return (given,) if given != "auto" else _CANDIDATES if validated else (_WITHOUT_VALIDATION,)

    def _weighted(self, rows: Rows) -> Rows:
        """Packed, with each entry's weight. One with no rating weighs 1."""
        row, item, values = rows.valued_entries()
        if self.settings.ratings == "centred" and rows.values is not None:
            sums, counts = (row.bincount(each, rows.size) for each in (values.nan_to_num(0), values.isfinite().float()))
            values = values - (sums / counts)[row].float()
        packed = Rows.packed(item.int(), rows.offsets, values.nan_to_num(1) if self.reads_ratings else None)
        packed.spans[:, 0] = rows.users
        return packed

    def _moments(self, rows: Rows, dimension: int, count: int) -> _Moments:
        row, _, values = rows.valued_entries()
        sums, squares = (row.bincount(each, count) for each in (values.double(), values.double().square()))
        shift = sums / dimension**0.5 * (self.settings.similarity == "pearson")
        spread = squares - shift.square()
        # A constant vector resembles nothing.
        return _Moments(shift.float(), spread.where(spread > 1e-9 * squares, torch.inf).sqrt().float(), dimension)

    def _nearest(self, queries: Rows, transposed: Rows, among: _Moments, count: int) -> Ranking:
        """Among the columns of `transposed`, less each query's own. Too few are made up with a similarity of 0."""
        own, width = self._moments(queries, among.dimension, queries.size), len(among.norm)
        order = torch.arange(queries.size, device=own.norm.device)
        hidden = Rows(queries.users.int(), torch.stack([order, order, order + (queries.users != COLD_USER)], 1))
        similarity = self.ops.sparse_product(queries, transposed, width)
        if self.settings.similarity == "pearson":
            similarity.addr_(own.shift, among.shift, alpha=-1)
        similarity /= torch.outer(own.norm, among.norm).add_(self.settings.shrink)
        found = self.ops.best_of(similarity, similarity.new_zeros(width), hidden, count)
        near = found.scores > self.settings.threshold
        return Ranking(found.items * near, found.scores.where(near, 0))


def _as_rows(neighbours: Tensor, similarities: Tensor) -> Rows:
    return Rows.of_table(neighbours, similarities, similarities > 0)


class ItemKnn(_Knn):
    """An item's score is its summed similarity to those of its neighbours that are in the history."""

    neighbours: Tensor
    similarities: Tensor

    def __init__(self, settings: KnnSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        most = min(max(self._candidates(validated=True)), catalogue.items)
        self.register_buffer("neighbours", torch.zeros(catalogue.items, most, dtype=torch.int32))
        self.register_buffer("similarities", torch.zeros(catalogue.items, most))
        self._pointing_at: dict[int, Rows] = {}  # by `kept`: for each item, those whose neighbour it is

    def _remember(self, data: TrainingRows, by_user: Rows) -> None:
        items, most = self.neighbours.shape
        by_item = by_user.transposed(items)
        among = self._moments(by_item, self.catalogue.training_users, aligned(items))

        def find(part: slice) -> Tensor:
            found = self._nearest(by_item.take(part), by_user, among, most)
            return torch.stack([found.items.int(), found.scores.view(torch.int32)], 1)

        neighbours, similarities = data.split(items, find, self.catalogue.rows_at_once(items)).unbind(1)
        self.neighbours.copy_(neighbours)
        self.similarities.copy_(similarities.view(torch.float32))

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        kept, width = int(self.kept), len(self.ranker.padded)
        history = history if history.values is None else self._weighted(history)
        if kept not in self._pointing_at:
            near = _as_rows(self.neighbours[:, :kept], self.similarities[:, :kept])
            self._pointing_at = {kept: near.transposed(self.catalogue.items)}
        near = self._pointing_at[kept]
        return self.ranker.top_k(lambda rows: self.ops.sparse_product(history.take(rows), near, width), constraints, k)

    def related(self, items: Rows, k: int) -> Ranking:
        _, item = items.entries()
        return Ranking(self.neighbours[item, :k].long(), self.similarities[item, :k])


class UserKnn(_Knn):
    """The training rows are its weights. A history gets its neighbours' rows, each times its similarity."""

    traceable = False
    offsets: Tensor
    items: Tensor
    values: Tensor

    def __init__(self, settings: KnnSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.register_buffer("offsets", torch.zeros(catalogue.users + 1, dtype=torch.int64))
        self.register_buffer("items", torch.zeros(catalogue.events, dtype=torch.int32))
        self.register_buffer("values", torch.zeros(catalogue.events * self.reads_ratings))

    def _remember(self, data: TrainingRows, by_user: Rows) -> None:
        self.offsets.copy_(by_user.offsets)
        self.items.copy_(by_user.items)
        if by_user.values is not None:
            self.values.copy_(by_user.values)

    @cached_property
    def _index(self) -> tuple[Rows, Rows, _Moments]:
        by_user = Rows.packed(self.items, self.offsets, self.values if self.reads_ratings else None)
        items = self.catalogue.items
        return by_user, by_user.transposed(items), self._moments(by_user, items, aligned(by_user.size))

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        (by_user, by_item, among), history = self._index, self._weighted(history)

        def scores(rows: slice) -> Tensor:
            near = _as_rows(*self._nearest(history.take(rows), by_item, among, min(int(self.kept), by_user.size)))
            return self.ops.sparse_product(near, by_user, len(self.ranker.padded))

        return self.ranker.top_k(scores, constraints, k, 1 + 2 * by_user.size // self.catalogue.items)
