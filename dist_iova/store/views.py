"""A store as it stood at a cut, or with held-out events in its training part. Its files and hash stay as they are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.store.folder import Store, counts_of
from dist_iova.store.manifest import Periods
from dist_iova.store.matrix import EVERYTHING, PARTS, TEST, TRAIN, VALIDATION, Matrix, Parts
from dist_iova.store.periods import existing, unreturned

Places = NDArray[np.int64]  # in a matrix's `indices`


def until_validation(store: Store) -> Store:
    """Returns what there was to train on before the validation period. Other splits are returned as they are."""
    periods = store.summary.periods
    return store if periods is None else _as_of(store, periods, periods.validation)


def until_test(store: Store) -> Store:
    """Returns the store with its validation events in the training part."""
    periods = store.summary.periods
    if periods is not None:
        return _as_of(store, periods, periods.test)
    return _view(until_test, (store,), _joined(store.matrix, VALIDATION.stop, store.matrix.trained))


def whole_input(store: Store) -> Store:
    """Returns the store with every user and event trained on, but for the events of a `--test` file."""
    periods, root = store.summary.periods, store.root
    if periods is None:
        stop = VALIDATION.stop if store.has_test_file else TEST.stop
        return _view(whole_input, (store,), _joined(store.matrix, stop, trained=None))
    if periods != root.summary.periods:
        return _as_of(store, periods, periods.end)
    assert root.recorded is not None
    cut = periods.test if store.has_test_file else periods.end
    return _view(whole_input, (root,), Matrix.of_events(unreturned(root.recorded, (cut, cut, periods.end))))


def earlier_period(store: Store, steps: int) -> Store:
    """Returns the store as if its log had ended so many test periods sooner, until its validation period."""
    periods = store.summary.periods
    if periods is None:
        raise InputError(
            f"{store.path} is split {store.summary.split}, and has no periods. Prepare it with --split next-period."
        )
    if not steps:
        return until_validation(store)
    validating = periods.test - periods.validation
    testing = validating if store.has_test_file else periods.end - periods.test
    end, test = periods.test - (steps - 1) * testing, periods.test - steps * testing
    earlier = periods.model_copy(update={"validation": test - validating, "test": test, "end": end})
    return _as_of(store, earlier, earlier.validation)


def places_of(matrix: Matrix, parts: Parts) -> Places:
    lengths = matrix.lengths(parts)
    starts = matrix.offsets[parts.start : -1 : PARTS] - (lengths.cumsum() - lengths)
    return np.repeat(starts, lengths) + np.arange(lengths.sum())


def with_training(store: Store, moved: Places) -> Store:
    """Returns the store with some held-out pairs in its training part. Their repeats in a later part stay there."""
    if not len(moved):
        return store
    before, parts = store.matrix, store.matrix.parts()
    parts[moved] = TRAIN.start
    matrix = before.rearranged(parts)
    if events := before.events:
        parts = events.parts()
        parts = np.where(parts == events.parts_in(before), events.parts_in(matrix), parts)
        matrix = replace(matrix, events=events.rearranged(parts))
    return _view(with_training, (store, moved), matrix)


def histories(store: Store) -> Matrix:
    """Returns each user's whole input history as the training part. The other parts are empty."""
    matrix = whole_input(store.root).matrix
    if not store.has_test_file:
        return matrix
    events = matrix.events and matrix.events.without(matrix.events.parts() != TRAIN.start)
    return replace(matrix.without(matrix.parts() != TRAIN.start), events=events)


def hidden(store: Store, repeats: bool) -> Matrix:
    """Returns what each user's list may not hold: what they disliked and, without `repeats`, their history."""
    users, items = store.root.summary.users, store.root.summary.items
    disliked = store.root.disliked or Matrix.from_lengths(np.zeros((users, 1), int), np.zeros(0, int), items)
    if repeats:
        return disliked
    liked = histories(store)
    places = np.repeat(liked.row_offsets[1:], disliked.lengths(EVERYTHING))
    both = Matrix(liked.offsets + disliked.offsets, np.insert(liked.indices, places, disliked.indices), items)
    return both.rearranged(both.parts()) if len(places) else both


def _joined(matrix: Matrix, stop: int, trained: NDArray[np.bool_] | None) -> Matrix:
    """The parts before `stop` become the training part."""
    events = matrix.events and _joined(matrix.events, stop, trained)
    if matrix.lengths(Parts(TRAIN.stop, stop)).any():
        parts = matrix.parts()
        matrix = matrix.rearranged(parts * (parts >= stop))
    return replace(matrix, trained=trained, events=events)


def _as_of(store: Store, periods: Periods, cut: float) -> Store:
    """Only the users and items that exist by `cut` remain, so that nothing after it can reach what is trained."""
    if (store.cut, store.summary.periods) == (cut, periods):
        return store
    root = store.root
    assert root.recorded is not None
    pairs = Matrix.of_events(unreturned(root.recorded, (cut, max(cut, periods.test), periods.end)))
    users, items = existing(pairs, periods)
    if not users.any():
        raise InputError(f"{root.path} has no events to train on before that period. Ask for fewer --periods.")
    # Under a filter on items, one that is new is one that is filtered out.
    missed = pairs.count(~items[pairs.indices] & (periods.min_item <= 1))[users]
    notes: dict[str, Any] = {"periods": periods}
    if periods != root.summary.periods:
        notes["unknown_test_users"] = 0
    elif root.unreachable is not None:
        missed[:, TEST.start] += root.unreachable[users]
    view = _view(_as_of, (root, periods, cut), pairs.among(users, items), notes)
    vars(view).update(
        cut=cut,
        user_ids=root.user_ids.filter(users),
        item_ids=root.item_ids.filter(items),
        _unreachable={part: missed[:, part.start].copy() for part in (VALIDATION, TEST)},
        disliked=None,
    )
    return view


def _view(
    maker: Callable[..., Store], arguments: tuple[Any, ...], matrix: Matrix, notes: dict[str, Any] | None = None
) -> Store:
    store: Store = arguments[0]
    counts = counts_of(matrix, dated=bool(store.summary.times and store.summary.times.dated))
    view = replace(store, summary=store.summary.model_copy(update=counts | (notes or {})), made_by=(maker, arguments))
    vars(view).update({name: value for name, value in vars(store).items() if name not in vars(view)}, matrix=matrix)
    return view
