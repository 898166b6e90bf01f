"""What a model may do beyond ranking. It gains an ability by having the method, with no need to inherit."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from dist_iova.ops.interface import Ranking
from dist_iova.store.rows import Rows


class TrainingRows(Protocol):
    """All of the training events, for a closed form or least squares."""

    rows: Rows  # packed; a user who is held out has an empty one
    validated: bool

    def counts(self) -> Tensor:
        """Return how many of the rows have each item."""

    def recent_counts(self, half_life: float) -> Tensor:
        """Return each item's number of events, if they have times. One that is `half_life` seconds old counts half."""

    def events(self) -> Rows:
        """Return every event with its time and its weight, packed and on the host, if the log has times."""

    def split(self, count: int, work: Callable[[slice], Tensor], at_once: int) -> Tensor:
        """Return `work`'s rows for all of `range(count)`, found at most `at_once` at a time, wherever there is room."""


class TunedSetting(NamedTuple):
    """A setting that only scoring reads. Every few epochs, it is moved along `values` while validation improves."""

    name: str
    value: Tensor  # one of the model's buffers
    values: tuple[float, ...]
    every: int = 1  # it is moved at the first chance, and then at one in so many


@runtime_checkable
class HasClosedForm(Protocol):
    def solve_first(self, data: TrainingRows) -> None:
        """Fit, before the first gradient step, the part that has a closed form."""


@runtime_checkable
class DropsRareItems(Protocol):
    def drop_rare_items(self, counts: Tensor) -> int:
        """Zero the vectors of the items that have too few users, and return the least count that keeps one.

        It is called before the first step of a sampled head, which then leaves those vectors alone.
        """


@runtime_checkable
class TunesOnValidation(Protocol):
    def tuned_settings(self) -> list[TunedSetting]:
        """Return the settings that validation chooses, in turn, less those that the user has fixed."""


@runtime_checkable
class FitsBlend(Protocol):
    def fit_blend(self, batches: Iterable[tuple[Rows, Rows]], seed: int) -> list[dict[str, Tensor]]:
        """Return sets of weights, by name, from histories and the events that followed in the validation period.

        The first set that validates best is kept.
        On a next-period split it is called after the last epoch. Until then, histories come without their events.
        """


@runtime_checkable
class BeginsEpochs(Protocol):
    def begin_epoch(self) -> None: ...


@runtime_checkable
class EndsEpochs(Protocol):
    def end_epoch(self) -> None:
        """Act after an epoch's last step, and before its validation."""


@runtime_checkable
class PredictsRatings(Protocol):
    def predict_ratings(self, history: Rows, row: Tensor, item: Tensor) -> Tensor:
        """Return a rating for each pair of a row and an item."""


@runtime_checkable
class RelatesItems(Protocol):
    def related(self, items: Rows, k: int) -> Ranking:
        """Return up to k others for each row's one item, by falling weight. Only positive weights mean anything."""


@runtime_checkable
class NeedsScratch(Protocol):
    def scratch_values(self, rows: int) -> int:
        """Return the memory that training needs beyond weights and layers' outputs, with batches of `rows` users."""
