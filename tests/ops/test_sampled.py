import math

import pytest
import torch

import dist_iova
from dist_iova.ops import cpu, sampled
from dist_iova.ops.fast import FastOps
from dist_iova.ops.interface import Wide
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.ops.plain import PlainOps
from helpers import ALONE, SMALL, rows_of

OPS, ITEMS = FastOps(cpu), 300
ROWS = rows_of([5, 299, 0], [], [5, 17], list(range(100, 140)))
COUNTS = (1000 / torch.arange(1, ITEMS + 1)).long().roll(50)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sampled, "_TILE_ELEMENTS", {"cpu": 6 * 17})


def draw(sampler, step=0):
    return sampler.draw(torch.tensor(step), ROWS, slice(0, ROWS.size))


def head(likelihood, sample=None):
    generator = torch.Generator().manual_seed(0)
    hidden, weights, bias = (torch.randn(shape, generator=generator) / 2 for shape in ((4, 6), (ITEMS, 6), (ITEMS,)))
    d_weights, d_bias = torch.zeros_like(weights), torch.zeros_like(bias)
    arguments = hidden, Wide(weights, d_weights.__setitem__), Wide(bias, d_bias.__setitem__), ROWS
    if sample is None:
        return *PlainOps().head(*arguments, likelihood, 0.25), d_weights, d_bias
    *results, send_gradients = sampled.head(OPS, *arguments, sample, likelihood, 0.25)
    send_gradients()
    return *results, d_weights, d_bias


@pytest.mark.parametrize("likelihood", ["bernoulli", "multinomial"])
def test_with_every_item_a_negative_it_is_the_exact_head(likelihood):
    torch.testing.assert_close(head(likelihood, draw(sampled.Sampler(COUNTS, 10_000, OPS, 0, ALONE))), head(likelihood))


def test_the_bernoulli_gradient_vanishes_at_the_true_log_odds():
    """Over a whole round of turns, as the exact head's does at every step."""
    target = torch.rand(200, 12, generator=torch.Generator().manual_seed(0)) < torch.linspace(0.05, 0.6, 12)
    rows, sampler = (
        rows_of(*(row.nonzero().flatten().tolist() for row in target)),
        sampled.Sampler(target.sum(0), 4, OPS, 0, ALONE),
    )

    def mean_gradient(bias):
        total, rounds = torch.zeros(12), math.lcm(*sampler._strata.sizes.tolist())
        tables = Wide(torch.zeros(12, 2)), Wide(bias, lambda where, gradient: total.index_add_(0, where, gradient))
        for step in range(rounds):
            sample = sampler.draw(torch.tensor(step), rows, slice(0, 200))
            sampled.head(OPS, torch.zeros(200, 2), *tables, rows, sample, "bernoulli", 1 / 200)[2]()
        return total / rounds

    truth = target.float().mean(0).logit()
    assert mean_gradient(truth).abs().max() < 1e-5
    assert mean_gradient(truth + 0.2).min() > 1e-3


def test_the_multinomial_bias_shrinks_with_more_negatives():
    """Its normaliser is unbiased, but the loss takes the logarithm."""

    def biases(negatives):
        draws = (
            head("multinomial", draw(sampled.Sampler(COUNTS, negatives, OPS, seed, ALONE))) for seed in range(1000)
        )
        pairs = zip(zip(*draws, strict=True), head("multinomial"), strict=True)
        return [(torch.stack(values).mean(0) - exact).norm() / exact.norm() for values, exact in pairs]

    assert all(small < min(large / 3, 0.04) for small, large in zip(biases(200), biases(30), strict=True))


@pytest.mark.parametrize("negatives", [1, 7, 299, 300])
def test_negatives_are_distinct_and_every_item_gets_its_turn(negatives):
    sampler = sampled.Sampler(COUNTS, negatives, OPS, 0, ALONE)
    samples = [draw(sampler, step) for step in range(ITEMS)]
    assert all(len(sample.negatives.unique()) == len(sample.negatives) == negatives for sample in samples)
    turns = torch.cat([sample.negatives for sample in samples]).bincount(minlength=ITEMS)
    assert (turns - ITEMS / samples[0].correction.exp()).abs().max() < 1


def test_only_touched_rows_get_a_gradient():
    sample = draw(sampled.Sampler(COUNTS, 10, OPS, 0, ALONE))
    changed = head("bernoulli", sample)[2].any(1).nonzero().flatten().tolist()
    assert set(changed) == set(ROWS.items.tolist()) | set(sample.negatives.tolist())


def test_the_row_sparse_bag_gradient_is_the_dense_one():
    upstream, dropout = torch.randn(4, 6), Dropout(0.4, Stream.named(0, "dropout", torch.tensor(1)))
    found, wanted = torch.zeros(ITEMS, 6), torch.zeros(ITEMS, 6)
    sampled.bag_backward(
        OPS, ROWS, draw(sampled.Sampler(COUNTS, 10, OPS, 0, ALONE)), dropout, upstream, found.__setitem__
    )
    PlainOps().bag_backward(ITEMS, ROWS, dropout, upstream, wanted.__setitem__)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("model", ["iova", "mult-vae"])
def test_it_learns_nearly_as_well_as_the_exact_head(store, model, tmp_path):
    def recall(head):
        settings = SMALL | {"train.epochs": 40, "train.head": head, "train.negatives": 50}
        run = dist_iova.train(store, tmp_path / head, model=model, settings=settings, refit=False, quiet=True)
        assert run.config.train.head == head
        return dist_iova.evaluate(run)["recall@20"]

    assert recall("sampled") > 0.95 * recall("exact")
