import pickle
import shutil

import numpy as np
import pytest
import torch

import dist_iova
from dist_iova import models
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.store import loader
from dist_iova.store.matrix import EVERYTHING
from dist_iova.training import checkpointer
from dist_iova.training.loop import Trainer
from dist_iova.training.planning.memory import Planner
from dist_iova.training.planning.resolve import resolve_for_data
from helpers import CPU, SMALL, distance, run_epoch, trainer_for, weights_of


def test_each_epoch_logs_losses_health_metrics_and_times(run):
    records = run.metrics()
    assert [record["epoch"] for record in records] == [1, 2, 3]
    last = records[-1]
    assert last["autoencoder/loss"] == pytest.approx(
        last["autoencoder/reconstruction"]
        + run.config.model.beta * (last["autoencoder/kl0"] - last["autoencoder/mean_t"])
    )
    assert 0 < last["discriminator/accuracy"] < 1
    assert 0 < last["validation/ndcg@10"] < last["validation/recall@100"] <= 1
    seconds = {name.removeprefix("seconds/"): value for name, value in last.items() if name.startswith("seconds/")}
    assert list(seconds) == ["data", "autoencoder", "discriminator", "communication", "evaluation", "saving"]
    assert [value > 0 for value in seconds.values()] == [True, True, True, False, True, True]
    assert last["users_per_second"] > 601 / sum(seconds.values())


@pytest.mark.parametrize("copy_limit", [0, checkpointer.COPY_LIMIT_BYTES])
def test_early_stopping_keeps_the_best_epochs_weights(store, tmp_path, copy_limit, monkeypatch):
    monkeypatch.setattr(checkpointer, "COPY_LIMIT_BYTES", copy_limit)
    settings = SMALL | {"train.epochs": 500, "train.patience": 3, "model.optimizer.learning_rate": 0.02}
    run = dist_iova.train(store, tmp_path / "stopped", settings=settings, quiet=True)
    scores = [record["validation/ndcg@10"] for record in run.metrics()]
    assert 1 < run.best_epoch == np.argmax(scores) + 1 == len(scores) - 3
    shorter = dist_iova.train(
        store, tmp_path / "short", settings=settings | {"train.epochs": run.best_epoch}, quiet=True
    )
    assert distance(weights_of(run), weights_of(shorter)) == 0


def test_without_a_split_it_trains_a_fixed_number_of_epochs_on_everything(tmp_path):
    store = dist_iova.prepare(planted_tastes(40, 30, 300), tmp_path / "data", split="none")
    run = dist_iova.train(store, tmp_path / "run", model="mult-vae", settings={"model.latent": 4}, quiet=True)
    assert store.summary.train == store.summary.interactions
    assert run.best_epoch == len(run.metrics()) == run.config.train.epochs
    with pytest.raises(dist_iova.InputError, match="no test events"):
        dist_iova.evaluate(run)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.optimizer.name": "sgd", "model.optimizer.learning_rate": 1e20}, "diverged: autoencoder/loss"),
        ({"model.optimizer.learning_rate": 1e30, "train.batch_size": 601}, "diverged: a weight"),
        ({"model.latent": 10**13}, "out of memory"),
    ],
)
def test_a_run_that_fails_at_once_leaves_nothing(store, settings, message, tmp_path, monkeypatch):
    monkeypatch.setattr("dist_iova.parallel.memory.capacity", lambda *arguments: 2**80)
    settings = SMALL | settings
    with pytest.raises(dist_iova.DistIovaError, match=message):
        dist_iova.train(store, tmp_path / "run", settings=settings, quiet=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failure", [dist_iova.DistIovaError, KeyboardInterrupt])
def test_a_run_that_fails_later_keeps_its_earlier_best(store, run, tmp_path, failure, monkeypatch):
    epoch = Trainer.epoch

    def failing_in_the_fourth(trainer):
        if trainer.state.epochs == 3 and failure is KeyboardInterrupt:
            raise failure
        if trainer.state.epochs == 3:
            trainer.model.autoencoder.head.weight.values[5] = torch.nan
        return epoch(trainer)

    monkeypatch.setattr(Trainer, "epoch", failing_in_the_fourth)
    with pytest.raises(failure):
        dist_iova.train(store, tmp_path / "run", settings=SMALL | {"train.epochs": 9}, quiet=True)
    assert distance(weights_of(tmp_path / "run"), weights_of(run)) == 0
    assert len(RunFolder.open(tmp_path / "run").metrics()) == 3
    with pytest.raises(dist_iova.InputError, match="did not finish"):
        dist_iova.evaluate(tmp_path / "run")
    assert dist_iova.evaluate(tmp_path / "run", unfinished=True) == dist_iova.evaluate(run)
    warm = {"warm_start": tmp_path / "run", "settings": {"train.epochs": 1}, "quiet": True}
    with pytest.raises(dist_iova.InputError, match="did not finish"):
        dist_iova.train(store, tmp_path / "next", **warm)
    assert dist_iova.train(store, tmp_path / "next", unfinished=True, **warm).finished


def test_training_in_memory_is_the_same_loop_and_can_be_stopped(store, run):
    seen = []
    assert trainer_for(SMALL, store).fit_in_memory(seen.append)
    assert [event.record["validation/ndcg@10"] for event in seen] == [
        row["validation/ndcg@10"] for row in run.metrics()
    ]
    assert seen[-1].best_epoch == run.best_epoch
    trainer = trainer_for(SMALL, store)
    assert not trainer.fit_in_memory(lambda event: event.record["epoch"] == 2)
    assert trainer.state.epochs == 2


def test_streamed_batches_are_the_resident_ones(store, monkeypatch):
    monkeypatch.setattr(loader, "WINDOW_ENTRIES", 900)
    batches = np.split(np.random.default_rng(0).permutation(601), [1, 30, 30, 200, 220, 240, 600])

    def read(stream):
        blocks = loader.BatchLoader(store.matrix, CPU, stream).blocks(batches)
        return [(b.users.tolist(), b.bounds.diff().tolist(), b.rows(EVERYTHING).entries()[1].tolist()) for b in blocks]

    assert read(stream=True) == read(stream=False)


def test_workers_map_the_store_and_are_sent_only_its_path(store):
    assert isinstance(store.matrix.indices.base, np.memmap)
    assert (
        next(loader.BatchLoader(store.matrix, CPU).blocks([np.arange(3)])).items.data_ptr()
        == store.matrix.indices.ctypes.data
    )
    assert len(pickle.dumps(store)) < 1500


def test_evaluate_follows_a_moved_store_and_refuses_another(store, tmp_path):
    data = shutil.copytree(store.path, tmp_path / "data")
    run = dist_iova.train(data, tmp_path / "run", settings=SMALL, quiet=True)
    wanted, moved = dist_iova.evaluate(run), data.rename(tmp_path / "moved")
    with pytest.raises(dist_iova.InputError, match="is gone"):
        dist_iova.evaluate(run)
    assert dist_iova.evaluate(run, data=moved) == wanted
    dist_iova.prepare(planted_tastes(601, 203, 12_000, tastes=7), data, seed=1)
    with pytest.raises(dist_iova.InputError, match="is not the data that"):
        dist_iova.evaluate(run)


@pytest.mark.parametrize("factor", [lambda batch: 0.5, lambda batch: 1 - batch.epochs.float() / 2, None])
@pytest.mark.parametrize("name", ["mult-dae", "recvae"])  # the second trains a head alone
def test_a_heads_loss_that_is_scaled_or_dropped_is_refused(name, factor, store, monkeypatch):
    kind = models.find(name)
    usual = kind.reconstruction

    def scaled(model, batch, activations):
        loss = usual(model, batch, activations)["loss"]
        return {"loss": loss * factor(batch) if factor else loss.detach()}

    monkeypatch.setattr(kind, "reconstruction", scaled)
    narrow = {"model.width": 8, "model.latent": 4} if name == "recvae" else {}
    with pytest.raises(dist_iova.InputError, match="scales the loss of `head`"):
        run_epoch(trainer_for({"model.name": name, "train.device": "cpu"} | narrow, store))


def test_validation_scores_fewer_users_as_the_catalogue_grows(store):
    def users(items):
        summary = store.summary.model_copy(update={"items": items})
        return resolve_for_data(models.configure({}), summary).train.validation_users

    assert [users(items) for items in (40_000, 340_000, 10**7)] == [20_000, 3158, 2000]


def test_the_item_item_fit_is_charged_to_the_device_that_runs_it(store, monkeypatch):
    def needs(device):
        config = resolve_for_data(
            models.configure({"train.device": device, "model.ease_weights": 0, "model.neighbours": 64}), store.summary
        )
        return Planner(config, store.summary).training_bytes("users", 1)

    before = needs("cpu"), needs("cuda")
    monkeypatch.setattr("dist_iova.models.neighbourhood.regression.GRAM_VALUES_AT_ONCE", 0)
    assert (before[0] - needs("cpu"), before[1] - needs("cuda")) == (4 * 203 * 64**2,) * 2
