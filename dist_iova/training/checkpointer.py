"""When and what a run saves: its best weights, and checkpoints from which it goes on as if it had never stopped."""

import time
from contextlib import suppress

from dist_iova.config import CheckpointSettings
from dist_iova.errors import DistIovaError, InputError
from dist_iova.models.base import Model
from dist_iova.parallel.link import Link, Notice
from dist_iova.runs.folder import CHECKPOINTS, WEIGHTS
from dist_iova.runs.notes import CheckpointNotes, TrainState, WeightsNotes
from dist_iova.runs.snapshot import Snapshot, Tensors, saving
from dist_iova.storage.files import DamagedError, Location
from dist_iova.training.fitter import Fitter

COPY_LIMIT_BYTES = 1 << 30  # larger best weights go straight to storage, rather than be held twice
SAVING_SHARE = 0.04  # of the training time
LEAST_SECONDS_APART = 60.0


class Checkpointer:
    """Every worker calls each method at the same point, but for `due`."""

    def __init__(
        self, folder: Location, lock: Location, settings: CheckpointSettings, model: Model, fitter: Fitter
    ) -> None:
        self._lock = lock
        self._folder, self._settings, self._fitter, self._group = folder, settings, fitter, fitter.group
        self._live = Tensors.of(model)
        held = sum(tensor.nbytes for tensor in model.state_dict().values())
        self._copies = max(self._group.all_gather_object(held)) <= COPY_LIMIT_BYTES
        self._damaged: set[Location] = set()
        self._unsaved_best: tuple[int, Tensors] | None = None
        self._last, self._cost = time.perf_counter(), 0.0

    def due(self) -> bool:
        apart = self._settings.every_seconds
        if apart == "auto":
            apart = max(LEAST_SECONDS_APART, self._cost / SAVING_SHARE)
        return time.perf_counter() >= self._last + apart

    def require_lock(self) -> None:
        """Whoever takes a run folder over removes the lock of the last holder, whose workers may still be running."""

        def look() -> None:
            if not self._lock.exists():
                raise DistIovaError(f"Another process has taken over {self._folder}, so this one stops.")

        self._group.run_on_leader(look)

    def keep_best(self, epoch: int) -> None:
        self._unsaved_best = None  # frees the last copy before the next is made
        self._unsaved_best = epoch, self._live.cloned() if self._copies else self._live
        if not self._copies:
            self.save_best()

    def save_best(self) -> None:
        if self._unsaved_best:
            self.require_lock()
            (epoch, weights), self._unsaved_best = self._unsaved_best, None
            Snapshot.write(self._weights(epoch), weights, WeightsNotes(epoch=epoch), self._group)
            self._group.run_on_leader(lambda: self._prune_weights(epoch))

    def checkpoint(self, state: TrainState) -> None:
        start = time.perf_counter()
        self.save_best()
        self.require_lock()
        path = self._folder / CHECKPOINTS / f"epoch-{state.epochs:07}-batch-{state.batches:09}"
        notes = CheckpointNotes(state=state, counters=self._fitter.counters())
        Snapshot.write(path, self._state(), notes, self._group)
        self._damaged.discard(path)
        self._group.run_on_leader(lambda: self._prune(path, state.best_epoch))
        self._last = time.perf_counter()
        self._cost = self._last - start

    def restore(self, link: Link) -> TrainState:
        """From the newest checkpoint that is whole. With none ever written, the start."""
        damage = None
        self._group.run_on_leader(self._remove_unfinished)
        for path in reversed(self._group.run_on_leader(lambda: Snapshot.complete_in(self._folder / CHECKPOINTS))):
            try:
                state = self._group.run_on_all(lambda path=path: self._load(path))[0]  # type: ignore[misc]
            except DamagedError as error:
                link.report(Notice(f"Passing over a damaged checkpoint. {str(error).rpartition('. ')[0]}."))
                self._damaged.add(path)
                damage = error
            else:
                return state
        if damage:
            raise InputError(f"{self._folder} has no checkpoint that loads: {damage}")
        return TrainState()

    def _remove_unfinished(self) -> None:
        """What a kill left may be taking the room that the next save needs."""
        with saving(self._folder):
            for folder in (self._folder / CHECKPOINTS, self._folder / WEIGHTS):
                for path in set(Snapshot.begun_in(folder)) - set(Snapshot.complete_in(folder)):
                    Snapshot.remove(path)

    def _load(self, path: Location) -> TrainState:
        checkpoint = Snapshot.open(path, CheckpointNotes)
        state = checkpoint.notes.state
        if state.best_epoch:
            Snapshot.open(self._weights(state.best_epoch), WeightsNotes).verify(self._group.slice_of(self._live.items))
        checkpoint.read_into(self._state())
        self._fitter.restored(checkpoint.notes.counters)
        return state

    def _state(self) -> Tensors:
        narrow, wide = self._fitter.optimizer_state()
        return self._live._replace(narrow=self._live.narrow | narrow, wide=self._live.wide | wide)

    def _weights(self, epoch: int) -> Location:
        return self._folder / WEIGHTS / f"epoch-{epoch:07}"

    def _prune(self, newest: Location, best_epoch: int) -> None:
        with saving(self._folder):
            earlier = [path for path in Snapshot.complete_in(newest.parent) if path not in self._damaged]
            for path in Snapshot.begun_in(newest.parent):
                if path not in earlier[-self._settings.keep :]:
                    Snapshot.remove(path)
        self._prune_weights(best_epoch)

    def _prune_weights(self, best_epoch: int) -> None:
        needed = {best_epoch}
        with saving(self._folder):
            for path in Snapshot.complete_in(self._folder / CHECKPOINTS):
                with suppress(DamagedError):
                    needed.add(Snapshot.open(path, CheckpointNotes).notes.state.best_epoch)
            for path in Snapshot.begun_in(self._folder / WEIGHTS):
                if path not in map(self._weights, needed):
                    Snapshot.remove(path)
