"""Chooses the two cuts of a next-period split."""

import logging
import re
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.store.chunks import tally
from dist_iova.store.manifest import Periods
from dist_iova.store.matrix import Matrix
from dist_iova.store.periods import existing, unreturned

log = logging.getLogger(__name__)

DEFAULT_WINDOW = "5%"
LEAST_USERS = 20  # who come back in each period, for `auto` to choose this split
_ENOUGH_TO_TEST, _ENOUGH_TO_VALIDATE = 50, 200  # such users; a period with fewer is widened
_ENOUGH_SHARE = 0.2  # of a small log's users, where that is fewer
_WIDENINGS = 1, 1.5, 2, 3, 4
_SECONDS = {"": 1, "s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}

Times = NDArray[np.float64]


class UnfitTimesError(InputError):
    """A log's times cannot be cut into periods. The message is a clause that says why."""


def parse_window(window: str) -> tuple[float, str]:
    """Returns the number and the unit of a window such as `14d` or `5%`."""
    found = re.fullmatch(rf"(\d+\.?\d*|\.\d+) ?(%|{'|'.join(_SECONDS)})", window.strip())
    if not found or not 0 < float(found[1]) < (50 if found[2] == "%" else np.inf):
        raise InputError(
            f"--window is {window!r}. Give a length such as 14d (s, min, h, d or w), or a share below 50%, such as 5%."
        )
    return float(found[1]), found[2]


def choose_periods(
    events: Matrix, rules: Periods, *, dated: bool, tested: bool, least_users: int, not_before: float = -np.inf
) -> Periods:
    """Returns `rules` with their cuts. If a file brings the test events, the test period begins after the last event.

    The test cut follows from times and users alone, and the validation cut from the events before the test cut.
    """
    assert events.times is not None
    size, unit = parse_window(rules.window or DEFAULT_WINDOW)
    if unit not in ("%", "") and not dated:
        raise InputError(f"--window is {rules.window}, but the log's times are not dates. Give a share, such as 5%.")
    times, last = events.times, events.times.max()
    if events.returned is not None:
        last = events.returned.max(initial=last, where=events.returned < np.inf)
    end = float(np.nextafter(last, np.inf))

    def cuts(before: float, widenings: Iterable[float], share: float) -> list[float]:
        if unit == "%":
            found = _cuts_by_share(times[times < before], [share * factor for factor in widenings])
        else:
            found = [before - size * _SECONDS[unit] * factor for factor in widenings]
        return [max(cut, not_before) for cut in found]

    test, testers, notes = end, least_users, []
    if not tested:
        candidates = cuts(end, _WIDENINGS[:1] if rules.window else _WIDENINGS, size / 100)
        test, testers = _widened(events, candidates, end, _ENOUGH_TO_TEST)
        notes.append(f"test from {_spelt(test, dated)} ({_told(testers, test != candidates[0])})")
    _require_users(testers, least_users, "test")
    candidates = cuts(test, _WIDENINGS, size / (100 if tested else 100 - size) if unit == "%" else 0)
    validation, validators = _widened(events, candidates, test, _ENOUGH_TO_VALIDATE)
    _require_users(validators, least_users, "validation")
    notes.append(f"validation from {_spelt(validation, dated)} ({_told(validators, validation != candidates[0])})")
    periods = rules.model_copy(update={"validation": validation, "test": test, "end": end + 1 if tested else end})
    if max(rules.min_user, rules.min_item) > 1:
        training = Matrix.of_events(unreturned(events, (validation, validation, validation)))
        if existing(training, periods)[0].sum() < least_users:
            raise UnfitTimesError("--min-user and --min-item leave too few users before the validation period")
    log.info("Split next-period: %s.", "; ".join(notes[::-1]))
    return periods


def _cuts_by_share(times: Times, shares: list[float]) -> list[float]:
    """The times at and after which the shares of events come nearest to `shares`. It reorders `times`."""
    places = [min(max(int(len(times) * (1 - share)), 0), len(times) - 1) for share in shares]
    times.partition(places)
    cuts = []
    for place in places:
        later = times[times > times[place]]
        too_many, too_few = place - np.count_nonzero(times < times[place]), len(times) - place - len(later)
        cuts.append(float(later.min() if len(later) and too_few < too_many else times[place]))
    return cuts


def _widened(events: Matrix, cuts: list[float], end: float, enough: int) -> tuple[float, int]:
    """The first cut after which enough earlier users come back, or else the best; and the number of those users."""
    assert events.times is not None
    inside, best = events.times < end, (cuts[0], 0)
    known = tally(inside, events.row_offsets)
    for cut in cuts:
        during = tally(inside & (events.times >= cut), events.row_offsets)
        if 2 * during.sum() > known.sum():  # it would leave less to train on than it holds out
            if cut == cuts[0]:
                raise UnfitTimesError(f"a single period would hold {during.sum() / known.sum():.0%} of the events")
            break
        users = int(np.count_nonzero((during > 0) & (during < known)))
        best = (cut, users) if users > best[1] else best
        if users >= min(enough, _ENOUGH_SHARE * np.count_nonzero(known)):
            break
    return best


def _require_users(users: int, least: int, period: str) -> None:
    if users < least:
        raise UnfitTimesError(f"only {users} users with an earlier event come back in the {period} period")


def _told(users: int, widened: bool) -> str:
    return f"{users:,} returning users" + (", after widening a period that had too few" if widened else "")


def _spelt(time: float, dated: bool) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC" if dated else f"{time:.15g}"
