"""Events as they stood at a cut in time."""

from dataclasses import replace

import numpy as np

from dist_iova.store.chunks import from_rows, tally
from dist_iova.store.k_core import k_core
from dist_iova.store.manifest import Periods
from dist_iova.store.matrix import EVERYTHING, TRAIN, Mask, Matrix

type Ends = tuple[float, float, float]  # of the three parts


def divided(events: Matrix, ends: Ends) -> Matrix:
    """Returns the events before the last of `ends`, each in the part of its time. A row must be in time order."""
    assert events.times is not None
    events = events.without(events.times >= ends[-1])
    assert events.times is not None
    later = [events.lengths(EVERYTHING), *(tally(events.times >= end, events.row_offsets) for end in ends)]
    return replace(events, offsets=np.append(0, -np.diff(np.stack(later, axis=1)).cumsum()))


def unreturned(events: Matrix, ends: Ends) -> Matrix:
    """Returns `divided` events, less those that had been taken back by the end of their own part."""
    events = divided(events, ends)
    if events.returned is None:
        return events
    taken_back = np.zeros(len(events.returned), bool)
    for part, end in enumerate(ends):
        taken_back |= (events.parts() == part) & (events.returned < end)
    return replace(events, returned=None).without(taken_back)


def existing(pairs: Matrix, periods: Periods) -> tuple[Mask, Mask]:
    """Returns the users and items that the filters keep, going by the training part alone."""
    indices = np.concatenate(list(pairs.in_training(pairs.indices)))
    training = from_rows(pairs.lengths(TRAIN), indices, np.ones(len(indices), bool), pairs.items)
    return k_core(training, periods.min_user, periods.min_item)
