"""A study's test scores, with their intervals and their tests against the reference."""

import numpy as np
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from dist_iova.evaluation.significance import LEVEL, Values, holm, margin, paired_p
from dist_iova.storage.files import reading
from dist_iova.study.folder import SeedFolder, StudyFolder, StudyManifest


class Estimate(BaseModel):
    """A metric's mean and, for a model that is tested against the reference, its difference from that."""

    mean: float
    margin: float | None
    seed_deviation: float | None
    difference: float | None = None
    difference_margin: float | None = None
    change: float | None = None
    p: float | None = None
    p_holm: float | None = None
    significant: bool | None = None

    @property
    def verdict(self) -> str | None:
        if self.difference is None:
            return None
        return "unclear" if not self.significant else "better" if self.difference > 0 else "worse"


class Scores(BaseModel, extra="allow"):
    """One label's results on one data set, with an estimate under each metric's name."""

    __pydantic_extra__: dict[str, Estimate] = Field(init=False)
    data: str
    label: str
    group: str | None
    seeds: list[int]
    runs: list[str]

    def __getitem__(self, metric: str) -> Estimate:
        return self.__pydantic_extra__[metric]


class Missing(BaseModel):
    data: str
    label: str
    seed: int
    problem: str | None  # None if it has not been tried


class Summary(BaseModel):
    title: str
    reference: str
    metrics: list[str]
    scores: list[Scores]
    missing: list[Missing]
    failed: int


def summarise(study: StudyFolder, manifest: StudyManifest, names: list[str], failed: int = 0) -> Summary:
    """Score the runs that are done on the data sets in `names`, and list those that are not."""
    scores, missing = [], []
    for data in names:
        done: dict[str, list[SeedFolder]] = {}
        for label in manifest.data[data].experiments:
            for folder in study.seeds(manifest, data, label):
                if folder.result():
                    done.setdefault(label, []).append(folder)
                else:
                    missing.append(Missing(data=data, label=label, seed=folder.seed, problem=folder.problem()))
        estimates = {metric: _compared(done, metric, manifest.reference) for metric in manifest.metrics}
        for label, folders in done.items():
            seeds, runs = [each.seed for each in folders], [str(each.run) for each in folders]
            own = {metric: by_label[label] for metric, by_label in estimates.items()}
            scores.append(
                Scores(data=data, label=label, group=manifest.variants[label].group, seeds=seeds, runs=runs, **own)
            )
    head = manifest.model_dump(include={"title", "reference", "metrics"})
    return Summary(**head, scores=scores, missing=missing, failed=failed)


def _compared(done: dict[str, list[SeedFolder]], metric: str, reference: str) -> dict[str, Estimate]:
    """Estimate a metric from each user's mean over the seeds. Holm's family is the distinct experiments in `done`."""
    by_user, estimates = {}, {}
    for label, folders in done.items():
        table = np.stack([_column(folder, metric) for folder in folders])
        by_user[label], deviation = table.mean(0), table.mean(1).std(ddof=1) if len(folders) > 1 else None
        estimates[label] = Estimate(mean=table.mean(), margin=margin(by_user[label]), seed_deviation=deviation)
    if reference not in done:
        return estimates
    others = {
        label: own[0].experiment for label, own in done.items() if own[0].experiment != done[reference][0].experiment
    }
    p_values = {experiment: paired_p(by_user[label], by_user[reference]) for label, experiment in others.items()}
    adjusted = dict(zip(p_values, holm(list(p_values.values())), strict=True))
    for label, experiment in others.items():
        own, differences, base = estimates[label], by_user[label] - by_user[reference], estimates[reference].mean
        own.difference, own.difference_margin = float(differences.mean()), margin(differences)
        own.change = own.difference / base if base else None
        own.p, own.p_holm, own.significant = p_values[experiment], adjusted[experiment], adjusted[experiment] < LEVEL
    return estimates


def _column(folder: SeedFolder, metric: str) -> Values:
    with reading(folder.users):
        return np.asarray(pq.ParquetFile(folder.users).read([metric])[metric])
