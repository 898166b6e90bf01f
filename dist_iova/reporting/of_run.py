"""The report on one run."""

from dist_iova import api
from dist_iova.config import CUTOFFS
from dist_iova.errors import InputError
from dist_iova.evaluation.comparison import METRIC, comparison_table
from dist_iova.reporting.content import Part, Report, Section, described
from dist_iova.reporting.examples import example_lists, stored_titles
from dist_iova.reporting.maps import Titles, vector_maps
from dist_iova.reporting.training import LearningCurve, convergence, cost, discriminator
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.vectors import has_vectors
from dist_iova.storage.files import Address, locate
from dist_iova.store.folder import Store
from dist_iova.study.tables import TEXT, Table

_REPEATING = 1.01  # events for each pair of a user and an item


def run_report(run: RunFolder, data: Address | None, titles: Titles) -> Report:
    name, summary = run.config.model.name, run.data.summary
    curve = LearningCurve.of(run, run.best_epoch)
    curves, store, refitted = {name: [curve]}, None, run.served is not run
    served = "the refit weights" if refitted else "the run's weights"
    try:
        store = run.training_store(data)
        scores = _scores(run, store)
    except InputError as error:
        if data is not None and store is None:
            raise
        scores = Section("Scores", f"There are no test scores. {error}")
    settings = [[key, str(value)] for key, value in run.settings.items() if key.startswith(("model.", "train."))]
    titles = titles or ({} if store is None else stored_titles(run, store))
    sections = [
        scores,
        None if store is None else example_lists(run, store, titles),
        convergence({"": curves}, run.config.train.metric),
        cost(curves),
        discriminator(curves, summary.training_users),
        vector_maps(run, store, titles, served) if has_vectors(run) else None,
        Section("Settings", folded={"settings": Table("All settings", {"setting": TEXT, "value": TEXT}, settings)}),
    ]
    note = f"A run of {name}, which holds epoch {curve.best_epoch} of {len(curve.records)}."
    note += "" if run.finished else " It did not finish, or is still training."
    if warm := run.data.warm_start:
        note += f" It started from the weights of {locate(warm.path).name}."
    if refitted:
        note += (
            " Its lists come from a second set of weights, refit with the held-out events."
            " The scores, curves and costs here are those of the first set."
        )
    elif run.data.refit_of is not None:
        note += " It is the refit of another run, and was trained on that run's held-out events too."
    return Report(run.path.name, note, [Part("", described(summary), [each for each in sections if each])])


def _scores(run: RunFolder, store: Store) -> Section:
    if not store.summary.test:
        return Section("Scores", "There are no test scores, because the store has no test split.")
    scores = api.evaluate(run.path, data=store.path, unfinished=True)  # the page says so
    names = dict.fromkeys(key.partition("@")[0] for key in scores if "@" in key and "/" not in key)
    rows = [[name, *(scores.get(f"{name}@{k}") for k in CUTOFFS)] for name in names]
    note = f"On the test split, over {scores['users']:,} users, ranking the whole catalogue."
    note += f" The ratings' RMSE is {scores['rmse']:.4f}." if "rmse" in scores else ""
    columns, title = {"metric": TEXT} | {f"k={k}": ".4f" for k in CUTOFFS}, "Scores"
    if "clean" in scores:  # a column, because the table is read without the page too
        columns["clean"], rows = TEXT, [[*row, "yes" if scores["clean"] else "no"] for row in rows]
        if not scores["clean"]:
            title = "Scores (not clean)"
            note += " They are not clean: the run started from weights that may have seen its test events."
        elif seen := scores["test_events_seen_before"]:
            note += f" They are clean, and leave out {seen:,} test events that its starting weights had seen."
        else:
            note += " They are clean: its starting weights had seen none of its test events."
    tables = {"scores": Table("Test scores", columns, rows)}
    if store.summary.periods:
        note += f" The run first caught up to the test period. Its leads are in {METRIC}, with paired 95% intervals."
        tables["baselines"] = _comparison("Beside the baselines, on new items", scores)
        if store.summary.events >= _REPEATING * store.summary.interactions:
            repeats = api.evaluate(run.path, repeats=True, data=store.path, unfinished=True)
            tables["baselines-repeats"] = _comparison("Beside the baselines, with repeats", repeats)
    return Section(title, note, tables=tables)


def _comparison(title: str, scores: dict[str, float]) -> Table:
    headings, *rows = comparison_table(scores)
    return Table(title, dict.fromkeys(headings, TEXT), rows)
