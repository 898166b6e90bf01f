"""The Python interface. The command line is a thin layer over it.

Each function imports what it needs, so that preparing data loads no torch and training loads no DuckDB.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_iova.errors import InputError
from dist_iova.files import require_vacant, scratch_beside

if TYPE_CHECKING:
    from dist_iova.cluster.launch import Listener
    from dist_iova.data.store import Store
    from dist_iova.inference.recommender import Recommender
    from dist_iova.parallel.group import Group
    from dist_iova.runs.folder import RunFolder

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def prepare(source: Any, out: PathLike, *, test: Any = None, **options: Any) -> Store:
    """Filter and split a log into the store `out`.

    `source` and `test` are each a path, a data frame, an Arrow table, a scipy matrix, or a list of them. `options` are
    user, item, rating, format, sep, encoding, header, trim, min_rating, min_user, min_item, split and seed.
    """
    from dist_iova.config import override
    from dist_iova.data.prepare import PrepareOptions, prepare_store

    return prepare_store(source, Path(out).expanduser(), override(PrepareOptions(), options), test)


def train(
    data: PathLike,
    out: PathLike,
    *,
    model: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int = 1,
    quiet: bool = False,
) -> RunFolder:
    """Train on a store into the run folder `out`.

    `config` is a YAML file or a shipped recipe's name; `settings`, such as `{"train.epochs": 50}`, override it.
    """
    from dist_iova import models
    from dist_iova.cluster import launch
    from dist_iova.config import flatten, read_recipe
    from dist_iova.data.store import Store
    from dist_iova.runs.folder import RunFolder
    from dist_iova.training.events import Event
    from dist_iova.training.loop import Trainer, explaining_out_of_memory
    from dist_iova.training.progress import ProgressDisplay
    from dist_iova.training.tracking import WandbMirror

    require_vacant(Path(out).expanduser(), folder=True)
    changes = (read_recipe(config) if config else {}) | ({"model.name": model} if model else {})
    wanted = models.configure(changes | dict(flatten(settings or {})))
    store, folder = Store.open(data).verified(), Path(out).expanduser().resolve()
    # A worker configures the model again, because a class made by subscripting Config cannot be pickled.
    checked = wanted.model_dump()

    def job(group: Group, report: Listener) -> None:
        with explaining_out_of_memory():
            Trainer(models.configure(checked), store, group, report).fit(folder)

    with closing(ProgressDisplay(quiet)) as display, WandbMirror(wanted.tracking, folder) as mirror:

        def listen(event: Event) -> None:
            display(event)
            mirror(event)

        launch.run(job, workers, wanted.train.device, listen)
    return RunFolder.open(folder)


def evaluate(
    run: PathLike, *, data: PathLike | None = None, workers: int = 1, device: str = "auto"
) -> dict[str, float]:
    """Ranking metrics on the test split. `data` is where the run's store is now, if it has moved."""
    from dist_iova.cluster import launch
    from dist_iova.evaluation.ranking import score_test_split
    from dist_iova.runs.folder import RunFolder

    folder = RunFolder.open(run)
    store = folder.training_store(data)
    store.require("test")
    return launch.run(lambda group, _: score_test_split(folder.load_model(group.device), store, group), workers, device)


def recommend(
    run: PathLike,
    out: PathLike,
    k: int = 10,
    *,
    data: PathLike | None = None,
    history: Any = None,
    workers: int = 1,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> dict[str, int]:
    """Write each user's k best unseen items to `out` (.parquet or .csv), and return counts of what was done.

    The users are those of the run's own store, of the store `data`, or of the log `history`, which is read with
    `options` as in `prepare`.
    """
    from dist_iova.cluster import launch
    from dist_iova.data.store import Store
    from dist_iova.inference.lists import check_format
    from dist_iova.inference.serve import check_k, write_lists
    from dist_iova.runs.folder import RunFolder

    check_k(k)
    check_format(Path(out).expanduser())
    if not (overwrite and Path(out).expanduser().is_file()):
        require_vacant(Path(out).expanduser(), folder=False)
    if history is not None and data is not None:
        raise InputError("Both --data and --history were given. Give one source of users.")
    if history is None and options:
        raise InputError(f"The option {next(iter(options))} describes a log, but no --history was given. Give one.")
    folder, path = RunFolder.open(run), Path(out).expanduser().resolve()
    with ExitStack() as stack:
        if history is None:
            store = folder.training_store() if data is None else Store.open(data).verified()
        else:
            from dist_iova.config import override
            from dist_iova.data.prepare import PrepareOptions, prepare_store

            # Beside the output, where every worker can map it.
            scratch = stack.enter_context(scratch_beside(path))
            reading = override(PrepareOptions(split="none"), options)
            store = prepare_store(history, scratch / "history", reading, earlier=folder.data["columns"])
        summary = launch.run(lambda group, _: write_lists(folder, store, path, k, group), workers, device)
    if summary["escaped_ids"]:
        log.warning(
            "Ids that a spreadsheet would run begin with an apostrophe in %s. Parquet keeps them as they are.", out
        )
    return summary


def load(run: PathLike, *, device: str = "auto") -> Recommender:
    """A run's best weights, ready for `.recommend(histories, k)`."""
    from dist_iova.cluster.launch import local_device
    from dist_iova.inference.recommender import Recommender
    from dist_iova.runs.folder import RunFolder

    return Recommender(RunFolder.open(run), local_device(device))
