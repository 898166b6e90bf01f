"""Does one run of a study: tunes if that is due, trains, and scores each test user."""

import logging
from dataclasses import dataclass

import pyarrow.parquet as pq
from filelock import Timeout

from dist_iova import api
from dist_iova.cluster.launch import local_device
from dist_iova.config import read_recipe
from dist_iova.errors import DistIovaError
from dist_iova.evaluation.ranking import score_test_users
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import CHECKPOINTS, WEIGHTS, RunFolder
from dist_iova.runs.snapshot import Snapshot
from dist_iova.storage.files import remove, require_seen, staged
from dist_iova.store.folder import Store
from dist_iova.study.folder import MANIFEST, RECIPE_FILE, Failure, Result, SeedFolder, StudyFolder, locked
from dist_iova.study.plan import Experiment
from dist_iova.study.tuning import Tuner, freed_afterwards, write_recipe
from dist_iova.training.backtest import at_test_cut

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    title: str
    study: StudyFolder
    folder: SeedFolder
    experiment: Experiment
    store: Store

    def __call__(self, wait: bool) -> bool:
        """Return whether the run has ended, in a result or a failure. Without `wait`, a locked one is left."""
        require_seen(self.study.path / MANIFEST)
        try:
            with locked(self.folder.path, wait=wait), freed_afterwards():
                if not self.folder.result():
                    self._attempt(wait)
                if self.folder.result():
                    remove(self.folder.run / CHECKPOINTS)
                    for path in Snapshot.complete_in(self.folder.run / WEIGHTS)[:-1]:
                        Snapshot.remove(path)
        except Timeout:
            return False
        return True

    def _attempt(self, wait: bool) -> None:
        remove(self.folder.path / "failure.json")
        try:
            self.store.require_here()
            if self.experiment.stored(self.store.hash).name != self.folder.experiment.name:
                raise DistIovaError("Its worker has other code than `compare` began with. Give every node the same.")
            self._train_and_score(self._changes(wait))
        except Timeout:
            raise
        except Exception as error:  # whatever ends one model, hours of others should go on
            expected = isinstance(error, DistIovaError)
            if not expected:
                log.exception("%s crashed.", self.title)
            self.folder.write(Failure(problem=str(error) if expected else f"{type(error).__name__}: {error}"))

    def _changes(self, wait: bool) -> dict[str, object]:
        (changes, fixed, search), folder = self.experiment, self.folder.experiment
        if not search:
            return changes
        if not (recipe := folder / RECIPE_FILE).is_file():
            with locked(folder, wait=wait):
                write_recipe(recipe, Tuner(self.store.verified(), changes, fixed, search, folder).run(), overwrite=True)
        # Only what was searched: the plan may since have changed a setting of the machine's, such as the device.
        searched = search.space_for(changes, fixed)
        return changes | {key: value for key, value in read_recipe(recipe).items() if key in searched}

    def _train_and_score(self, changes: dict[str, object]) -> None:
        log.info("%s: training.", self.title)
        settings, begun = changes | {"train.seed": self.folder.seed}, RunFolder.found_at(self.folder.run) is not None
        run = api.train(self.store, self.folder.run, settings=settings, resume=begun, refit=False, quiet=True)
        if not run.finished:
            raise DistIovaError("Training was stopped.")
        device = local_device(run.config.train.device)
        means, users = score_test_users(*at_test_cut(run, self.store, Group(device)), device)
        with staged(self.folder.users) as draft:
            pq.write_table(users, draft)
        self.folder.write(Result(best_epoch=run.best_epoch, test=means))
