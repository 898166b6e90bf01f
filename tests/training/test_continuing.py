"""Warm starts and refits."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import dist_iova
from dist_iova import InputError
from dist_iova.parallel.link import Link
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.notes import CheckpointNotes
from dist_iova.runs.snapshot import Snapshot, Tensors
from dist_iova.store.matrix import EVERYTHING, TEST, TRAIN, VALIDATION, Parts
from dist_iova.training.request import TrainingRequest
from dist_iova.training.transfer.weights import transfer_weights
from helpers import ALONE, course, distance, events, on_ranks, trainer_for, weights_of

QUICK = {"model.latent": 8, "train.epochs": 2, "train.batch_size": 50, "train.device": "cpu"}


def day(number):
    """Each day retires the lowest user and item, which shifts every index, and brings new ones and more events."""
    entries = planted_tastes(220, 150, 6000, tastes=5).tocoo()
    born = np.random.default_rng(0).integers(-20, 4, entries.nnz)
    live = (born <= number) & (entries.row >= number) & (entries.col >= number)
    live &= (entries.row < 200 + 5 * number) & (entries.col < 135 + 5 * number)
    return pa.table({"user": entries.row[live], "item": entries.col[live], "rating": 1 + entries.col[live] % 5})


def train(store, out, settings=QUICK, **options):
    return dist_iova.train(
        store, out, settings=settings, quiet=True, **{"refit": None if options.get("resume") else False} | options
    )


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Split apart from each other, so that each holds out what the day before trained on."""
    return [dist_iova.prepare(day(number), tmp_path_factory.mktemp("day"), seed=number) for number in range(3)]


@pytest.fixture(scope="module")
def yesterday(days, tmp_path_factory):
    return train(days[0], tmp_path_factory.mktemp("yesterday"), refit=True)


def test_weights_and_moments_follow_their_ids(days, tmp_path):
    settings = {"model.name": "cdae", "model.width": 4, "train.epochs": 1, "train.device": "cpu"}
    run = train(days[0], tmp_path, settings)
    trainer = trainer_for(settings | {"model.optimizer.learning_rate": 0.5}, days[1])
    start = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    transfer_weights(run, trainer.model, trainer.fitter, days[1])
    narrow, wide = trainer.fitter.optimizer_state()
    now = Tensors.of(trainer.model).narrow | Tensors.of(trainer.model).wide | narrow | wide
    checkpoint = Snapshot.open(Snapshot.complete_in(run.path / "checkpoints")[-1], CheckpointNotes)
    before = {name: tensor for name, _, tensor in checkpoint.chunks(now, range(150))}
    for table, role in (("bag.weight", "item"), ("head.bias", "item"), ("users", "user")):
        old, new = (getattr(store, f"{role}_ids").to_pylist() for store in days[:2])
        assert set(old) - set(new) and set(new) - set(old)
        for name in (f"{table}.values", f"optimizer/autoencoder/{table}/second_moment"):
            fresh = start.get(name, torch.zeros_like(now[name]))
            wanted = [before[name][old.index(id)] if id in old else fresh[row] for row, id in enumerate(new)]
            assert torch.equal(now[name], torch.stack(wanted))
    assert torch.equal(now["bag.bias"], before["bag.bias"])
    schedule = "optimizer/autoencoder/schedule"
    assert now[schedule].tolist() == [0.5, *before[schedule][1:].tolist()]


def test_no_event_that_any_earlier_night_trained_on_is_ever_held_out(days, yesterday, tmp_path):
    seen, run = events(days[0], TRAIN), yesterday
    for number in (1, 2):
        store, run = days[number], train(days[number], tmp_path / str(number), warm_start=run)
        view = run.as_trained(store)
        assert events(view, EVERYTHING) == events(store, EVERYTHING)
        for part in (VALIDATION, TEST):
            assert events(store, part) & seen
            assert events(view, part) == events(store, part) - seen
        metrics = dist_iova.evaluate(run)
        assert metrics["clean"] is True
        assert metrics["test_events_seen_before"] == len(events(store, TEST) & seen)
        assert metrics["users"] == len({user for user, _ in events(view, TEST)})
        seen |= events(view, TRAIN)


def test_events_that_leave_the_log_and_come_back_are_not_held_out(days, yesterday, tmp_path):
    store, run = days[0], yesterday
    for number, log in enumerate((day(0)[500:], day(0)[400:], day(0))):
        store = dist_iova.prepare(log, tmp_path / f"data{number}", continues=store)
        run = train(store, tmp_path / str(number), warm_start=run)
    trained, held_out = events(days[0], TRAIN), Parts(1, 3)
    assert events(store, held_out) & trained
    assert not events(run.as_trained(store), held_out) & trained


def test_restarted_workers_keep_a_warm_starts_short_schedule(yesterday, tmp_path):
    store = dist_iova.prepare(day(1), tmp_path / "data", split="none")
    job = TrainingRequest(store, tmp_path / "run", {"train.device": "cpu"}, warm_start=yesterday.path).resolve()
    kept = []
    for _ in range(2):
        job.run(ALONE, Link())
        kept.append(weights_of(tmp_path / "run"))
        assert len(RunFolder.open(tmp_path / "run").metrics()) == 12
    assert distance(*kept) == 0


def test_a_refit_spares_a_folder_of_the_users_and_outlives_the_run_that_it_started_from(days, yesterday, tmp_path):
    run = train(days[1], tmp_path / "run", warm_start=shutil.copytree(yesterday, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    notes = run.path / "refit/notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        train(days[1], run, resume=True, refit=True)
    notes.unlink()
    assert train(days[1], run, resume=True, refit=True).served.path == run.path / "refit"


def test_without_the_earlier_store_nothing_is_chosen_by_validation_and_no_score_is_clean(days, tmp_path, caplog):
    gone = shutil.copytree(days[0], tmp_path / "gone")
    run = train(gone, tmp_path / "0")
    shutil.rmtree(gone)
    for number in (1, 2):
        run = train(days[number], tmp_path / str(number), {"train.device": "cpu"}, warm_start=run)
        assert not any(key.startswith("validation/") for key in run.metrics()[0])
        assert len(run.metrics()) == 12  # a fifth of a fresh run's
        assert dist_iova.evaluate(run)["clean"] is False
    assert "not clean" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"), [({"model.latent": 9}, "change the model's shape"), ({"model.name": "ease"}, "holds")]
)
def test_a_warm_start_of_another_shape_is_refused_and_leaves_nothing(settings, message, days, yesterday, tmp_path):
    with pytest.raises(InputError, match=message):
        train(days[1], tmp_path / "run", settings, warm_start=yesterday)
    assert not (tmp_path / "run").exists()


def test_a_warm_start_with_no_item_in_common_is_refused(yesterday, tmp_path):
    store = dist_iova.prepare(pa.table({"user": ["a"], "item": ["b"]}), tmp_path / "data", split="none")
    with pytest.raises(InputError, match="No item of"):
        train(store, tmp_path / "run", warm_start=yesterday)


def _continue(group, store, out, warm):
    for layout in ("users", "items"):
        request = TrainingRequest(store, out / layout, QUICK | {"parallel.layout": layout}, warm_start=warm, refit=True)
        request.resolve().run(group, Link())


def test_a_warm_start_and_its_refit_are_the_same_resumed_and_on_several_workers(days, yesterday, tmp_path):
    whole = train(days[1], tmp_path / "whole", warm_start=yesterday, refit=True)
    train(days[1], tmp_path / "resumed", QUICK | {"train.epochs": 1}, warm_start=yesterday, refit=True)
    resumed = train(days[1], tmp_path / "resumed", resume=True)
    assert course(resumed) == course(whole)
    assert distance(weights_of(resumed.served), weights_of(whole.served)) == 0
    on_ranks(2, tmp_path, _continue, days[1], tmp_path, yesterday.path)
    for run in map(RunFolder.open, (tmp_path / "users", tmp_path / "items")):
        assert run.served.execution.workers == 2
        assert distance(weights_of(run.served), weights_of(whole.served)) < 1e-3


def test_a_refit_goes_on_from_the_best_weights_on_the_whole_input_with_what_validation_chose(days, yesterday, tmp_path):
    share = yesterday.metrics()[yesterday.best_epoch - 1]["solve/share"]
    everything = dist_iova.prepare(day(0), tmp_path / "data", split="none")
    chosen = {"train.epochs": 1, "model": yesterday.config.model.model_dump() | {"share": share}}
    direct = train(everything, tmp_path / "run", QUICK | chosen, warm_start=yesterday)
    assert distance(weights_of(yesterday.served), weights_of(direct)) == 0
    lists = [dist_iova.load(run).recommend([[5, 10]], 5) for run in (yesterday, direct)]
    assert lists[0] == lists[1]
    assert dist_iova.evaluate(yesterday) == dist_iova.evaluate(train(days[0], tmp_path / "plain"))
    with pytest.raises(InputError, match="have seen every test event"):
        dist_iova.evaluate(yesterday.served)


def test_a_refit_takes_a_solved_models_choice_and_never_a_test_file(tmp_path):
    store = dist_iova.prepare(day(0), tmp_path / "data", test=day(3))
    run = train(store, tmp_path / "run", {"model.name": "ease"}, refit=True)
    assert run.served.config.model.penalty == run.metrics()[run.best_epoch - 1]["solve/penalty"]
    view = run.served.as_trained(store)
    assert (events(view, TRAIN), events(view, TEST)) == (events(store, Parts(0, 2)), events(store, TEST))
