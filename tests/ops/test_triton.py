"""The GPU kernels: on a GPU if there is one, else in Triton's interpreter."""

import re
import sys

import pytest
import torch

import dist_iova
from dist_iova.ops.fast import FastOps
from dist_iova.ops.selfcheck import check_against_plain
from dist_iova.preparing.synthetic import planted_tastes
from helpers import ROOT, as_words, distance, isolated, on_ranks, trainer_for, weights_of

gpu = pytest.importorskip("dist_iova.ops.gpu")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TINY = {
    "train.epochs": 3,
    "train.batch_size": 4,
    "train.precision": "fp32",
    "model.encoder_layers": [10],
    "model.latent": 3,
    "model.warmup_epochs": 2,
}
TINY_IOVA = (
    TINY
    | {"model.discriminator_layers": [6], "model.autoencoder_steps": 2, "model.discriminator_steps": 2}
    | {"model.name": "iova"}
)
TINY_PLUS = TINY_IOVA | {"model.name": "iova-plus", "model.depth": 2, "model.width": 4, "model.neighbours": 5}
TRITON = {"train.kernels": "triton", "train.device": DEVICE.type}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return dist_iova.prepare(planted_tastes(13, 70, 130, tastes=3), tmp_path_factory.mktemp("tiny"), split="none")


def train(store, out, settings):
    return weights_of(dist_iova.train(store, out, settings=settings, quiet=True))


@pytest.mark.parametrize(
    ("lengths", "items", "width", "tile"),
    [((1,), 19, 1, 2048), ((3, 0, 1, 700, 65), 2501, 72, 4096), ((0, 130, 9), 4300, 5, 1984)],
)
def test_kernels_match_the_plain_definition(lengths, items, width, tile, monkeypatch):
    monkeypatch.setattr(gpu, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(gpu, "MIN_TILE_ITEMS", tile)
    check_against_plain(FastOps(gpu), DEVICE, lengths, items, width)


def test_every_kernel_compiles_for_sm_90():
    done = isolated(sys.executable, ROOT / "tests" / "compile_kernels.py", env={"TRITON_INTERPRET": "0"})
    sources = "".join(path.read_text() for path in (ROOT / "dist_iova" / "ops" / "gpu").glob("*.py"))
    assert set(done.stdout.split()) == set(re.findall(r"\b(_[a-z_]+)\[", sources))


@pytest.mark.parametrize(
    "settings",
    [
        TINY_IOVA,
        TINY_PLUS,
        TINY | {"model.name": "mult-vae", "train.stream": True},
        TINY_IOVA | {"train.head": "sampled", "train.negatives": 9},
        {"model.name": "wmf", "model.factors": 3, "train.epochs": 1},
        {"model.name": "cdae", "model.width": 3, "train.epochs": 1, "train.precision": "fp32"},
        {"model.name": "ease"},
        {"model.name": "bpr", "model.factors": 3, "train.epochs": 1},
    ],
    ids=["iova", "iova-plus", "mult-vae-streamed", "sampled", "wmf", "cdae", "ease", "bpr"],
)
def test_training_matches_the_plain_path(tiny, settings, tmp_path):
    plain = train(tiny, tmp_path / "plain", settings | {"train.kernels": "plain", "train.device": "cpu"})
    assert distance(train(tiny, tmp_path / "triton", settings | TRITON), plain) < 1e-4


NARROW = {"train.epochs": 1, "train.batch_size": 4, "train.precision": "fp32"}
REPLAYED = {
    "users": TINY_IOVA | {"parallel.layout": "users"},
    "items": TINY_IOVA | {"parallel.layout": "items", "model.likelihood": "multinomial"},
    "iova-plus": TINY_PLUS | {"parallel.layout": "items"},
    "recvae": NARROW | {"model": {"name": "recvae", "width": 4, "depth": 2, "latent": 3, "encoder_passes": 1}},
    "cdae": NARROW | {"model": {"name": "cdae", "width": 3}},
}


def _train_from_recordings(group, store, folder):
    from recorded_graphs import RecordedGraph, recorded_graphs

    for name in REPLAYED if group.size > 1 else ["users"]:
        with recorded_graphs():
            trainer_for(REPLAYED[name] | TRITON, store, group).fit(folder / name)
    return RecordedGraph.replays


@pytest.mark.skipif(ON_GPU, reason="real graphs are tested here")
@pytest.mark.parametrize("workers", [1, 2])
def test_a_replayed_step_is_the_step(tiny, workers, tmp_path):
    replays = on_ranks(workers, tmp_path, _train_from_recordings, tiny, tmp_path)
    assert min(replays) >= 8
    for name in REPLAYED if workers > 1 else ["users"]:
        assert distance(weights_of(tmp_path / name), train(tiny, tmp_path / f"eager-{name}", REPLAYED[name])) < 1e-4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("layout", ["users", "items"])
def test_two_gpus_replay_the_step_of_one_cpu(tiny, layout, tmp_path):
    torchrun = "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "-m", "dist_iova"
    isolated(*torchrun, "train", tiny.path, "--out", tmp_path / "gpus", *as_words(REPLAYED[layout] | TRITON))
    alone = train(tiny, tmp_path / "cpu", REPLAYED[layout] | {"train.device": "cpu"})
    assert distance(weights_of(tmp_path / "gpus"), alone) < 1e-4


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_gpu_run_uses_graphs_and_bf16_and_ranks_like_the_cpu(store, tmp_path):
    runs = {
        device: dist_iova.train(store, tmp_path / device, settings={"train.epochs": 10, "train.device": device})
        for device in ("cpu", "cuda")
    }
    assert runs["cuda"].execution.cuda_graphs
    assert runs["cuda"].config.train.precision == "bf16"
    scores = dist_iova.evaluate(runs["cuda"], device="cuda")
    assert scores == pytest.approx(dist_iova.evaluate(runs["cuda"], device="cpu"), abs=1e-3)
    assert scores == pytest.approx(dist_iova.evaluate(runs["cpu"], device="cpu"), abs=0.02)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_offsets_past_two_to_the_31(monkeypatch):
    from dist_iova.ops.interface import Wide
    from helpers import rows_of

    monkeypatch.setattr(gpu, "TILE_ELEMENTS", 2**40)
    rows = type(rows_of([0]))(*(tensor.cuda() for tensor in rows_of(*[[5, 2**20 - 1]] * 2050)[:2]))
    hidden, weights, bias = (torch.randn(shape, device="cuda") for shape in ((1, 8), (2**20, 8), (2**20,)))
    hidden, ops = hidden.repeat(2050, 1), FastOps(gpu)
    gradient = ops.head(hidden, Wide(weights), Wide(bias), rows, "multinomial", 1.0)[1]
    torch.testing.assert_close(gradient[-1], gradient[0], atol=1e-3, rtol=1e-3)
    ranked = ops.top_k(hidden, weights, bias, rows, 10).items
    assert torch.equal(ranked[-1], ranked[0])
