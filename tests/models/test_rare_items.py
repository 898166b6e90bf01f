"""In a large catalogue the rarest items have no vectors, which must save work and change no list."""

import pytest
import torch

import dist_iova
from dist_iova.ops import cpu
from dist_iova.ops.fast import FastOps
from dist_iova.ops.interface import Mixture
from dist_iova.ops.plain import PlainOps
from dist_iova.store.rows import Rows
from helpers import ALONE, distance, rows_of, weights_of

FEW = {"train.head": "sampled", "train.negatives": 20, "model.latent": 8, "model.embedded_items": 40}
TABLES = [f"{network}.{layer}.weight.values" for network in ("autoencoder", "averaged") for layer in ("bag", "head")]


@pytest.mark.parametrize("embedded", [0, 0.2])
@pytest.mark.parametrize(("k", "allowed"), [(5, 1), (150, 1), (40, 0.1)])
@pytest.mark.parametrize("first", [0, 64])
def test_the_lists_are_the_plain_definitions(embedded, k, allowed, first):
    """The operations hold 192 items, from `first`."""
    torch.manual_seed(0)
    weights = torch.randn(192, 8) * (torch.rand(192, 1) < embedded)
    links = torch.rand(256, 192) < 0.05
    by_source = Rows.of_lengths(links.nonzero()[:, 1].int(), links.sum(1), torch.randn(int(links.sum())) / 4)
    history = rows_of([3, 70, 255], [], list(range(60, 120)))
    seen = rows_of([3, 70], [], list(range(60, 120)))
    bias = torch.where(torch.rand(192) < allowed, 0, -torch.inf)
    mixture = Mixture(torch.randn(3, 8), weights, torch.randn(192).round(), 0.5, torch.tensor(0.3), history, by_source)
    fast, shifted = FastOps(cpu, first=first), seen._replace(items=seen.items + first)
    for _ in range(2):
        found, wanted = fast.mixed_top_k(mixture, bias, shifted, k), PlainOps().mixed_top_k(mixture, bias, seen, k)
        assert fast._rare_items(mixture) is not None
        assert torch.equal(found.items, wanted.items.where(wanted.items < 0, wanted.items + first))
        torch.testing.assert_close(found.scores, wanted.scores)
        weights[:9] += 1  # which it must notice


def test_only_the_most_popular_have_vectors_and_only_theirs_are_stored(store, tmp_path):
    run = dist_iova.train(store, tmp_path / "run", settings=FEW | {"train.epochs": 2}, quiet=True)
    for folder in (run, run.served):
        counts, stored = torch.from_numpy(folder.item_counts), weights_of(folder)
        for name in TABLES:
            has_vector = stored[name].norm(dim=1) > 0
            assert 30 < has_vector.sum() <= 40
            assert counts[has_vector].min() > counts[~has_vector].max()
        assert distance(folder.load_model(ALONE).state_dict(), stored) == 0
    size = sum(file.stat().st_size for file in run.weights.path.glob("*.safetensors"))
    others = sum(tensor.nbytes for name, tensor in stored.items() if name not in TABLES)
    assert size - others < 0.4 * sum(stored[name].nbytes for name in TABLES)


def test_a_resumed_run_is_the_uninterrupted_one(store, tmp_path):
    def train(name, epochs):
        settings = FEW | {"train.epochs": epochs}
        return dist_iova.train(store, tmp_path / name, settings=settings, resume=True, refit=False, quiet=True)

    train("resumed", 1)
    assert distance(weights_of(train("resumed", 3)), weights_of(train("whole", 3))) == 0
