"""Does one cell of a study: tunes if that is due, trains, and scores each test user."""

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
from dist_iova.study.folder import MANIFEST, RECIPE_FILE, TRIALS_FILE, Cell, StudyFolder, locked
from dist_iova.study.memory import freed_afterwards
from dist_iova.study.plan import Arm

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    title: str
    study: StudyFolder
    cell: Cell
    arm: Arm
    store: Store

    def __call__(self, wait: bool) -> bool:
        """Whether the cell has ended, in a result or a failure. Without `wait`, one that is taken is left."""
        require_seen(self.study.path / MANIFEST)
        try:
            with locked(self.cell.path, wait=wait), freed_afterwards():
                if not self.cell.read("result"):
                    self._attempt(wait)
                if self.cell.read("result"):
                    self._keep_best_weights_only()
        except Timeout:
            return False
        return True

    def _attempt(self, wait: bool) -> None:
        remove(self.cell.path / "failure.json")
        try:
            self.store.require_here()
            self._train_and_score(self._changes(wait))
        except Timeout:
            raise
        except Exception as error:  # whatever ends one model, hours of others should go on
            expected = isinstance(error, DistIovaError)
            if not expected:
                log.exception("%s crashed.", self.title)
            self.cell.write("failure", {"problem": str(error) if expected else f"{type(error).__name__}: {error}"})

    def _changes(self, wait: bool) -> dict[str, object]:
        if not self.arm.tune:
            return self.arm.changes
        from dist_iova.study.tuning import Tuner, write_recipe

        recipe = self.cell.arm / RECIPE_FILE
        if not recipe.is_file():
            with locked(self.cell.arm, wait=wait):
                tuner = Tuner(self.store.verified(), self.arm.changes, self.arm.fixed, self.arm.tune)
                write_recipe(recipe, tuner.run(self.cell.arm / TRIALS_FILE))
        # Only what was searched: the plan may since have changed a setting of the machine's, such as the device.
        searched = self.arm.tune.space_for(self.arm.changes, self.arm.fixed)
        return self.arm.changes | {key: value for key, value in read_recipe(recipe).items() if key in searched}

    def _train_and_score(self, changes: dict[str, object]) -> None:
        log.info("%s: training.", self.title)
        settings, begun = changes | {"train.seed": self.cell.seed}, RunFolder.found_at(self.cell.run) is not None
        run = api.train(self.store, self.cell.run, settings=settings, resume=begun, quiet=True)
        if not run.finished:
            raise DistIovaError("Training was stopped.")
        device = local_device(run.config.train.device)
        means, users = score_test_users(run.load_model(Group(device)), self.store, device)
        with staged(self.cell.users) as draft:
            pq.write_table(users, draft)
        self.cell.write("result", {"best_epoch": run.best_epoch, "test": means})

    def _keep_best_weights_only(self) -> None:
        remove(self.cell.run / CHECKPOINTS)
        for path in Snapshot.complete_in(self.cell.run / WEIGHTS)[:-1]:
            Snapshot.remove(path)
