"""The GPU kernels: on a GPU if there is one, else in Triton's interpreter."""

import re
import sys
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import dist_iova
from dist_iova import models
from dist_iova.ops import select
from dist_iova.ops.fast import FastOps
from dist_iova.ops.selfcheck import check_against_plain
from dist_iova.parallel.group import Group
from dist_iova.preparing.synthetic import planted_tastes, timed_log
from helpers import ROOT, as_words, distance, isolated, on_ranks, trainer_for, weights_of

gpu = pytest.importorskip("dist_iova.ops.gpu")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TINY = {
    "train.epochs": 2,
    "train.validation_users": 2,  # the interpreter ranks slowly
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
SAMPLED = {"train.head": "sampled", "train.negatives": 9}
ONE_EPOCH = {"train.epochs": 1, "train.validation_users": 2, "train.batch_size": 4, "train.precision": "fp32"}
NARROW = {
    "recvae": {"width": 4, "depth": 2, "latent": 3, "encoder_passes": 1},
    "macridvae": {"latent": 4, "concepts": 2},
    "evcf": {"encoder_layers": [4], "decoder_layers": [4], "latent": 3, "lower_latent": 2, "lower_width": 4},
    "mult-dae": {},
    "cdae": {"width": 3},
    "neumf": {},
    **{name: {"factors": 3} for name in ("wmf", "bpr", "enmf", "mf")},
    **{name: {} for name in ("pop", "recent-pop", "buy-again", "item-knn", "user-knn", "ease")},
}
JOURNEYS = {
    "iova": TINY_IOVA,
    "iova-plus": TINY_PLUS | SAMPLED,
    "mult-vae": TINY | {"model.name": "mult-vae", "train.stream": True},
} | {name: ONE_EPOCH | {"model.name": name, "model": sizes} for name, sizes in NARROW.items()}
SHARED = {
    "users": TINY_IOVA | {"parallel.layout": "users"},
    "items": TINY_IOVA | {"parallel.layout": "items", "model.likelihood": "multinomial"},
    "iova-plus": TINY_PLUS | SAMPLED | {"parallel.layout": "items"},
    "sampled users": TINY_IOVA | SAMPLED | {"parallel.layout": "users", "model.likelihood": "multinomial"},
}
SHARED = {name: settings | {"train.epochs": 4} for name, settings in SHARED.items()}  # to replay each graph often
TRITON = {"train.kernels": "triton", "train.device": DEVICE.type}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """With more than 64 items, so that each of two workers holds some."""
    entries = planted_tastes(9, 170, 220, tastes=3).tocoo()
    log = pa.table({"user": entries.row, "item": entries.col, "rating": 1 + entries.col % 5})
    return dist_iova.prepare(log, tmp_path_factory.mktemp("tiny"))


def train(store, out, settings):
    return weights_of(dist_iova.train(store, out, settings=settings, refit=False, quiet=True))


@pytest.mark.parametrize(
    ("lengths", "items", "width", "tile"),
    [((1,), 19, 1, 2048), ((0, 130, 9), 4300, 5, 1984)],
)
def test_kernels_match_the_plain_definition(lengths, items, width, tile, monkeypatch):
    monkeypatch.setattr(gpu, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(gpu, "MIN_TILE_ITEMS", tile)
    check_against_plain(FastOps(gpu), DEVICE, lengths, items, width)


def test_every_kernel_compiles_for_sm_90():
    done = isolated(sys.executable, ROOT / "tests" / "compile_kernels.py", env={"TRITON_INTERPRET": "0"})
    sources = "".join(path.read_text() for path in (ROOT / "dist_iova" / "ops" / "gpu").glob("*.py"))
    assert set(done.stdout.split()) == set(re.findall(r"(?<![.\w])(_[a-z_]+)\[", sources))


def _on_pretend_gpus(group, work, *arguments):
    import pretend_gpu

    pretend_gpu.install()
    result = work(replace(group, device=pretend_gpu.CUDA), *arguments)
    assert not pretend_gpu.state.faults
    return result


def on_gpus(size, folder, work, *arguments):
    """What `work(group, *arguments)` returns on each GPU. Where there are too few, CPUs obey CUDA's rules."""
    if ON_GPU and size == 1:
        return [work(Group(torch.device("cuda", 0)), *arguments)]
    if ON_GPU:
        pytest.skip("a pretend GPU needs Triton's interpreter")
    return on_ranks(size, folder, _on_pretend_gpus, work, *arguments)


def journey(store, folder, settings, device):
    """A run's execution, its test NDCG and the scores in its lists."""
    settings = settings | {"train.device": device, "train.kernels": "triton" if device == "cuda" else "plain"}
    run = dist_iova.train(store, folder / device, settings=settings, refit=False, quiet=True)
    explain = run.config.model.name in ("iova-plus", "ease")
    dist_iova.recommend(run, folder / f"{device}.parquet", 3, deny=[0, 1], device=device, explain=explain)
    scores = pq.read_table(folder / f"{device}.parquet")["score"].to_pylist()
    return run.execution, dist_iova.evaluate(run, device=device)["ndcg@100"], scores


def _timed_journey(group, store, folder):
    if not ON_GPU:
        select.require_agreement = lambda *arguments: None
    return journey(store, folder, TINY_PLUS, "cuda")


def test_a_gpu_reads_time_as_the_plain_path_does(tmp_path):
    store = dist_iova.prepare(timed_log(6, 20, 60), tmp_path / "data", window="25%")
    _, ndcg, scores = on_gpus(1, tmp_path, _timed_journey, store, tmp_path)[0]
    _, plain_ndcg, plain_scores = journey(store, tmp_path, TINY_PLUS, "cpu")
    assert [ndcg, *scores] == pytest.approx([plain_ndcg, *plain_scores], abs=0.05)


def _journeys(group, store, folder):
    if not ON_GPU:
        select.require_agreement = lambda *arguments: None  # the interpreter is slow, and another test runs this check
    return {name: journey(store, folder / name, settings, "cuda") for name, settings in JOURNEYS.items()}


@pytest.fixture(scope="module")
def journeys(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("journeys")
    return folder, on_gpus(1, folder, _journeys, tiny, folder)[0]


@pytest.mark.parametrize("name", JOURNEYS)
def test_a_gpu_trains_scores_and_recommends_as_the_plain_path_does(tiny, journeys, name):
    folder, (execution, ndcg, scores) = journeys[0] / name, journeys[1][name]
    _, plain_ndcg, plain_scores = journey(tiny, folder, JOURNEYS[name], "cpu")
    assert execution.cuda_graphs == models.find(JOURNEYS[name]["model.name"]).fused
    assert distance(weights_of(folder / "cuda"), weights_of(folder / "cpu")) < 1e-3
    assert ndcg == pytest.approx(plain_ndcg, abs=0.02)
    assert scores == pytest.approx(plain_scores, abs=1e-3)


def _train_shared(group, store, folder):
    from pretend_gpu import Graph

    select.require_agreement = lambda *arguments: None
    for name, settings in SHARED.items():
        trainer_for(settings | {"train.device": "cuda"}, store, group).fit(folder / name)
    return Graph.replays


def test_two_workers_replay_the_steps_of_one_cpu(tiny, tmp_path):
    assert min(on_gpus(2, tmp_path, _train_shared, tiny, tmp_path)) >= 8 * len(SHARED)
    for name, settings in SHARED.items():
        assert distance(weights_of(tmp_path / name), train(tiny, tmp_path / f"cpu-{name}", settings)) < 1e-4, name


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("layout", ["users", "items"])
def test_two_gpus_replay_the_step_of_one_cpu(tiny, layout, tmp_path):
    torchrun = "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "-m", "dist_iova"
    isolated(*torchrun, "train", tiny.path, "--out", tmp_path / "gpus", *as_words(SHARED[layout] | TRITON))
    alone = train(tiny, tmp_path / "cpu", SHARED[layout] | {"train.device": "cpu"})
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
