"""Typed settings and their defaults. A model's own settings are declared in its file."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from dist_iova.errors import InputError

Auto = Literal["auto"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Device = Literal["auto", "cpu", "cuda"]
Likelihood = Literal["bernoulli", "multinomial"]

CUTOFFS = (10, 20, 50, 100)
_METRIC = rf"^(auto|rmse|(ndcg|recall|capped_recall|precision)@({'|'.join(map(str, CUTOFFS))}))$"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    def filled(self, **values: Any) -> Self:
        """Return a copy in which each of those settings that is `auto` has the value given."""
        return self.model_copy(update={name: value for name, value in values.items() if getattr(self, name) == "auto"})


class OptimizerSettings(Section):
    name: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0


class Statistics(NamedTuple):
    """The counts of a store, which are all that an `auto` setting may depend on."""

    users: int
    training_users: int  # those that are not held out
    items: int
    events: int  # that are trained on

    @property
    def density(self) -> float:
        return self.events / (self.training_users * self.items)


class TrainingDefaults(NamedTuple):
    """What `auto` means in the `train` settings of one model. None leaves the usual rule."""

    epochs: int | None = None
    patience: int | None = None
    batch_size: int | None = None
    batches: int = 32  # in an epoch, which the usual batch size aims at
    validated_scores: int = 1 << 30  # users × items, which the usual validation sample aims at
    validate_every: int = 1
    metric: str = "ndcg@10"
    head: Literal["exact", "sampled"] = "exact"


class ModelSettings(Section):
    name: str

    def resolved(self, data: Statistics) -> Self:
        """Return these settings with a value for each `auto`, but for those that validation chooses."""
        return self

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return TrainingDefaults()


class TrainSettings(Section):
    epochs: PositiveInt | Auto = "auto"
    batch_size: PositiveInt | Auto = "auto"
    patience: PositiveInt | Auto = "auto"
    metric: Annotated[str, Field(pattern=_METRIC)] = "auto"
    validation_users: PositiveInt | Auto = "auto"
    validate_every: PositiveInt | Auto = "auto"
    seed: Seed = 0
    device: Device = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    kernels: Literal["auto", "plain", "numba", "triton"] = "auto"
    head: Literal["auto", "exact", "sampled"] = "auto"
    negatives: PositiveInt = 2048
    stream: bool | Auto = "auto"
    cuda_graphs: bool = True


class ParallelSettings(Section):
    layout: Literal["auto", "users", "items"] = "auto"
    restarts: NonNegativeInt = 10
    timeout_seconds: PositiveInt = 600


class CheckpointSettings(Section):
    keep: PositiveInt = 2
    every_seconds: NonNegativeFloat | Auto = "auto"


class TrackingSettings(Section):
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    project: str = "dist-iova"
    entity: str | None = None


class Config[M: ModelSettings](Section):
    model: M
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    tracking: TrackingSettings = TrackingSettings()


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as dotted keys."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Return dotted keys as nested settings."""
    tree: dict[str, Any] = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def override[S: Section](defaults: S, changes: Mapping[str, Any]) -> S:
    """Return `defaults` with `changes` (dotted or nested keys) applied and checked."""
    known, given = dict(flatten(defaults.model_dump())), dict(flatten(changes))
    for key, value in given.items():
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
            fix = f"Did you mean {nearest[0]}?" if nearest else f"The settings are: {', '.join(known)}."
            raise InputError(f"Unknown setting {key} (given as {value!r}). {fix}")
    try:
        return type(defaults).model_validate(nest(known | given))
    except ValidationError as error:
        problems = {".".join(map(str, problem["loc"])) + ".": problem["msg"] for problem in error.errors()}
        key = next(key for key in given if any(place.startswith(key + ".") for place in problems))
        wanted = ", or ".join(text.lower() for place, text in problems.items() if place.startswith(key + "."))
        wanted = wanted.replace("a valid tuple", "a list, such as [600,200]")
        raise InputError(f"Setting {key} is {given[key]!r}: {wanted}.") from None


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    """`KEY=VALUE` words. Values stay text for the typed config to convert; a list is written `[600,200]`."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"{assignment!r} is not a setting. Write KEY=VALUE, such as train.epochs=50.")
        is_list = value.startswith("[") and value.endswith("]")
        changes[key] = value[1:-1].replace(",", " ").split() if is_list else value
    return changes


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel carries conf/ as recipes/.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "conf"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{path} is not readable YAML: {' '.join(str(error).split())}") from None


def read_recipe(name: str | os.PathLike[str]) -> dict[str, Any]:
    """The overrides in a YAML file, or in the shipped recipe of that name, as dotted keys."""
    recipes = shipped_recipes()
    path = Path(name) if Path(name).is_file() else recipes.get(str(name))
    if path is None:
        raise InputError(f"--config {name} is not a file. Give a YAML file, or one of: {', '.join(recipes)}.")
    tree = read_yaml(path) or {}
    if not isinstance(tree, dict):
        raise InputError(
            f"{path} holds a {type(tree).__name__}. Write settings by section, such as `train: {{epochs: 50}}`."
        )
    return dict(flatten({section: values for section, values in tree.items() if values is not None}))


def gather_changes(
    recipe: str | os.PathLike[str] | None, model: str | None, settings: Mapping[str, Any] | None
) -> dict[str, Any]:
    """As dotted keys. Each overrides those before it."""
    named = {"model.name": model} if model else {}
    return (read_recipe(recipe) if recipe else {}) | named | dict(flatten(settings or {}))
