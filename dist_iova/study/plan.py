"""A study's YAML file: which models are trained on which data sets, with which seeds."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from dist_iova import models
from dist_iova.config import CUTOFFS, Section, Seed, flatten, gather_changes, read_yaml, shipped_recipes
from dist_iova.errors import InputError
from dist_iova.evaluation.metrics import USER_METRICS
from dist_iova.study.fingerprint import TRAINING, TUNING, digest, model_digest, package_digest
from dist_iova.study.folder import StoredExperiment
from dist_iova.study.tuning import Search
from dist_iova.typed_yaml import checked

NO_RANDOMNESS = "pop", "item-knn", "user-knn", "ease", "item-ridge"
_OF_THE_MACHINE = {"device", "kernels", "stream", "cuda_graphs"}

Name = Annotated[str, Field(pattern=r"^\w[\w.-]{0,79}$")]
Metric = Annotated[str, Field(pattern=rf"^({'|'.join(USER_METRICS)})@({'|'.join(map(str, CUTOFFS))})$")]
Paths = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Settings = Annotated[dict[str, Any], Field(default_factory=dict)]


class DataSet(Section):
    """A data set's source: a store, a log or a public set. With none, the command line must give one."""

    store: str | None = None
    log: Paths | None = None
    fetch: str | None = None
    test: Paths | None = None
    prepare: Settings

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.store, self.log, self.fetch))) > 1 or (self.store and (self.prepare or self.test)):
            raise ValueError("give one of store, log and fetch; prepare and test do not go with a store")
        return self


class Choices(Section):
    recipe: str | None = None
    settings: Settings
    tune: Search | None = None


class Entry(Choices):
    label: Annotated[str, Field(min_length=1)]
    model: str | None = None
    group: str | None = None
    data: list[Name] | None = None
    per_data: dict[Name, Choices] = Field(default_factory=dict)
    sweep: Annotated[dict[str, Annotated[list[JsonValue], Field(min_length=1)]], Field(max_length=1)] = Field(
        default_factory=dict
    )


class Variant(NamedTuple):
    """A row of the results: an entry, or one value of its sweep."""

    label: str
    entry: Entry
    swept: dict[str, JsonValue]


class Experiment(NamedTuple):
    """A variant's settings on one data set, which are trained once for each seed."""

    changes: dict[str, Any]
    fixed: frozenset[str]
    tune: Search | None

    @property
    def model(self) -> str:
        return str(self.changes.get("model.name", models.DEFAULT_MODEL))

    @property
    def is_random(self) -> bool:
        return self.model not in NO_RANDOMNESS

    def stored(self, store_hash: str) -> StoredExperiment:
        """Return its record, whose name hashes the data, settings and code that decide its result."""
        config = models.configure(self.changes)
        train = config.train.model_dump(mode="json", exclude=_OF_THE_MACHINE)
        search = self.tune and [
            self.tune.model_dump(mode="json"),
            sorted(self.tune.space_for(self.changes, self.fixed)),
        ]
        code = digest([model_digest(self.model), package_digest(TUNING if self.tune else TRAINING)])
        identity = digest([store_hash, config.model.model_dump(mode="json"), train, search, code])
        name = re.sub(r"\W", "-", self.model) + "-" + identity
        return StoredExperiment(name=name, model=self.model, random=self.is_random, code=code)


class Plan(Section):
    title: str | None = None
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field(default_factory=lambda: [0, 1, 2])
    metrics: Annotated[list[Metric], Field(min_length=1)] = Field(default_factory=lambda: ["ndcg@10", "recall@20"])
    reference: str | None = None
    settings: Settings
    data: Annotated[dict[Name, DataSet], Field(min_length=1)]
    models: Annotated[list[Entry], Field(min_length=1)]

    def variants(self) -> Iterator[Variant]:
        for entry in self.models:
            if not entry.sweep:
                yield Variant(entry.label, entry, {})
            for key, values in entry.sweep.items():
                for value in values:
                    yield Variant(f"{entry.label} {key.rpartition('.')[2]}={value}", entry, {key: value})

    def experiments(self, data: str, home: Path) -> dict[str, Experiment]:
        """Return a data set's experiments by label. Recipes are looked for in `home` first."""
        return {
            variant.label: self._experiment(variant, data, home)
            for variant in self.variants()
            if variant.entry.data is None or data in variant.entry.data
        }

    def _experiment(self, variant: Variant, data: str, home: Path) -> Experiment:
        entry, here = variant.entry, variant.entry.per_data.get(data, Choices.model_validate({}))
        layers = self.settings, entry.settings, here.settings, variant.swept
        fixed = {key: value for layer in layers for key, value in flatten(layer)}
        recipe, tune = here.recipe or entry.recipe, here.tune if "tune" in here.model_fields_set else entry.tune
        try:
            changes = gather_changes(
                home / recipe if recipe and (home / recipe).is_file() else recipe, entry.model, fixed
            )
            if "model.name" not in changes:
                raise InputError("It names no model. Give model, or a recipe that has model.name.")
            if "train.seed" in fixed:
                raise InputError(f"Setting train.seed is {fixed['train.seed']!r}. List it under seeds instead.")
            changes.pop("train.seed", None)
            models.configure(changes)
            if tune and not tune.space_for(changes, fixed):
                tune = None
        except InputError as error:
            raise InputError(f"The entry {variant.label!r}, on {data}: {error}") from None
        return Experiment(changes, frozenset(fixed), tune)


def shipped_studies() -> dict[str, Path]:
    folder = next(iter(shipped_recipes().values())).parent / "studies"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_plan(name: str | os.PathLike[str]) -> tuple[Plan, Path]:
    """Return the plan in a YAML file or in the shipped study of that name, and the folder that its paths start from."""
    studies = shipped_studies()
    path = Path(name) if Path(name).is_file() else studies.get(str(name))
    if path is None:
        others = f", or one of: {', '.join(studies)}" if studies else ""
        raise InputError(f"The study {name} is not a file. Give a YAML file{others}.")
    plan = checked(Plan, read_yaml(path), path)
    labels = [variant.label for variant in plan.variants()]
    for kind, values in (("label", labels), ("seed", plan.seeds), ("metric", plan.metrics)):
        value, count = Counter[Any](values).most_common(1)[0]
        if count > 1:
            raise InputError(f"{path} has the {kind} {value!r} {count} times. Give each once.")
    plan = plan.model_copy(update={"title": plan.title or path.stem, "reference": plan.reference or labels[0]})
    require_among(f"In {path}, reference", [plan.reference], labels)
    for entry in plan.models:
        require_among(f"In {path}, a data set of {entry.label!r}", [*(entry.data or ()), *entry.per_data], plan.data)
    return plan, path.resolve().parent


def require_among(what: str, given: Iterable[Any], known: Iterable[Any]) -> None:
    known = list(dict.fromkeys(known))
    for value in given:
        if value not in known:
            raise InputError(f"{what} is {value!r}. Give one of: {', '.join(map(str, known))}.")
