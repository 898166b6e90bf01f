"""The report on a study: a part for each data set."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from dist_iova.config import read_recipe
from dist_iova.errors import InputError
from dist_iova.reporting import charts
from dist_iova.reporting.content import Part, Report, Section, described
from dist_iova.reporting.maps import Titles, vector_maps
from dist_iova.reporting.training import LearningCurve, convergence, cost, discriminator
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.vectors import has_vectors
from dist_iova.store.folder import Store
from dist_iova.study.folder import RECIPE_FILE, SeedFolder, StudyFolder, StudyManifest, resolved
from dist_iova.study.plan import require_among
from dist_iova.study.scores import Scores, summarise
from dist_iova.study.tables import DOWN, METHOD, P_VALUE, TEXT, UP, Table, significance_table
from dist_iova.study.tuning import read_trials

ABLATION = "ablation"


def study_report(file: Path, reference: str | None, titles: Titles) -> Report:
    study = StudyFolder(file.parent.resolve())
    manifest = study.manifest(file.stem)
    if reference is not None:
        require_among("--reference", [reference], manifest.variants)
        manifest = manifest.model_copy(update={"reference": reference})
    results = [_Results(study, manifest, data) for data in manifest.data]
    if not any(each.scores for each in results):
        raise InputError(f"{study.path} has no run that is done. Run `dist-iova compare` on it first.")
    note = f"Seeds: {', '.join(map(str, manifest.seeds))}. Models are tested against {manifest.reference}."
    note += f" Not run on: {', '.join(manifest.unopened)}." if manifest.unopened else ""
    return Report(manifest.title, note, [each.part(titles) for each in results])


class _Results:
    """One data set's results, and the sections that show them."""

    def __init__(self, study: StudyFolder, manifest: StudyManifest, data: str) -> None:
        summary = summarise(study, manifest, [data])
        self.name, self.data, self.study = data, manifest.data[data], study
        self.variants, self.reference, self.metrics = manifest.variants, manifest.reference, manifest.metrics
        self.metric, self.missing = self.metrics[0], summary.missing
        self.scores = {row.label: row for row in summary.scores}
        self.folders = {
            label: [folder for folder in study.seeds(manifest, data, label) if folder.seed in row.seeds]
            for label, row in self.scores.items()
        }

    def part(self, titles: Titles) -> Part:
        sections = [*(self._sections(titles) if self.scores else ()), self._missing()]
        note = f"{described(self.data.summary)} Store {self.data.hash[:12]}."
        return Part(self.name, note, [each for each in sections if each])

    def _sections(self, titles: Titles) -> Iterator[Section | None]:
        curves = {label: list(map(_curve, folders)) for label, folders in self.folders.items()}
        base = {label: curves[label] for label in [self.reference] if label in curves}
        groups: dict[str, dict[str, list[LearningCurve]]] = {}
        for label, seeds in curves.items():
            if label not in base:
                variant = self.variants[label]
                groups.setdefault(variant.entry if variant.swept else variant.group or "", dict(base))[label] = seeds
        yield self._scores()
        if section := convergence(groups or {"": base}, self.metric):
            section.note = f"Each model's first seed. {section.note}"
            yield section
        yield self._ablation()
        yield from self._sweeps()
        yield cost(curves)
        yield discriminator(curves, self.data.summary.training_users)
        yield self._maps(titles)
        yield self._tuning()

    def _scores(self) -> Section:
        scores, arrows = list(self.scores.values()), {"better": f" {UP}", "worse": f" {DOWN}"}
        marks = {
            (place, metric): arrows.get(row[metric].verdict or "", "")
            for place, row in enumerate(scores)
            for metric in self.metrics
        }
        rows = [[row.label, *(row[metric].mean for metric in self.metrics)] for row in scores]
        overview = Table("Test scores", {"model": TEXT} | dict.fromkeys(self.metrics, ".4f"), rows, marks)
        means = {row.label: (row[self.metric].mean, row[self.metric].margin) for row in scores}
        level = means[self.reference][0] if self.reference in means else None
        note = f"{UP} and {DOWN} are significant differences, at 5%. " + METHOD.format(reference=self.reference)
        if level is None:
            note += f" {self.reference} has no result here, so nothing is tested."
        ranked = dict(sorted(means.items(), key=lambda pair: -pair[1][0]))
        chart = charts.intervals("Means, with 95% intervals over users", ranked, f"test {self.metric}", level)
        tests = {
            metric: significance_table(f"Intervals and tests: {metric}", scores, metric) for metric in self.metrics
        }
        details = {f"significance-{metric.replace('@', '-')}": table for metric, table in tests.items()}
        return Section("Scores", note, [chart], tables={"scores": overview}, folded=details)

    def _ablation(self) -> Section | None:
        found = {label: row[self.metric] for label, row in self.scores.items() if row.group == ABLATION}
        changes = {
            label: (each.difference, each.difference_margin)
            for label, each in found.items()
            if each.difference is not None
        }
        if not changes:
            return None
        columns = {"variant": TEXT, self.metric: ".4f", "difference": "+.4f", "±": ".4f", "change": "+.1%"}
        values = attrgetter("mean", "difference", "difference_margin", "change", "p_holm", "verdict")
        rows = [[label, *values(found[label])] for label in changes]
        table = Table("Variants", columns | {"p": P_VALUE, "verdict": TEXT}, rows)
        chart = charts.intervals("Differences, with paired 95% intervals", changes, f"test {self.metric}", 0)
        note = f"Each variant less {self.reference}, user by user. The intervals are not corrected, and p is."
        return Section("Ablation", note, [chart], tables={"ablation": table})

    def _sweeps(self) -> Iterator[Section]:
        sweeps: dict[tuple[str, str], list[tuple[Any, Scores]]] = {}
        for label, row in self.scores.items():
            for key, value in self.variants[label].swept.items():
                sweeps.setdefault((self.variants[label].entry, key), []).append((value, row))
        for number, ((entry, key), points) in enumerate(sweeps.items(), 1):
            values, estimates = [value for value, _ in points], [row[self.metric] for _, row in points]
            means, spreads = [each.mean for each in estimates], [each.seed_deviation or 0 for each in estimates]
            chart = charts.sweep(entry, values, means, spreads, key, f"test {self.metric}")
            rows = [[str(value), *(row[metric].mean for metric in self.metrics)] for value, row in points]
            table = Table(entry, {key: TEXT} | dict.fromkeys(self.metrics, ".4f"), rows)
            title = "Latent size" if key == "model.latent" else f"Sweep of {key}"
            note = "The bars are one standard deviation of the seeds' means."
            yield Section(title, note, [chart], tables={f"sweep-{number}": table})

    def _maps(self, titles: Titles) -> Section | None:
        """Map the reference or, if that has no vectors, the first model that has."""
        for label in sorted(self.folders, key=lambda label: label != self.reference):
            folder = self.folders[label][0]
            try:
                run = RunFolder.open(folder.run)
                if has_vectors(run):
                    return vector_maps(run, self._store(run), titles, f"{label} with seed {folder.seed}")
            except InputError as error:
                return Section("Items and users", f"{label} cannot be mapped. {error}")
        return None

    def _store(self, run: RunFolder) -> Store | None:
        with suppress(InputError):
            return run.training_store(resolved(self.data.store, self.study.path))
        return None

    def _tuning(self) -> Section | None:
        rows = []
        for label, (folder, *_) in self.folders.items():
            if (folder.experiment / RECIPE_FILE).is_file():
                trials, chosen = read_trials(folder.experiment), read_recipe(folder.experiment / RECIPE_FILE)
                words = " ".join(f"{key}={value}" for key, value in chosen.items())
                rows.append([label, len(trials), sum(trial.seconds for trial in trials) / 60, words])
        table = Table("Searches", {"model": TEXT, "trials": "d", "minutes": ",.1f", "settings": TEXT}, rows)
        note = "These were tuned on the validation split. The others ran as the study gives them."
        return Section("Tuning", note, tables={"tuning": table}) if rows else None

    def _missing(self) -> Section | None:
        rows = [[run.label, run.seed, run.problem or "Not done yet."] for run in self.missing]
        table = Table("Runs", {"model": TEXT, "seed": "d", "why": TEXT}, rows)
        return Section("Failed or not run", tables={"missing": table}) if rows else None


def _curve(folder: SeedFolder) -> LearningCurve:
    run, result = RunFolder.found_at(folder.run), folder.result()
    if run is None or result is None:
        raise InputError(f"{folder.path} has lost its run. Remove it, and `dist-iova compare` makes it again.")
    return LearningCurve.of(run, result.best_epoch)
