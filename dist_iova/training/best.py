"""Keeps the best weights seen, and writes them often enough to lose little and cost little."""

import time

from torch import Tensor

from dist_iova.models.base import Model
from dist_iova.runs.folder import RunFolder

COPY_LIMIT_BYTES = 1 << 30  # larger weights go straight to disk, rather than be held twice
SAVING_SHARE = 0.04  # of the training time


class BestWeights:
    def __init__(self, model: Model, run: RunFolder) -> None:
        self._live, self._run = model.state_dict(), run
        self._copied = sum(tensor.nbytes for tensor in self._live.values()) <= COPY_LIMIT_BYTES
        self._kept: dict[str, Tensor] = {}
        self._unsaved_epoch: int | None = None
        self._next_save = 0.0

    def keep(self, epoch: int) -> None:
        self._unsaved_epoch = epoch
        if self._copied and not self._due():
            self._kept = {name: tensor.clone() for name, tensor in self._live.items()}
        else:
            self._kept = self._live
            self.save()

    def save_if_due(self) -> None:
        if self._due():
            self.save()

    def save(self) -> None:
        if self._unsaved_epoch is None:
            return
        start = time.perf_counter()
        self._run.save_weights(self._kept, self._unsaved_epoch)
        self._kept, self._unsaved_epoch = {}, None
        self._next_save = start + (time.perf_counter() - start) / SAVING_SHARE

    def _due(self) -> bool:
        return time.perf_counter() >= self._next_save
