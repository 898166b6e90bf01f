"""The training loop. Every worker runs all of it, and takes the same decisions from the same reduced figures."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dist_iova import models
from dist_iova.config import Config
from dist_iova.data.feed import Feed
from dist_iova.data.matrix import TRAIN, VALIDATION
from dist_iova.data.store import Store
from dist_iova.errors import DistIovaError
from dist_iova.evaluation.ranking import tally_lists
from dist_iova.ops.layers import Catalogue
from dist_iova.ops.precision import tensor_cores
from dist_iova.ops.sampled import Sampler
from dist_iova.ops.select import load_ops
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.training.best import BestWeights
from dist_iova.training.events import Advanced, EpochEnded, Report, Started
from dist_iova.training.graphs import graphs_for
from dist_iova.training.resolve import resolve
from dist_iova.training.stepper import COMMUNICATION, Stepper, diverged

STEPS_BETWEEN_CHECKS = 500  # of the loss; a check makes the host wait for the device
SECONDS_BETWEEN_REPORTS = 0.25


class Trainer:
    def __init__(self, config: Config, store: Store, group: Group, report: Report) -> None:
        self.config, self.store, self.group, self.report = resolve(config, store, group.device), store, group, report
        train, matrix, device = self.config.train, store.matrix, group.device
        ops = load_ops(train.kernels, device)
        exact = train.head == "exact"
        self.model = models.build(self.config, Catalogue(matrix.items, ops, device, train.precision))
        counts = torch.from_numpy(matrix.training_counts()).to(device)
        self.model.initialise(train.seed, (counts + 0.5) / (matrix.users + 1))
        graphs = graphs_for(train)
        sampler = None if exact else Sampler(counts, train.negatives, ops, train.seed)
        self.stepper = Stepper(self.model, group, train.seed, matrix.users, sampler, graphs)
        self.feed = Feed(matrix, device, train.stream)
        self.execution: dict[str, Any] = {
            "workers": group.size,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "cuda_graphs": graphs is not None,
            "streamed": self.feed.streaming,
        }
        candidates = np.flatnonzero(matrix.lengths(VALIDATION))
        self.validation_users = np.sort(
            np.random.default_rng(train.seed).permutation(candidates)[: train.validation_users]
        )

    def fit(self, out: Path) -> None:
        train = self.config.train
        best_score, best_epoch = -math.inf, 0
        with self._run_folder(out) as (run, best), tensor_cores(train.precision == "bf16"), torch.enable_grad():
            self.report(Started(self.config.model_dump(mode="json"), self.execution, self.store.matrix.users))
            start = time.perf_counter()
            for epoch in range(1, int(train.epochs) + 1):
                record = self.run_epoch(epoch) | {"elapsed_seconds": time.perf_counter() - start}
                # With nothing to validate on, the latest weights are the best.
                score = record.get(f"validation/{train.metric}", epoch)
                if score > best_score:
                    best_score, best_epoch = score, epoch
                if run and best:
                    best.keep(epoch) if best_epoch == epoch else best.save_if_due()
                    run.append_metrics(record)
                self.report(EpochEnded(record, best_epoch))
                if epoch - best_epoch >= int(train.patience):
                    break

    def run_epoch(self, epoch: int) -> dict[str, float]:
        train, users, stepper = self.config.train, self.store.matrix.users, self.stepper
        stepper.watch.restart()
        order, size = np.random.default_rng([train.seed, epoch]).permutation(users), int(train.batch_size)
        next_report = 0.0
        for number, block in enumerate(self.feed.blocks(np.split(order, range(size, users, size))), 1):
            stepper.step(block.rows(TRAIN))
            if number % STEPS_BETWEEN_CHECKS == 0:
                stepper.figures(reset=False)
            if time.perf_counter() >= next_report:
                self.report(Advanced(epoch, min(number * size, users)))
                next_report = time.perf_counter() + SECONDS_BETWEEN_REPORTS
        record = {"epoch": epoch, **stepper.figures(reset=True)}
        # A finite loss says nothing of the update that followed it. Squares overflow when scores could.
        if not torch.stack([tensor.norm() for tensor in self.model.state_dict().values()]).norm().isfinite():
            raise diverged(f"a weight overflowed in epoch {epoch}")
        record["users_per_second"] = users / sum(stepper.watch.read().values())

        with stepper.watch("evaluation"):
            record |= self._validate()
        activities = "data", *(runner.phase.name for runner in stepper.runners), COMMUNICATION, "evaluation"
        seconds = stepper.watch.read()
        return record | {f"seconds/{activity}": seconds.get(activity, 0.0) for activity in activities}

    def _validate(self) -> dict[str, float]:
        if not len(self.validation_users):
            return {}
        tally = tally_lists(self.model, self.feed, self.validation_users, VALIDATION, self.group)
        return {
            f"validation/{name}": value for name, value in tally.means(len(self.validation_users), self.group).items()
        }

    @contextmanager
    def _run_folder(self, out: Path) -> Iterator[tuple[RunFolder, BestWeights] | tuple[None, None]]:
        """The leader's. However training ends, the best weights so far are saved; with none, nothing is left."""
        if not self.group.leads:
            yield None, None
            return
        existed = out.exists()
        run = RunFolder.create(out, self.config, self.store, self.execution)
        best = BestWeights(self.model, run)
        try:
            yield run, best
        finally:
            best.save()
            if not run.has_weights:
                run.discard(keep_folder=existed)
        run.finish()


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise DistIovaError(
            "Training ran out of memory. Lower model.latent, the layer sizes or train.batch_size, "
            "or prepare a smaller catalogue with --min-item."
        ) from error
