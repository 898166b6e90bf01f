"""The report on a study: a part for each data set."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dist_iova.config import read_recipe
from dist_iova.errors import InputError
from dist_iova.reporting import charts
from dist_iova.reporting.content import Part, Report, Section, described
from dist_iova.reporting.maps import Titles, vector_maps
from dist_iova.reporting.training import Course, convergence, cost, discriminator
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.vectors import has_vectors
from dist_iova.store.folder import Store
from dist_iova.store.manifest import StoreSummary
from dist_iova.study.folder import RECIPE_FILE, TRIALS_FILE, Cell, StudyFolder
from dist_iova.study.plan import require_among
from dist_iova.study.scores import summarise
from dist_iova.study.tables import DOWN, METHOD, P_VALUE, TEXT, UP, Table, significance_table, verdict
from dist_iova.study.tuning import read_trials

ABLATION = "ablation"


def study_report(study: StudyFolder, reference: str | None, titles: Titles) -> Report:
    manifest = study.manifest()
    if reference is not None:
        require_among("--reference", [reference], manifest.get("lines", ()))
        manifest["reference"] = reference
    results = [_Results(study, manifest, data) for data in manifest["data"]]
    if not any(each.scores for each in results):
        raise InputError(f"{study.path} has no cell that is done. Run `dist-iova compare` on it first.")
    note = f"Seeds: {', '.join(map(str, manifest['seeds']))}. Models are tested against {manifest['reference']}."
    note += f" Not run on: {', '.join(manifest['unopened'])}." if manifest["unopened"] else ""
    return Report(manifest["title"], note, [each.part(titles) for each in results])


class _Results:
    """Of one data set."""

    def __init__(self, study: StudyFolder, manifest: dict[str, Any], data: str) -> None:
        summary = summarise(study, manifest, [data])
        self.name, self.data, self.study = data, manifest["data"][data], study
        self.lines, self.reference, self.metrics = manifest["lines"], manifest["reference"], manifest["metrics"]
        self.metric, self.missing = self.metrics[0], summary["missing"]
        self.scores = {row["label"]: row for row in summary["scores"]}
        self.cells = {
            label: [cell for cell in study.cells(manifest, data, label) if cell.seed in row["seeds"]]
            for label, row in self.scores.items()
        }

    def part(self, titles: Titles) -> Part:
        sections = [*(self._of_cells(titles) if self.scores else ()), self._missing()]
        note = f"{described(StoreSummary(**self.data['summary']))} Store {self.data['hash'][:12]}."
        return Part(self.name, note, [each for each in sections if each])

    def _of_cells(self, titles: Titles) -> Iterator[Section | None]:
        courses = {label: list(map(_course, cells)) for label, cells in self.cells.items()}
        base = {label: courses[label] for label in [self.reference] if label in courses}
        groups: dict[str, dict[str, list[Course]]] = {}
        for label, seeds in courses.items():
            if label not in base:
                line = self.lines[label]
                groups.setdefault(line["entry"] if line["swept"] else line["group"] or "", dict(base))[label] = seeds
        yield self._scores()
        if section := convergence(groups or {"": base}, self.metric):
            section.note = f"Each model's first seed. {section.note}"
            yield section
        yield self._ablation()
        yield from self._sweeps()
        yield cost(courses)
        yield discriminator(courses, self.data["summary"]["training_users"])
        yield self._maps(titles)
        yield self._tuning()

    def _scores(self) -> Section:
        scores, arrows = list(self.scores.values()), {"better": f" {UP}", "worse": f" {DOWN}"}
        marks = {
            (place, metric): arrows.get(verdict(row[metric]) or "", "")
            for place, row in enumerate(scores)
            for metric in self.metrics
        }
        rows = [[row["label"], *(row[metric]["mean"] for metric in self.metrics)] for row in scores]
        overview = Table("Test scores", {"model": TEXT} | dict.fromkeys(self.metrics, ".4f"), rows, marks)
        means = {row["label"]: (row[self.metric]["mean"], row[self.metric]["margin"]) for row in scores}
        level = means[self.reference][0] if self.reference in means else None
        note = f"{UP} and {DOWN} are significant differences, at 5%. " + METHOD.format(reference=self.reference)
        if level is None:
            note += f" {self.reference} has no result here, so nothing is tested."
        ranked = dict(sorted(means.items(), key=lambda pair: -pair[1][0]))
        chart = charts.intervals("Means, with 95% intervals over users", ranked, f"test {self.metric}", level)
        details = {
            f"significance-{metric.replace('@', '-')}": significance_table(
                f"Intervals and tests: {metric}", scores, metric
            )
            for metric in self.metrics
        }
        return Section("Scores", note, [chart], tables={"scores": overview}, folded=details)

    def _ablation(self) -> Section | None:
        found = {
            label: row[self.metric]
            for label, row in self.scores.items()
            if row["group"] == ABLATION and "difference" in row[self.metric]
        }
        if not found:
            return None
        columns = {
            "variant": TEXT,
            self.metric: ".4f",
            "difference": "+.4f",
            "±": ".4f",
            "change": "+.1%",
            "p": P_VALUE,
        }
        keys = "mean", "difference", "difference_margin", "change", "p_holm"
        rows = [[label, *map(figures.get, keys), verdict(figures)] for label, figures in found.items()]
        changes = {label: (figures["difference"], figures["difference_margin"]) for label, figures in found.items()}
        chart = charts.intervals("Differences, with paired 95% intervals", changes, f"test {self.metric}", 0)
        note = f"Each variant less {self.reference}, user by user. The intervals are not corrected, and p is."
        return Section(
            "Ablation", note, [chart], tables={"ablation": Table("Variants", columns | {"verdict": TEXT}, rows)}
        )

    def _sweeps(self) -> Iterator[Section]:
        sweeps: dict[tuple[str, str], list[tuple[Any, dict[str, Any]]]] = {}
        for label, row in self.scores.items():
            for key, value in self.lines[label]["swept"].items():
                sweeps.setdefault((self.lines[label]["entry"], key), []).append((value, row))
        for number, ((entry, key), points) in enumerate(sweeps.items(), 1):
            values, figures = [value for value, _ in points], [row[self.metric] for _, row in points]
            means, spreads = [each["mean"] for each in figures], [each["seed_deviation"] or 0 for each in figures]
            chart = charts.sweep(entry, values, means, spreads, key, f"test {self.metric}")
            rows = [[str(value), *(row[metric]["mean"] for metric in self.metrics)] for value, row in points]
            table = Table(entry, {key: TEXT} | dict.fromkeys(self.metrics, ".4f"), rows)
            title = "Latent size" if key == "model.latent" else f"Sweep of {key}"
            note = "The bars are one standard deviation of the seeds' means."
            yield Section(title, note, [chart], tables={f"sweep-{number}": table})

    def _maps(self, titles: Titles) -> Section | None:
        """Of the reference or, if that has no vectors, of the first model that has."""
        for label in sorted(self.cells, key=lambda label: label != self.reference):
            cell = self.cells[label][0]
            try:
                run = RunFolder.open(cell.run)
                if has_vectors(run):
                    return vector_maps(run, self._store(run), titles, f"{label} with seed {cell.seed}")
            except InputError as error:
                return Section("Items and users", f"{label} cannot be mapped. {error}")
        return None

    def _store(self, run: RunFolder) -> Store | None:
        with suppress(InputError):
            return run.training_store(self.study.store_at(self.data["store"]))
        return None

    def _tuning(self) -> Section | None:
        rows = []
        for label, (cell, *_) in self.cells.items():
            if (cell.arm / RECIPE_FILE).is_file():
                trials, chosen = read_trials(cell.arm / TRIALS_FILE), read_recipe(cell.arm / RECIPE_FILE)
                words = " ".join(f"{key}={value}" for key, value in chosen.items())
                rows.append([label, len(trials), sum(trial.seconds for trial in trials) / 60, words])
        table = Table("Searches", {"model": TEXT, "trials": "d", "minutes": ",.1f", "settings": TEXT}, rows)
        note = "These were tuned on the validation split. The others ran as the study gives them."
        return Section("Tuning", note, tables={"tuning": table}) if rows else None

    def _missing(self) -> Section | None:
        rows = [[cell["label"], cell["seed"], cell["problem"] or "Not done yet."] for cell in self.missing]
        table = Table("Cells", {"model": TEXT, "seed": "d", "why": TEXT}, rows)
        return Section("Failed or not run", tables={"missing": table}) if rows else None


def _course(cell: Cell) -> Course:
    run, result = RunFolder.found_at(cell.run), cell.read("result")
    if run is None or result is None:
        raise InputError(f"{cell.path} has lost its run. Remove it, and `dist-iova compare` makes it again.")
    return Course.of(run, result["best_epoch"])
