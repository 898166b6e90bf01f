"""The training loop. Every worker runs all of it, and takes the same decisions from the same reduced metrics."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch

from dist_iova import models
from dist_iova.config import CUTOFFS, Config
from dist_iova.errors import DistIovaError, DivergedError
from dist_iova.evaluation.metrics import signed
from dist_iova.evaluation.ranking import tally_lists
from dist_iova.models.abilities import DropsRareItems, FitsBlend, TunesOnValidation
from dist_iova.models.base import Solved, Trained
from dist_iova.ops.precision import tensor_cores
from dist_iova.ops.sampled import Sampler
from dist_iova.ops.select import open_catalogue
from dist_iova.parallel import memory
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link
from dist_iova.runs.folder import Origin, RunFolder
from dist_iova.runs.manifest import Execution
from dist_iova.runs.notes import TrainState
from dist_iova.storage.files import Location, require_seen
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader, Users
from dist_iova.store.matrix import TRAIN, VALIDATION, Matrix
from dist_iova.training.checkpointer import Checkpointer
from dist_iova.training.events import Advanced, EpochEnded, Started
from dist_iova.training.fitter import COMMUNICATION, Fitter
from dist_iova.training.graphs import graphs_for
from dist_iova.training.planning.resolve import fits_blend, resolve_for_data, resolve_for_workers
from dist_iova.training.shared_rows import SOLVE
from dist_iova.training.solver import Solver
from dist_iova.training.stepper import Stepper
from dist_iova.training.sync import WorkerSync
from dist_iova.training.transfer.weights import transfer_weights

EVALUATION, SAVING = "evaluation", "saving"
_FRESH = Origin()
EPOCHS_BETWEEN_TUNINGS = 4  # each costs two or more validations
_BLEND_USERS, _BLEND_USERS_AT_ONCE = 4096, 128


class _InterruptedError(Exception):
    """Ends a validation on every worker at once, because one of them has been asked to stop."""


class Trainer:
    def __init__(self, config: Config, store: Store, group: Group, link: Link, *, resolved: bool = False) -> None:
        """Build the model and its fitter. `resolved` says that `config` has been through `resolve_for_data`."""
        config = config if resolved else resolve_for_data(config, store.summary)
        self.config = resolve_for_workers(config, store.summary, group.device, group.size, memory.least_capacity(group))
        self.store, self.group, self.link = store, group, link
        train, matrix, device = self.config.train, store.matrix, group.device
        owners = group.owners(self.config.parallel.layout)
        catalogue = open_catalogue(store.summary, train.kernels, train.precision, owners)
        self.model = model = models.build(self.config, catalogue)
        self._counts, self._users = torch.from_numpy(matrix.training_counts()).to(device), store.summary.training_users
        model.initialise(train.seed, (self._counts + 0.5) / (self._users + 1))
        self._blends = fits_blend(self.config, store.summary)
        self.loader = BatchLoader(
            matrix.with_repeats() if model.validates_with_repeats else matrix,
            device,
            train.stream,
            ratings=model.reads_ratings,
            events=model.reads_events and not self._blends,
        )
        graphs = graphs_for(train, model)
        self.fitter: Fitter
        if isinstance(model, Solved):
            self.fitter = Solver(model, matrix, group, validated=bool(store.summary.validation))
        else:
            assert isinstance(model, Trained)
            sampling = self._counts, train.negatives, model.ops, train.seed, owners
            sampler = None if train.head == "exact" else Sampler(*sampling, self._drop_rare_items())
            self.fitter = Stepper(model, self.loader, group, train, sampler, graphs)
        self.fitter.on_solving = lambda part: link.report(Advanced(self.state.epochs + 1, part, "solving"))
        self.execution = Execution(
            workers=group.size,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            cuda_graphs=graphs is not None,
            streamed=self.loader.streaming,
        )
        self.validation_users = self._some_users(self.loader.matrix, int(train.validation_users))
        self.state, self._sync, self._validation_sync = TrainState(), WorkerSync(group), WorkerSync(group)

    def fit(self, out: Location, lock: Location | None = None, origin: Origin = _FRESH) -> int:
        """Train into `out`, from its newest checkpoint if it has one. Returns the signal that stopped it, or 0."""
        checkpointer = Checkpointer(out, lock or out, self.config.checkpoint, self.model, self.fitter)
        self.state = now = checkpointer.restore(self.link)
        if origin.weights and now == TrainState():
            self.start_from(origin.weights)
        run = self.group.run_on_leader(
            partial(RunFolder.begin, out, self.config, self.store, self.execution, now.epochs, origin)
        )
        self.link.report(
            Started(
                run.id, run.config, self.execution, self._users, now.epochs, now.batches, now.best_epoch, run.lineage
            )
        )
        try:
            with tensor_cores(self.config.train.precision == "bf16"), torch.enable_grad():
                stop_signal = self._train(run, checkpointer)
        except BaseException as error:
            # Saving takes every worker, and only a divergence is sure to have stopped them all here.
            if self.group.size == 1 or isinstance(error, DivergedError):
                with suppress(DistIovaError):
                    checkpointer.save_best()
            raise
        if self._is_done():
            self.group.run_on_leader(run.finish)
        return stop_signal

    def start_from(self, run: RunFolder) -> None:
        self.group.run_on_all(partial(require_seen, run.manifest))
        self.group.run_on_all(partial(transfer_weights, run, self.model, self.fitter, self.store))
        self._drop_rare_items()

    def _drop_rare_items(self) -> int:
        if isinstance(self.model, DropsRareItems) and self.config.train.head == "sampled":
            return self.model.drop_rare_items(self._counts)
        return 0

    @torch.no_grad()
    def fit_blend(self) -> dict[str, float]:
        """Fit the blend of the weights as they are, and return its validation scores."""
        model, users = self.model, self._blend_users()
        assert isinstance(model, FitsBlend)
        loader = BatchLoader(self.store.matrix, self.group.device, self.config.train.stream, events=True)
        blocks = loader.blocks(np.split(users, range(_BLEND_USERS_AT_ONCE, len(users), _BLEND_USERS_AT_ONCE)))
        batches = ((block.rows(TRAIN), block.events.rows(VALIDATION)) for block in blocks if block.events)
        fitted, tried = model.fit_blend(batches, self.config.train.seed), []
        for weights in self.group.run_on_leader(lambda: fitted):  # alike to the last bit
            model.load_state_dict(weights, strict=False)
            if not len(self.validation_users):
                return {}
            tried.append((self._score(loader), weights))
        scores, weights = max(tried, key=lambda each: self._merit(each[0]))
        model.load_state_dict(weights, strict=False)
        return scores

    def _blend_users(self) -> Users:
        assert self.store.matrix.events is not None
        return self._some_users(self.store.matrix.events, min(int(self.config.train.validation_users), _BLEND_USERS))

    def _some_users(self, matrix: Matrix, most: int) -> Users:
        """Return a sample of those with something to validate on."""
        candidates = np.flatnonzero(matrix.lengths(VALIDATION))
        return np.sort(np.random.default_rng(self.config.train.seed).permutation(candidates)[:most])

    def fit_in_memory(self, should_stop: Callable[[EpochEnded], bool]) -> bool:
        """Train with no run folder, showing each epoch to `should_stop`. Returns whether training reached its end."""
        with tensor_cores(self.config.train.precision == "bf16"), torch.enable_grad():
            for record in self._loop():
                if record and should_stop(EpochEnded(record, self.state.best_epoch)):
                    break
        return self._is_done()

    def _train(self, run: RunFolder, checkpointer: Checkpointer) -> int:
        now = self.state
        for record in self._loop():
            if record:
                self._save_epoch(record, run, checkpointer)
            # The first epoch shows early that saving works, which a refit knows.
            first_or_last = record is not None and ((now.epochs == 1 and not run.data.refit_of) or self._is_done())
            decision = self._sync.agree(first_or_last or checkpointer.due(), self.link.stop_signal())
            if decision.save:
                with self.fitter.watch(SAVING):
                    self._require_finite_weights()
                    checkpointer.checkpoint(now)
            if decision.stop_signal:
                return decision.stop_signal
        return 0

    def _loop(self) -> Iterator[dict[str, float] | None]:
        """Train until the stopping rule holds, yielding what `epoch` does and keeping `state` current."""
        now, start = self.state, time.perf_counter() - self.state.elapsed_seconds
        self.fitter.watch.restart()
        while not self._is_done():
            for record in self.epoch():
                now.elapsed_seconds = time.perf_counter() - start
                if record:
                    record["elapsed_seconds"] = now.elapsed_seconds
                    # Where validation does not choose, the latest weights are the best.
                    if self._blends or not len(self.validation_users):
                        now.best_score, now.best_epoch = now.epochs, now.epochs
                    elif self._validates(now.epochs) and (not now.best_epoch or self._merit(record) > now.best_score):
                        now.best_score, now.best_epoch = self._merit(record), now.epochs
                yield record

    def _is_done(self) -> bool:
        train, now = self.config.train, self.state
        stalled = self._validates(now.epochs) and now.epochs - now.best_epoch >= int(train.patience)
        return stalled or now.epochs >= int(train.epochs)

    def _validates(self, epoch: int) -> bool:
        train = self.config.train
        return epoch % int(train.validate_every) == 0 or epoch in (1, train.epochs)

    def epoch(self) -> Iterator[dict[str, float] | None]:
        """Finish the current epoch. Yields None wherever the workers may save or stop, and then the epoch's record."""
        now, watch = self.state, self.fitter.watch
        if now.unvalidated is None:
            now.unvalidated = yield from self._steps()
        try:
            with watch(EVALUATION):
                scores = self._validate(now.epochs + 1, self._stop_if_asked)
        except _InterruptedError:
            yield None
            with watch(EVALUATION):  # for a caller that goes on regardless
                scores = self._validate(now.epochs + 1)
        record = now.unvalidated | scores | {f"seconds/{EVALUATION}": watch.read()[EVALUATION]}
        watch.restart()
        now.epochs, now.batches, now.unvalidated = now.epochs + 1, 0, None
        yield record

    def _steps(self) -> Generator[None, None, dict[str, float]]:
        """Take the epoch's remaining steps, and return its record without the validation."""
        fitter, now, done_before = self.fitter, self.state, self.state.batches
        fitter.bytes_sent = 0
        for part in fitter.epoch(now.epochs + 1, now.batches):
            now.batches += 1
            if self._sync.due_after_step() and part < 1:
                fitter.metrics(reset=False)
                self.link.report(Advanced(now.epochs + 1, part))
                yield None
        steps = now.batches - done_before
        record = {"epoch": now.epochs + 1, **fitter.metrics(reset=True)}
        self._require_finite_weights()
        return record | self._costs(self._users * steps / now.batches, steps)

    def _stop_if_asked(self, part: float) -> None:
        if part < 1 and self._validation_sync.due_after_step():
            self.link.report(Advanced(self.state.epochs + 1, part, "validating"))
            if self._validation_sync.agree(False, self.link.stop_signal()).stop_signal:
                raise _InterruptedError

    def _save_epoch(self, record: dict[str, float], run: RunFolder, checkpointer: Checkpointer) -> None:
        now = self.state
        with self.fitter.watch(SAVING):
            checkpointer.require_lock()
            self.group.run_on_leader(partial(run.append_metrics, record))
            if now.best_epoch == now.epochs:
                checkpointer.keep_best(now.epochs)
        self.link.report(EpochEnded(record, now.best_epoch))

    def _require_finite_weights(self) -> None:
        """A finite loss says nothing of the update that followed it. Squares overflow when scores could."""
        weights = self.model.state_dict().values()
        size = torch.stack([tensor.norm() for tensor in weights if tensor.is_floating_point()]).norm()
        if not math.isfinite(self.group.all_reduce(size)):
            raise DivergedError(f"a weight overflowed by step {self.fitter.steps}")

    def _validate(self, epoch: int, after_round: Callable[[float], None] = lambda part: None) -> dict[str, float]:
        if self._blends and epoch == self.config.train.epochs and len(self._blend_users()):
            return self.fit_blend()
        score = partial(self._score, self.loader, after_round)
        if not len(self.validation_users) or not self._validates(epoch):
            return {}
        settings = self.model.tuned_settings() if isinstance(self.model, TunesOnValidation) else []
        scores, chosen, before = score(), {}, [float(setting.value) for setting in settings]
        apart = int(self.config.train.validate_every)
        tunings, epochs_since = divmod(epoch, apart * math.ceil(EPOCHS_BETWEEN_TUNINGS / apart))
        try:
            for (name, value, values, every), start in zip(settings, before, strict=True):
                place = first = values.index(min(values, key=lambda each: abs(each - start)))
                for step in (1, -1) if not epochs_since and (tunings - 1) % every == 0 else ():
                    while (place - first) * step >= 0 and place + step in range(len(values)):
                        value.fill_(values[place + step])
                        if self._tuning_merit(tried := score()) <= self._tuning_merit(scores):
                            break
                        scores, place = tried, place + step
                value.fill_(values[place])
                chosen[f"{SOLVE}/{name}"] = values[place]
        except BaseException:
            for setting, start in zip(settings, before, strict=True):
                setting.value.fill_(start)  # which a checkpoint must have, if this is interrupted
            raise
        return scores | chosen

    def _score(self, loader: BatchLoader, after_round: Callable[[float], None] = lambda part: None) -> dict[str, float]:
        model, users, group, missed = (
            self.model,
            self.validation_users,
            self.group,
            self.store.unreachable_in(VALIDATION),
        )
        repeats = model.validates_with_repeats
        tally = tally_lists(model, loader, users, VALIDATION, group, missed, repeats=repeats, after_round=after_round)
        return {f"validation/{name}": value for name, value in tally.means(len(users), group).items()}

    def _merit(self, record: dict[str, float]) -> float:
        metric = self.config.train.metric
        return signed(metric, record[f"validation/{metric}"])

    def _tuning_merit(self, scores: dict[str, float]) -> float:
        """On a sample of the users, one cut-off has too few hits to choose by, so the longer ones count too."""
        name, _, cutoff = self.config.train.metric.partition("@")
        if not cutoff or len(self.validation_users) < int(self.config.train.validation_users):
            return self._merit(scores)
        return sum(scores[f"validation/{name}@{k}"] for k in CUTOFFS if k >= int(cutoff))

    def _costs(self, users: float, steps: int) -> dict[str, float]:
        watch, phases = self.fitter.watch, self.fitter.activities
        seconds = dict.fromkeys(("data", *phases, COMMUNICATION, EVALUATION, SAVING), 0.0) | watch.read()
        mine = sum(seconds[phase] for phase in phases), memory.peak(self.group.device)
        busy, peaks = self.group.all_gather(torch.tensor(mine, dtype=torch.float64, device=self.group.device)).T.cpu()
        return {
            "users_per_second": users / (sum(seconds.values()) - seconds[EVALUATION] - seconds[SAVING]),
            **{f"seconds/{activity}": value for activity, value in seconds.items()},
            "workers/count": self.group.size,
            "workers/bytes_reduced_per_step": self.fitter.bytes_sent / steps,
            "workers/peak_memory_gib": float(peaks.max()) / memory.GIB,
            "workers/slowest": int(busy.argmax()),
            "workers/slowest_over_mean": float(busy.max() / busy.mean()),
        }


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
            "prepare a smaller catalogue with --min-item, or use more workers with parallel.layout=items."
        ) from error
