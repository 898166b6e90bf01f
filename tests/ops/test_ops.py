"""The plain definitions against torch's own, and the CPU kernels against the plain definitions."""

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dist_iova.config import OptimizerSettings
from dist_iova.errors import DistIovaError
from dist_iova.ops import cpu, fast
from dist_iova.ops.batch import Batch
from dist_iova.ops.interface import Wide
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.ops.plain import PlainOps
from dist_iova.ops.selfcheck import check_against_plain
from dist_iova.training.optimizer import Optimizer
from helpers import CPU, rows_of

FAST, PLAIN = fast.FastOps(cpu), PlainOps()
both = pytest.mark.parametrize("ops", [FAST, PLAIN], ids=["numba", "plain"])
STREAM = Stream.named(0, "test", torch.tensor(3))


@pytest.mark.parametrize(
    ("lengths", "items", "width"),
    [((1,), 19, 1), ((0, 0, 5), 65, 3), ((3, 0, 1, 700, 65), 2501, 72), (tuple(range(67)), 1000, 601)],
)
@pytest.mark.parametrize("tiled", [False, True])
def test_cpu_kernels_match_the_plain_definition(lengths, items, width, tiled, monkeypatch):
    if tiled:
        monkeypatch.setattr(cpu, "TILE_ELEMENTS", 1)
        monkeypatch.setattr(cpu, "MIN_TILE_ITEMS", 192)
    check_against_plain(FAST, CPU, lengths, items, width)


def test_multinomial_head_recomputes_the_logits_that_it_cannot_keep(monkeypatch):
    monkeypatch.setattr(cpu, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(fast, "KEPT_LOGIT_BYTES", 0)
    check_against_plain(FAST, CPU, tuple(range(20)), 3000, 8)


@pytest.mark.parametrize("kernel", ["uniform", "bag", "bag_gradient", "pair_scores"])
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_the_self_check_stops_on_a_wrong_kernel(kernel, factor, monkeypatch):
    right = getattr(cpu, kernel)
    monkeypatch.setattr(cpu, kernel, lambda *arguments: right(*arguments) * factor)
    with pytest.raises(DistIovaError, match="differ from their plain definition"):
        check_against_plain(fast.FastOps(cpu), CPU)


@both
@pytest.mark.parametrize("likelihood", ["bernoulli", "multinomial"])
@pytest.mark.parametrize("spread", [1, 300])
def test_head_matches_float64_autograd(ops, likelihood, spread):
    torch.manual_seed(0)
    hidden, weights, bias = torch.randn(3, 5) * spread, torch.randn(64, 5), torch.randn(64)
    target = torch.zeros(3, 64, dtype=torch.float64)
    target[0, [1, 63]] = target[2, 7] = 1
    exact = [tensor.double().requires_grad_() for tensor in (hidden, weights, bias)]
    logits = F.linear(*exact)
    loss_of = F.binary_cross_entropy_with_logits if likelihood == "bernoulli" else F.cross_entropy
    wanted = loss_of(logits, target, reduction="sum") / 8

    d_weights, d_bias = torch.zeros_like(weights), torch.zeros_like(bias)
    tables = Wide(weights, d_weights.__setitem__), Wide(bias, d_bias.__setitem__)
    loss, d_hidden = ops.head(hidden, *tables, rows_of([63, 1], [], [7]), likelihood, 1 / 8)
    for found, reference in zip(
        (loss, d_hidden, d_weights, d_bias), (wanted, *torch.autograd.grad(wanted, exact)), strict=True
    ):
        assert (found - reference).norm() <= 1e-4 * reference.norm()


@both
@pytest.mark.parametrize("likelihood", ["bernoulli", "multinomial"])
def test_a_nan_weight_shows_in_the_loss(ops, likelihood):
    weights = torch.ones(64, 4)
    weights[40, 1] = torch.nan
    loss, _ = ops.head(torch.ones(1, 4), Wide(weights), Wide(torch.zeros(64)), rows_of([2]), likelihood, 1.0)
    assert loss.isnan()


@both
def test_bag_normalises_by_the_whole_row_and_then_drops_out(ops):
    values = ops.bag(torch.eye(1600), rows_of(range(1600), []), Dropout(0.25, STREAM))
    assert values[0].unique().tolist() == pytest.approx([0, 1 / 40 / 0.75])
    assert (values[0] == 0).float().mean() == pytest.approx(0.25, abs=0.04)
    assert not values[1].any()


@both
@pytest.mark.parametrize(("name", "reference"), [("adam", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_optimizer_follows_torch(ops, name, reference):
    torch.manual_seed(0)
    weights = torch.randn(700, 13)
    twin = weights.clone().requires_grad_()
    optimizer = Optimizer(OptimizerSettings(name=name, learning_rate=0.01, weight_decay=0.3), ops, CPU)
    sink, theirs = optimizer.track(weights), reference([twin], lr=0.01, weight_decay=0.3)
    for _ in range(30):
        twin.grad = torch.randn(700, 13) * (torch.rand(700, 1) < 0.3)
        theirs.step()
        optimizer.begin_step()
        sink(slice(0, 333), twin.grad[:333])
        sink(slice(333, 700), twin.grad[333:])
    torch.testing.assert_close(weights, twin.detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(37, 19, 50), (1, 8, 1), (0, 4, 3)])
def test_linear_matches_torch(shape):
    rows, fan_in, fan_out = shape
    tensors = [torch.randn(size, requires_grad=True) for size in ((rows, fan_in), (fan_out, fan_in), (fan_out,))]
    upstream = torch.randn(rows, fan_out)
    found, wanted = (
        (out, *torch.autograd.grad(out, tensors, upstream)) for out in (FAST.linear(*tensors), F.linear(*tensors))
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@both
@given(
    st.lists(st.sampled_from([-1.5, -0.0, 0.0, 2.0, 1e30, -np.inf]), min_size=1, max_size=200),
    st.integers(1, 250),
    st.data(),
)
def test_top_k_is_the_stable_sort_of_the_unseen(ops, scores, k, data):
    seen = data.draw(st.sets(st.integers(0, len(scores) - 1)))
    bias = F.pad(torch.tensor(scores), (0, -len(scores) % 64), value=-torch.inf)
    ranking = ops.top_k(torch.zeros(1, 2), torch.zeros(len(bias), 2), bias, rows_of(list(seen)), k)
    listable = [item for item, score in enumerate(scores) if item not in seen and score > -np.inf]
    wanted = sorted(listable, key=lambda item: -scores[item])[:k]
    assert ranking.items[0].tolist() == wanted + [-1] * (k - len(wanted))
    assert ranking.scores[0].tolist() == bias[wanted].tolist() + [-np.inf] * (k - len(wanted))


def noise(users, seed=0, step=0, purpose="z"):
    rows = rows_of(*[[]] * len(users))
    rows.spans[:, 0] = torch.tensor(users)
    return Batch(rows, rows, 1.0, torch.zeros(()), torch.tensor(step), seed, FAST).normal(purpose, 200)


def test_noise_belongs_to_the_user_and_not_to_the_place_in_the_batch():
    assert torch.equal(noise([5, 9, 2])[1], noise([9])[0])


def test_noise_is_standard_normal_and_independent_across_its_keys():
    users = list(range(500))
    base = noise(users)
    assert scipy.stats.kstest(base.flatten(), "norm").pvalue > 0.01
    others = noise(users, seed=1), noise(users, step=1), noise(users, purpose="y"), base.roll(1, 0), base.roll(1, 1)
    assert all(abs((base * other).mean()) < 0.015 for other in others)
