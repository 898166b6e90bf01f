"""The checks that a night must pass to be published."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import NonNegativeInt

from dist_iova.config import Fraction, Section
from dist_iova.errors import DistIovaError
from dist_iova.evaluation.comparison import METRIC
from dist_iova.evaluation.metrics import signed
from dist_iova.publishing.root import Night, Score

# Other splits hold out much the same events every night. A period is other events, and seasons move its score.
_USUAL_SHARE, _NEXT_PERIOD_SHARE = 0.1, 0.3


class GateError(DistIovaError):
    def __str__(self) -> str:
        return f"The gate failed: {self.args[0]}. Nothing is published. Check the log or, {self.args[1]}."


class Gate(Section):
    events: Fraction = 0.1  # the shares by which tonight may fall short of the best recent night
    score: Fraction | Literal["auto"] = "auto"
    nights: NonNegativeInt = 14  # published nights that count as recent
    new_events: NonNegativeInt = 1
    baselines: bool = True  # whether the default model must not be clearly below what is popular now

    def recent(self, last: Night | None) -> list[Score]:
        if last is None or not self.nights:
            return []
        return [*last.recent, Score.model_validate(last.model_dump())][-self.nights :]

    def check_new_events(self, found: int) -> None:
        if found < self.new_events:
            raise GateError(
                f"the log is stale, with {found:,} events that the published night lacks",
                "to publish from the same log, set gate.new_events to 0 or give --fresh",
            )

    def check_events(self, found: int, recent: Sequence[Score]) -> None:
        best = max(recent, key=lambda night: night.events, default=None)
        if best and found < best.events * (1 - self.events):
            raise _fell_short("number of events", found, self.events, best.events, best)

    def check_baselines(self, scores: Mapping[str, float]) -> None:
        """Go by the whole of the paired interval, so that a thin period fails no night by chance."""
        if self.baselines and scores["recent-pop/lead"] + scores.get("recent-pop/margin", math.inf) < 0:
            raise GateError(
                f"the test {METRIC} is {scores[METRIC]:.4f}, clearly below the "
                f"{scores[f'recent-pop/{METRIC}']:.4f} of recently popular items",
                "to publish all the same, set gate.baselines to false",
            )

    def check_score(self, tonight: Score, recent: Sequence[Score]) -> None:
        """Only nights with the same metric and kind of split are comparable."""
        metric = tonight.metric
        alike = [night for night in recent if (night.metric, night.split) == (metric, tonight.split)]
        best = max(alike, key=lambda night: signed(metric, night.score), default=None)
        part, usual = ("test", _NEXT_PERIOD_SHARE) if tonight.split == "next-period" else ("validation", _USUAL_SHARE)
        share = usual if self.score == "auto" else self.score
        if best and signed(metric, best.score - tonight.score) > share * best.score:
            raise _fell_short(f"{part} {metric}", tonight.score, share, best.score, best)


def _fell_short(what: str, found: float, share: float, best: float, night: Score) -> GateError:
    return GateError(
        f"the {what} is {round(found, 4):,}, more than {share:.0%} worse than "
        f"the {round(best, 4):,} of night {night.night}",
        "if the change is real, set gate.nights to 0 for one night",
    )
