"""`compare` and `tune` for Python. Each imports what it needs when it is called."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_iova.storage.files import Address
from dist_iova.storage.output import reserve_output

if TYPE_CHECKING:
    from dist_iova.cluster.workers import Count
    from dist_iova.study.tuning import TuningSummary


def compare(
    study: str | os.PathLike[str],
    out: Address,
    *,
    data: Mapping[str, Address] | None = None,
    only_data: Collection[str] = (),
    only_models: Collection[str] = (),
    only_seeds: Collection[int] = (),
    workers: "Count" = 1,
) -> dict[str, Any]:
    """Do the runs of a study (a YAML file, or a shipped study's name) that the folder `out` lacks.

    `data` gives data sets other logs or stores. The result has the `scores`, the runs that are `missing`, and how
    many of the chosen runs `failed`.
    """
    from dist_iova.study.comparing import run_study

    return run_study(study, out, data or {}, only_data, only_models, only_seeds, workers).model_dump(exclude_unset=True)


def tune(
    data: Address,
    out: Address,
    *,
    model: str | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    space: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> "TuningSummary":
    """Search a model's settings on a store's validation split, and write the best to the recipe `out`.

    The search starts from the recipe `config`, and leaves `settings` as they are given. `space` (or a YAML file of
    it) adds to the model's own, such as `{"model.beta": {"low": 0.1, "high": 1}, "model.latent": [64, 128]}`.
    """
    from dist_iova.config import flatten, gather_changes, read_yaml
    from dist_iova.store.folder import Store
    from dist_iova.study.tuning import Search, Tuner, write_recipe
    from dist_iova.typed_yaml import checked

    more = read_yaml(Path(space)) if isinstance(space, str | os.PathLike) else space or {}
    search = checked(Search, {"trials": trials, "minutes": minutes, "seed": seed, "space": more}, "the search")
    fixed = dict(flatten(settings or {}))
    with reserve_output(out, folder=False) as path:
        summary = Tuner(Store.open(data).verified(), gather_changes(config, model, fixed), fixed, search).run()
        write_recipe(path, summary, overwrite=False)
    return summary
