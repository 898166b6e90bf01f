"""A resumed run is the uninterrupted run."""

import errno
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

import dist_iova
from dist_iova.evaluation import ranking
from dist_iova.runs import snapshot
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.notes import CheckpointNotes
from dist_iova.training import sync
from dist_iova.training.events import Advanced
from dist_iova.training.stepper import Stepper
from helpers import SMALL, as_words, course, distance, isolated, loopback_only, on_ranks, trainer_for, weights_of

STEPS_AN_EPOCH = 13
FOUR = SMALL | {"train.epochs": 4, "model.warmup_epochs": 3, "model.autoencoder_steps": 2}
CASES = {
    "iova": FOUR,
    "sampled": FOUR | {"train.head": "sampled", "train.negatives": 30},
    "bf16-sgd": FOUR | {"train.precision": "bf16", "model.optimizer.name": "sgd"},
    "stops-early": SMALL | {"train.epochs": 99, "train.patience": 2, "model.optimizer.learning_rate": 0.05},
}


def train(store, out, settings=None, resume=True):
    return dist_iova.train(store, out, settings=settings, resume=resume, refit=False, quiet=True)


def checkpoints(out):
    return sorted((out / "checkpoints").iterdir())


def assert_same_run(found, wanted, tolerance=0.0):
    assert RunFolder.open(found).finished
    assert distance(weights_of(found), weights_of(wanted)) <= tolerance
    for record, reference in zip(course(found), course(wanted), strict=True):
        assert record == pytest.approx(reference, rel=tolerance, abs=10 * tolerance)


@pytest.fixture(scope="module")
def whole(store, tmp_path_factory):
    return train(store, tmp_path_factory.mktemp("whole"), FOUR, resume=False)


@pytest.fixture
def half(store, tmp_path):
    return Path(train(store, tmp_path / "run", FOUR | {"train.epochs": 2}))


@pytest.mark.parametrize("case", CASES)
def test_ctrl_c_saves_first_and_the_run_goes_on_bit_for_bit(store, case, tmp_path, monkeypatch):
    wanted = train(store, tmp_path / "whole", CASES[case])
    step, steps = Stepper.step, []
    stops = 5, 2 * STEPS_AN_EPOCH, len(wanted.metrics()) * STEPS_AN_EPOCH - 2

    def interrupted(stepper, *arguments):
        step(stepper, *arguments)
        steps.append(stepper.steps)
        if stepper.steps in stops:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Stepper, "step", interrupted)
    monkeypatch.setattr(sync, "SECONDS_APART", 0)
    for stop in stops:
        with pytest.raises(KeyboardInterrupt):
            train(store, tmp_path / "run", CASES[case])
        assert steps == list(range(1, stop + 1))
    assert_same_run(train(store, tmp_path / "run"), wanted)


def test_a_finished_run_stays_as_it_is_and_can_be_given_more_epochs(store, whole, half):
    before = RunFolder.open(half)
    records = before.metrics()
    assert train(store, half, {"train.batch_size": "auto"}).metrics() == records
    longer = train(store, half, {"train.epochs": 4})
    assert_same_run(longer, whole)
    assert (longer.id, longer.metrics()[:2]) == (before.id, records)
    assert longer.metrics()[2]["elapsed_seconds"] > records[1]["elapsed_seconds"]


@pytest.mark.parametrize("keep", [1, 3])
def test_only_the_newest_checkpoints_and_their_weights_are_kept(store, keep, tmp_path):
    run = train(store, tmp_path, FOUR | {"checkpoint.keep": keep, "checkpoint.every_seconds": 0})
    assert len(checkpoints(tmp_path)) == keep
    assert checkpoints(tmp_path)[-1].name == "epoch-0000004-batch-000000000"
    needed = {snapshot.Snapshot.open(path, CheckpointNotes).notes.state.best_epoch for path in checkpoints(tmp_path)}
    assert {int(path.name[6:]) for path in (tmp_path / "weights").iterdir()} == needed
    assert run.best_epoch == max(needed)


def _flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda newest, out: _flip_a_byte(newest / "part-00000.safetensors"),
    "a missing part": lambda newest, out: (newest / "part-00000.safetensors").unlink(),
    "an empty manifest": lambda newest, out: (newest / "snapshot.json").write_text(""),
    "an altered manifest": lambda newest, out: (path := newest / "snapshot.json").write_text(
        path.read_text().replace('"steps": 26', '"steps": 27')
    ),
    "no manifest": lambda newest, out: (newest / "snapshot.json").unlink(),
    "its best weights": lambda newest, out: _flip_a_byte(out / "weights/epoch-0000002/part-00000.safetensors"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(store, whole, half, damage, caplog):
    first_line = RunFolder.open(half).metrics()[0]
    DAMAGE[damage](checkpoints(half)[-1], half)
    with (half / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 3, "cut sh')
    assert_same_run(train(store, half, {"train.epochs": 4}), whole)
    assert RunFolder.open(half).metrics()[0] == first_line
    assert ("damaged checkpoint" in caplog.text) == (damage != "no manifest")


def test_with_every_checkpoint_damaged_it_refuses_rather_than_start_again(store, half):
    for checkpoint in checkpoints(half):
        _flip_a_byte(checkpoint / "part-00000.safetensors")
    with pytest.raises(dist_iova.InputError, match="no checkpoint that loads"):
        train(store, half, {"train.epochs": 4})
    assert RunFolder.open(half).best_epoch == 2


@pytest.mark.skipif(not loopback_only(), reason="needs a mount namespace, for a disk of its own")
def test_a_full_disk_loses_no_earlier_work(store, whole, half, tmp_path):
    script = """
        mount -t tmpfs -o size=$(($(du -sk "$1" | cut -f1) + 250))k none /mnt && cp -r "$1" /mnt/run
        dist-iova train "$2" --out /mnt/run --resume train.epochs=4
        echo "exit $?" >&2
        cp -r /mnt/run "$3"
    """
    message = isolated("sh", "-c", script, "-", half, store.path, tmp_path / "rescued").stderr
    assert "No space left on device" in message
    assert message.endswith("continue with --resume.\nexit 1\n")
    assert [path.name for path in checkpoints(tmp_path / "rescued")] == [path.name for path in checkpoints(half)]
    assert_same_run(train(store, tmp_path / "rescued"), whole)


def test_a_live_run_is_refused_a_killed_one_is_not_and_sigterm_saves(store, tmp_path):
    endless = SMALL | {"train.epochs": 10**6, "train.patience": 10**6}
    command = sys.executable, "-m", "dist_iova", "train", store.path, "--out", tmp_path, "--resume", *as_words(endless)
    for ending, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                next(line for line in process.stderr if line.startswith("epoch 3 "))
                with pytest.raises(dist_iova.InputError, match="being trained by another process"):
                    train(store, tmp_path)
            finally:
                process.send_signal(ending)
            assert ("Give --resume" in process.stderr.read()) == (ending == signal.SIGTERM)
        assert process.returncode == status
    assert checkpoints(tmp_path)[-1].name.startswith(f"epoch-{len(RunFolder.open(tmp_path).metrics()):07}")


def _go_on(group, store, folder, legs):
    """Trains each run until its stop, which only the last worker is told of."""
    for name, layout, stop in legs:
        trainer = trainer_for(FOUR | {"parallel.layout": layout}, store, group)

        def stop_signal(trainer=trainer, stop=stop):
            return 15 * (group.rank == group.size - 1 and trainer.fitter.steps == stop)

        trainer.link = trainer.link._replace(stop_signal=stop_signal)
        with patch.object(sync, "SECONDS_APART", 0):
            assert trainer.fit(folder / name) == (15 if stop else 0)


def _fail_to_save_on_one_worker(group, store, folder, legs):
    _go_on(group, store, folder, legs)
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        patch.object(snapshot, "save_file", side_effect=full if group.rank == 1 else snapshot.save_file),
        pytest.raises(dist_iova.DistIovaError, match="No space left"),
    ):
        trainer_for(FOUR, store, group).fit(folder / "a")


def test_a_checkpoint_loads_on_any_number_of_workers_in_either_layout(store, whole, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    on_ranks(3, tmp_path_factory.mktemp("ranks"), _go_on, store, runs, [("a", "items", 17), ("b", "users", 4)])
    shutil.copytree(runs / "a", runs / "c")
    legs = [("a", "users", 30), ("b", "items", 39), ("c", "items", None)]
    on_ranks(2, tmp_path_factory.mktemp("ranks"), _fail_to_save_on_one_worker, store, runs, legs)
    assert checkpoints(runs / "a")[-1].name == "epoch-0000002-batch-000000004"
    for name in "abc":
        assert_same_run(train(store, runs / name), whole, tolerance=1e-4)


def test_a_damaged_checkpoint_is_not_one_of_those_kept(store, half):
    first, damaged = checkpoints(half)
    _flip_a_byte(damaged / "part-00000.safetensors")
    train(store, half, {"train.epochs": 4})
    assert [path.name for path in checkpoints(half)] == [first.name, "epoch-0000004-batch-000000000"]


def test_a_users_own_files_are_never_removed_or_served(store, whole, half, tmp_path):
    shutil.copytree(half / "weights" / "epoch-0000001", half / "weights" / "keep")
    (half / "lists.partial").write_text("mine")
    assert train(store, half, {"train.epochs": 4}).best_epoch == whole.best_epoch
    assert (half / "weights" / "keep").exists()
    assert (half / "lists.partial").exists()
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "uv.lock").touch()
    with pytest.raises(dist_iova.InputError, match="already exists"):
        train(store, tmp_path / "project")


def test_workers_stop_once_their_folder_has_been_taken_over(store, tmp_path):
    (lock := tmp_path / "lock").touch()
    trainer = trainer_for(FOUR, store, report=lambda event: hasattr(event, "record") and lock.unlink())
    with pytest.raises(dist_iova.DistIovaError, match="taken over"):
        trainer.fit(tmp_path / "run", lock)
    assert not list(tmp_path.glob("run/*/epoch-*"))


def test_a_save_that_fails_after_ctrl_c_is_reported(store, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Stepper, "step", lambda *arguments: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(snapshot, "save_file", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path, FOUR)
    assert "No space left" in caplog.text


@pytest.mark.parametrize("name", ["iova-plus", "ease"])
def test_a_signal_ends_a_validation_and_the_run_goes_on_bit_for_bit(name, store, tmp_path, monkeypatch):
    monkeypatch.setitem(ranking._USERS_AT_ONCE, "cpu", 200)
    monkeypatch.setattr(sync, "SECONDS_APART", 0)
    settings = {"model.name": name, "train.epochs": 4, "train.patience": 4, "train.device": "cpu"}
    wanted = train(store, tmp_path / "whole", settings)
    # The second stop falls among the trials of iova-plus's share.
    for epoch, rounds in ((1, 1), (4, 3 if name == "iova-plus" else 2)):
        seen = []

        def report(event, epoch=epoch, seen=seen):
            if isinstance(event, Advanced) and event.stage == "validating" and event.epoch == epoch:
                seen.append(event.part)

        trainer = trainer_for(settings, store, report=report)
        trainer.link = trainer.link._replace(stop_signal=lambda seen=seen, rounds=rounds: 15 * (len(seen) >= rounds))
        assert trainer.fit(tmp_path / "run") == 15
        assert (len(seen), len(RunFolder.found_at(tmp_path / "run").metrics())) == (rounds, epoch - 1)
    assert_same_run(train(store, tmp_path / "run"), wanted)
