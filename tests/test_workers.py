"""The number of workers changes the time, never the answer."""

import time
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

import dist_iova
from dist_iova import models
from dist_iova.data.matrix import TRAIN
from dist_iova.evaluation import ranking
from dist_iova.inference.serve import write_lists
from dist_iova.runs.folder import RunFolder
from dist_iova.training.loop import Trainer
from dist_iova.training.phase import PhaseRunner
from helpers import ALONE, SMALL, distance, on_ranks

TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}  # as docs/workers.md states
CASES = {
    "iova": SMALL,
    "mult-vae": SMALL | {"model.name": "mult-vae", "model.decoder_layers": [24], "model.warmup_epochs": 2},
    "sgd-alternating": SMALL
    | {"model.optimizer.name": "sgd", "model.optimizer.learning_rate": 0.05, "model.autoencoder_steps": 3},
    "sampled": SMALL | {"train.head": "sampled", "train.negatives": 30},
    "sampled-mult-vae": SMALL | {"model.name": "mult-vae", "train.head": "sampled", "train.negatives": 30},
    "bf16": SMALL | {"train.precision": "bf16"},
    "streamed": SMALL | {"train.stream": True},
}


def _trainer(settings, store, group, report=lambda event: None):
    return Trainer(models.configure(settings), store, group, report)


def _reductions(store, group):
    """The sizes of what is all-reduced during each phase of one step, and the size of each phase's network."""
    trainer = _trainer(SMALL | {"model.discriminator_steps": 3}, store, group)
    steps, all_reduce, backward = [], dist.all_reduce, PhaseRunner.backward

    def noting_phase(runner, *arguments):
        steps.append((runner.phase.name, []))
        backward(runner, *arguments)

    def counting(tensor):
        steps[-1][1].append(tensor.numel())
        all_reduce(tensor)

    with patch.object(PhaseRunner, "backward", noting_phase), patch.object(dist, "all_reduce", counting):
        for block in trainer.feed.blocks([torch.arange(50).numpy()] * 3):
            steps.clear()
            trainer.stepper.step(block.rows(TRAIN))
    sizes = {
        runner.phase.name: (
            sum(map(torch.numel, runner.parameters)),
            sum(table.padded.numel() for table in runner.tables),
        )
        for runner in trainer.stepper.runners
    }
    return steps, sizes


def _early_stop_with_slow_saves(store, group, out):
    save, epochs = RunFolder.save_weights, []

    def slow_save(*arguments):
        time.sleep(0.3)
        save(*arguments)

    settings = SMALL | {"train.epochs": 500, "train.patience": 2, "model.optimizer.learning_rate": 0.05}
    with patch.object(RunFolder, "save_weights", slow_save):
        _trainer(settings, store, group, epochs.append).fit(out)
    return max(event.record["epoch"] for event in epochs if hasattr(event, "record"))


def _everything(group, store, run, few, folder):
    results = {
        "reductions": _reductions(store, group),
        "stopped": _early_stop_with_slow_saves(store, group, folder / "stop"),
    }
    for name, settings in CASES.items():
        trainer = _trainer(settings, store, group)
        records = [trainer.run_epoch(epoch) for epoch in (1, 2, 3)]
        results[name] = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}, records
    with patch.dict(ranking._USERS_AT_ONCE, cpu=64):
        results["metrics"] = ranking.score_test_split(run.load_model(group.device), store, group)
        write_lists(run, store, folder / "lists.parquet", 7, group)
    with patch.dict(ranking._USERS_AT_ONCE, cpu=1):
        results["few"] = [ranking.score_test_split(_trainer(SMALL, each, group).model, each, group) for each in few]
    return results


@pytest.fixture(scope="module")
def outcomes(store, run, tmp_path_factory):
    from dist_iova.data.synthetic import planted_tastes

    few = [
        dist_iova.prepare(planted_tastes(users, 40, users * 20, 2), tmp_path_factory.mktemp("few")) for users in (7, 2)
    ]
    folders = {size: tmp_path_factory.mktemp("ranks") for size in (1, 2, 3)}
    results = {size: on_ranks(size, folders[size], _everything, store, run, few, folders[size]) for size in (2, 3)}
    return {1: [_everything(ALONE, store, run, few, folders[1])], **results, "folders": folders}


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_same_weights_and_metrics(outcomes, case, workers):
    tolerance = TOLERANCE[CASES[case].get("train.precision", "fp32")]
    (wanted, wanted_records), (found, records) = outcomes[1][0][case], outcomes[workers][0][case]
    assert distance(found, wanted) < tolerance
    for record, reference in zip(records, wanted_records, strict=True):
        for name in (name for name in reference if "second" not in name):
            assert record[name] == pytest.approx(reference[name], rel=tolerance, abs=10 * tolerance), name
    for other in outcomes[workers][1:]:
        assert distance(other[case][0], found) == 0


def test_the_tolerance_is_far_below_what_other_noise_would_do(outcomes, store):
    trainer = _trainer(SMALL, store, ALONE)
    trainer.stepper._seed += 1
    for epoch in (1, 2, 3):
        trainer.run_epoch(epoch)
    assert distance(trainer.model.state_dict(), outcomes[1][0]["iova"][0]) > 5 * TOLERANCE["bf16"]


@pytest.mark.parametrize("workers", [2, 3])
def test_each_phase_reduces_its_own_gradients_once(outcomes, workers):
    for result in outcomes[workers]:
        steps, sizes = result["reductions"]
        assert sizes["discriminator"][1] == 0
        assert steps == [("autoencoder", list(sizes["autoencoder"]))] + 3 * [
            ("discriminator", [sizes["discriminator"][0]])
        ]


def test_one_worker_reduces_nothing(outcomes):
    assert [reduced for _, reduced in outcomes[1][0]["reductions"][0]] == [[]] * 4


@pytest.mark.parametrize("workers", [2, 3])
def test_sharded_evaluation_counts_each_user_once(outcomes, workers):
    alone, sharded = outcomes[1][0], outcomes[workers][0]
    assert [metrics["users"] for metrics in sharded["few"]] == [7, 2]
    for found, wanted in zip([sharded["metrics"], *sharded["few"]], [alone["metrics"], *alone["few"]], strict=True):
        assert found == pytest.approx(wanted, abs=1e-12)


@pytest.mark.parametrize("workers", [2, 3])
def test_sharded_lists_are_the_same_file(outcomes, workers):
    found, wanted = (pq.read_table(outcomes["folders"][size] / "lists.parquet").to_pydict() for size in (workers, 1))
    assert found.pop("score") == pytest.approx(wanted.pop("score"), abs=1e-5)
    assert found == wanted


def test_all_workers_stop_early_at_the_same_epoch(outcomes):
    (epoch,) = {result["stopped"] for size in (1, 2, 3) for result in outcomes[size]}
    assert epoch < 500
