import copy
import math
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dist_iova
from dist_iova import models
from dist_iova.ops.batch import Batch
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.ops.plain import PlainOps
from dist_iova.ops.select import open_catalogue
from dist_iova.store.manifest import StoreSummary
from dist_iova.store.matrix import TRAIN
from dist_iova.training.phase import PhaseRunner
from helpers import ALONE, SMALL, distance, rows_of, run_epoch, trainer_for, weights_of

SUMMARY = StoreSummary(
    users=9, items=70, interactions=99, train=99, validation=0, test=0, training_users=9, training_ratings=0
)
both_models = pytest.mark.parametrize("name", ["iova", "mult-vae"])


def build(settings, items=70, precision="fp32"):
    model = models.build(
        models.configure(settings),
        open_catalogue(SUMMARY.model_copy(update={"items": items}), "numba", precision, ALONE),
    )
    model.initialise(0, torch.full((items,), 0.1))
    return model


def batch_of(rows, model):
    return Batch(rows, rows, rows.size, torch.tensor(1e3), torch.tensor(0), 0, model.catalogue.ops)


def fit_discriminator(mean):
    """Train T on posteriors that are all N(mean, I). Returns it with its last metrics."""
    model = build({"model.latent": len(mean), "model.discriminator_layers": [64, 64]})
    runner = PhaseRunner(model.phases()[1], model.catalogue, ALONE, graphed=False, sparse=False)
    batch = batch_of(rows_of(*[[]] * 2048), model)
    activations = {"mean": mean.expand(2048, -1), "deviation": torch.ones(2048, len(mean))}
    for _ in range(1500):
        batch.step += 1
        runner.backward(batch, activations, 0)
        runner.update()
    return model.discriminator, model.classification(batch, activations)


def test_the_discriminator_finds_the_log_ratio_of_a_shifted_gaussian():
    mean = torch.tensor([1.0, -0.5, 0.0, 0.5])
    discriminator, metrics = fit_discriminator(mean)
    z = mean / 2 + torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
    wanted = z @ mean - mean.square().sum() / 2
    assert (discriminator(z)[:, 0] - wanted).square().mean().sqrt() < 0.06 * wanted.std()
    assert metrics["accuracy"] == pytest.approx(torch.special.ndtr(mean.norm() / 2).item(), abs=0.02)


def test_the_discriminator_is_zero_between_equal_gaussians():
    discriminator, metrics = fit_discriminator(torch.zeros(4))
    assert discriminator(torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))).abs().mean() < 0.05
    assert metrics["loss"] == pytest.approx(2 * math.log(2), abs=0.005)


@both_models
def test_one_step_matches_a_dense_float64_reference(name, store):
    rate, beta = 0.5, 0.7
    sgd = {"name": "sgd", "learning_rate": rate, "weight_decay": 0}
    settings = {"model": {"name": name, "decoder_layers": [9], "beta": beta, "warmup_epochs": 0, "optimizer": sgd}}
    trainer = trainer_for(SMALL | settings, store)
    before = {key: value.double().requires_grad_() for key, value in copy.deepcopy(trainer.model.state_dict()).items()}
    rows = next(trainer.loader.blocks([np.arange(10, 40)])).rows(TRAIN)
    trainer.fitter.step(rows)

    def affine(inputs, layer):
        return inputs @ before[f"{layer}.weight"].T + before[f"{layer}.bias"]

    def stream(purpose):
        return Stream.named(0, f"autoencoder/0/{purpose}", torch.tensor(0))

    identity, plain = torch.eye(store.matrix.items, dtype=torch.float64), PlainOps()
    x = (plain.bag(identity, rows, Dropout(0.0, stream(""))) > 0).double()
    rho = trainer.config.model.dropout
    corrupted = F.normalize(x) * (plain.bag(identity, rows, Dropout(rho, stream("dropout"))) > 0) / (1 - rho)
    hidden = (corrupted @ before["autoencoder.bag.weight.values"] + before["autoencoder.bag.bias"]).tanh()
    mean, log_variance = affine(hidden, "autoencoder.encoder.1").chunk(2, 1)
    z = mean + (log_variance / 2).exp() * torch.special.ndtri(
        (plain.uniform(stream("z"), rows.users, 12).double() + 1) / 2
    )
    logits = affine(z, "autoencoder.decoder.0").tanh() @ before["autoencoder.head.weight.values"].T
    logits = logits + before["autoencoder.head.bias.values"]
    kl = 0.5 * (log_variance.exp() + mean**2 - 1 - log_variance).sum()
    if name == "iova":
        t = affine(affine(affine(z, "discriminator.0").tanh(), "discriminator.2").tanh(), "discriminator.4").sum()
        loss = (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + beta * (kl - t)) / 30
    else:
        loss = (-(logits.log_softmax(1) * x).sum() + beta * kl) / 30
    loss.backward()

    assert trainer.fitter.metrics(reset=True)["autoencoder/loss"] == pytest.approx(loss.item(), rel=1e-5)
    keys, after = [key for key in before if key.startswith("autoencoder")], trainer.model.state_dict()
    gradients = {key: (before[key].detach() - after[key]) / rate for key in keys}
    assert distance(gradients, {key: before[key].grad for key in keys}) < 1e-4


def test_phases_alternate_as_set_and_move_only_their_own_weights(store):
    settings = SMALL | {"model.autoencoder_steps": 2, "model.discriminator_steps": 5}
    trainer = trainer_for(settings, store)
    order, backward, update, before = [], PhaseRunner.backward, PhaseRunner.update, {}

    def remembering(runner, *arguments):
        before.update(copy.deepcopy(trainer.model.state_dict()))
        backward(runner, *arguments)

    def comparing(runner):
        update(runner)
        moved = {key for key, value in trainer.model.state_dict().items() if not torch.equal(value, before[key])}
        assert {key.partition(".")[0] for key in moved} == {runner.phase.name}
        order.append(runner.phase.name[0])

    with patch.multiple(PhaseRunner, backward=remembering, update=comparing):
        run_epoch(trainer)
    assert "".join(order) == "aaddddd" * 6 + "a"


def test_the_kl_weight_warms_up_by_epoch():
    model = build(SMALL | {"model.name": "mult-vae", "model.beta": 0.2, "model.warmup_epochs": 8})
    batch = batch_of(rows_of([1, 2], [3]), model)
    for epochs, weight in ((0, 0), (2, 0.05), (50, 0.2)):
        batch.epochs = torch.tensor(epochs)
        metrics = {key: value.item() for key, value in model.evidence_bound(batch, {}).items()}
        assert metrics["loss"] - metrics["reconstruction"] == pytest.approx(weight * metrics["kl0"], abs=1e-5)


@both_models
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_empty_row_and_a_huge_variance_give_a_finite_loss(name, precision):
    model = build(SMALL | {"model.name": name}, precision=precision)
    table = model.autoencoder.head.weight
    table.rounded = table.padded.bfloat16() if table.rounds else None  # as training does
    model.autoencoder.encoder[-1].bias.data[12:] = 200
    assert model.evidence_bound(batch_of(rows_of([], [3]), model), {})["loss"].isfinite()


@both_models
def test_defaults_recover_planted_tastes(name, store, tmp_path):
    run = dist_iova.train(store, tmp_path, model=name, refit=False, quiet=True)
    histories = {taste: list(range(taste, 50, 7))[::2] for taste in range(7)}
    rows = dist_iova.load(run).recommend(histories, k=10).to_pylist()
    assert Counter(row["item"] % 7 == row["user"] for row in rows)[True] >= 56  # of 70; chance gives 10


@both_models
def test_the_seed_decides_the_run_and_the_fast_path_matches_the_plain_one(name, store, tmp_path):
    def train(label, **changes):
        settings = SMALL | {f"train.{key}": value for key, value in changes.items()}
        return weights_of(
            dist_iova.train(store, tmp_path / label, model=name, settings=settings, refit=False, quiet=True)
        )

    first = train("first")
    assert distance(train("again"), first) == 0
    assert distance(train("plain", kernels="plain"), first) < 1e-4
    assert 0 < distance(train("bf16", precision="bf16"), first) < 5e-2
    assert distance(train("other", seed=1), first) > 0.5
