"""The sections on how training went, from the runs' lines of metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from dist_iova.reporting import charts
from dist_iova.reporting.content import COLOURS, Section
from dist_iova.runs.folder import RunFolder
from dist_iova.study.tables import TEXT, Table
from dist_iova.training.loop import EVALUATION, SAVING

SATURATED = 0.99  # accuracy
_DISCRIMINATOR = "discriminator/accuracy", "discriminator/loss", "autoencoder/kl0", "autoencoder/mean_t"

Record = dict[str, float]


class LearningCurve(NamedTuple):
    records: list[Record]
    best_epoch: int
    hardware: str

    @classmethod
    def of(cls, run: RunFolder, best_epoch: int) -> "LearningCurve":
        return cls(run.metrics(), best_epoch, f"{run.execution.workers} × {run.execution.device}")

    @property
    def seconds(self) -> list[float]:
        """Return each epoch's seconds of training alone."""
        others = f"seconds/{EVALUATION}", f"seconds/{SAVING}"
        return [
            sum(value for key, value in record.items() if key.startswith("seconds/") and key not in others)
            for record in self.records
        ]


LearningCurves = Mapping[str, Sequence[LearningCurve]]  # each label's seeds


def _by_epoch(curves: LearningCurves, key: str, value: Callable[[Record], float] | None = None) -> charts.Series:
    """Return a series for each label's first seed, over the epochs that have `key`."""
    kept = {label: [record for record in seeds[0].records if key in record] for label, seeds in curves.items()}
    return {
        label: (
            [record["epoch"] for record in records],
            [value(record) if value else record[key] for record in records],
        )
        for label, records in kept.items()
        if records
    }


def convergence(groups: Mapping[str, LearningCurves], metric: str) -> Section | None:
    """Draw the validation score or, with no validation split, the loss."""
    note = (
        "Seconds leave out validation and saving. For EASE and the neighbour models, an epoch is one candidate setting."
    )
    section = Section("Convergence", note)
    for name, curves in groups.items():
        first = next(iter(curves.values()))[0].records[0]
        keys = [f"validation/{metric}", *(key for key in first if key.endswith("/loss"))]
        if key := next((key for key in keys if key in first), None):
            by_epoch, y, of = _by_epoch(curves, key), key.replace("/", " "), f": {name}" if name else ""
            ends = {label: list(accumulate(curves[label][0].seconds)) for label in by_epoch}
            by_second = {label: ([ends[label][int(x) - 1] for x in xs], ys) for label, (xs, ys) in by_epoch.items()}
            section.charts += [
                charts.curves(f"By epoch{of}", by_epoch, "epoch", y),
                charts.curves(f"By second{of}", by_second, "seconds of training", y, log_x=True),
            ]
    return section if section.charts else None


def cost(curves: LearningCurves) -> Section:
    columns = {"model": TEXT, "seconds an epoch": ".3f", "best epoch": ".0f", "epochs": ".0f"}
    columns["seconds to best"] = ",.1f"
    an_epoch = {label: median(each for seed in seeds for each in seed.seconds) for label, seeds in curves.items()}
    rows = [
        [
            label,
            an_epoch[label],
            fmean(seed.best_epoch for seed in seeds),
            fmean(len(seed.records) for seed in seeds),
            fmean(sum(seed.seconds[: seed.best_epoch]) for seed in seeds),
        ]
        for label, seeds in curves.items()
    ]
    hardware = ", ".join(dict.fromkeys(seed.hardware for seeds in curves.values() for seed in seeds))
    note = (
        f"Wall-clock seconds of training on {hardware}, so other work on the machine counts. An epoch's is the median."
    )
    drawn = [charts.bars("Seconds an epoch", an_epoch, "seconds")] if len(curves) > 1 else []
    return Section("Cost per epoch", note, drawn, tables={"cost": Table("Cost", columns, rows)})


def discriminator(curves: LearningCurves, users: int) -> Section | None:
    bound, rows = math.log(users), []
    for label, seeds in curves.items():
        best = [record for seed in seeds for record in seed.records[seed.best_epoch - 1 : seed.best_epoch]]
        if best and all(key in record for record in best for key in _DISCRIMINATOR):
            accuracy, loss, kl0, t = (fmean(record[key] for record in best) for key in _DISCRIMINATOR)
            rows.append([label, accuracy, loss, kl0, t, kl0 - t, bound, reading_of(accuracy, kl0 - t, bound)])
    if not rows:
        return None
    note = (
        "A discriminator T that is right makes KL0 − T the information that a code holds about its user, which lies "
        "between 0 and the log of the number of users (input dropout can lift it further). Far above that, T "
        "underestimates the log-ratio, and the prior acts much like a standard normal one. Below 0, the encoder is "
        f"exploiting T. An accuracy of {SATURATED:.0%} or more is called saturated. The table is at the best epoch."
    )
    columns = {"model": TEXT, "accuracy": ".3f", "loss": ".3f"}
    columns |= dict.fromkeys(("KL0", "mean T", "KL0 - T", "log users"), ".2f") | {"reading": TEXT}
    drawn = {str(label): curves[str(label)] for label, *_ in rows[: len(COLOURS)]}
    gaps = _by_epoch(
        drawn, "autoencoder/mean_t", lambda record: record["autoencoder/kl0"] - record["autoencoder/mean_t"]
    )
    drawings = [
        charts.curves("Accuracy", _by_epoch(drawn, _DISCRIMINATOR[0]), "epoch", "accuracy", level=("chance", 0.5)),
        charts.curves("KL0 − T", gaps, "epoch", "nats", level=("log users", bound)),
    ]
    return Section("Discriminator health", note, drawings, tables={"discriminator": Table("Health", columns, rows)})


def reading_of(accuracy: float, gap: float, bound: float) -> str:
    signs = {"saturated": accuracy >= SATURATED, "above log users": gap > bound, "below 0": gap < 0}
    return ", ".join(name for name, found in signs.items() if found) or "within bounds"
