"""The number of workers and their layout change the time, never the answer."""

import time
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

import dist_iova
from dist_iova.evaluation import ranking
from dist_iova.ops.constraints import Constraints
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.snapshot import Snapshot
from dist_iova.serving.lists import load_for_ranking, write_lists
from dist_iova.store.matrix import TRAIN
from dist_iova.training import phase
from helpers import ALONE, SMALL, LargestTensor, course, distance, on_ranks, rows_of, run_epoch, trainer_for, weights_of

TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}  # as docs/workers.md states
SAMPLED = {"train.head": "sampled", "train.negatives": 30}
CASES = {
    "iova": SMALL,
    "mult-vae": SMALL | {"model.name": "mult-vae", "model.decoder_layers": [24], "model.warmup_epochs": 2},
    "sgd-alternating": SMALL
    | {"model.optimizer.name": "sgd", "model.optimizer.learning_rate": 0.05, "model.autoencoder_steps": 3},
    "sampled": SMALL | SAMPLED,
    "sampled-mult-vae": SMALL | SAMPLED | {"model.name": "mult-vae"},
    "bf16": SMALL | {"train.precision": "bf16"},
    "streamed": SMALL | {"train.stream": True},
    "rare items": SAMPLED | {"train.epochs": 3, "model.latent": 8, "model.embedded_items": 60, "model.share": 0.5},
    # Too few items for every worker to own one.
    "few-items": SMALL | {"model.likelihood": "multinomial"},
    "few-items-sampled": SMALL | SAMPLED | {"model.likelihood": "multinomial", "train.negatives": 2},
}
LAYOUTS = "users", "items"

several = pytest.mark.parametrize("workers", [2, 3])
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def _collectives(store, group, layout):
    """What each phase of one step hands to torch.distributed, and the sizes of each phase's trunk and tables."""
    trainer = trainer_for(SMALL | {"model.discriminator_steps": 3, "parallel.layout": layout}, store, group)
    steps, backward = [], phase.PhaseRunner.backward

    def noting_phase(runner, *arguments):
        steps.append((runner.phase.name, []))
        backward(runner, *arguments)

    def counting(kind, collective):
        def call(tensor, *arguments, **options):
            steps[-1][1].append((kind + " in the background" * bool(options), tensor.numel()))
            return collective(tensor, *arguments, **options)

        return call

    counted = {name: counting(name, getattr(dist, name)) for name in ("all_reduce", "all_to_all_single")}
    with patch.object(phase.PhaseRunner, "backward", noting_phase), patch.multiple(dist, **counted):
        for block in trainer.loader.blocks([torch.arange(48).numpy()] * 3):
            steps.clear()
            trainer.fitter.bytes_sent = 0
            trainer.fitter.step(block.rows(TRAIN))
    trunks = [sum(map(torch.numel, runner.parameters.values())) for runner in trainer.fitter.runners]
    return steps, trunks, trainer.fitter.bytes_sent


def _early_stop_with_slow_saves(store, group, out):
    write, events = Snapshot.write, []

    def slow_write(*arguments):
        time.sleep(0.3 * group.is_leader)
        write(*arguments)

    settings = SMALL | {"train.epochs": 500, "train.patience": 2, "model.optimizer.learning_rate": 0.05}
    with patch.object(Snapshot, "write", slow_write):
        trainer_for(settings, store, group, events.append).fit(out)
    return max(event.record["epoch"] for event in events if hasattr(event, "record"))


def _largest_tensor(wide, group, out):
    """From initialisation through saving and resuming to loading and ranking."""
    settings = SMALL | {"model.encoder_layers": [200], "model.decoder_layers": [200], "parallel.layout": "items"}
    with LargestTensor() as largest:
        for epochs in (1, 2):
            trainer_for(settings | {"train.epochs": epochs}, wide, group).fit(out)
        ranking.score_test_split(load_for_ranking(RunFolder.open(out), "items", group), wide, group)
    return largest.values


def _tied_lists(store, group):
    model = trainer_for(SMALL | {"parallel.layout": "items"}, store, group).model
    model.autoencoder.head.weight.values.zero_()
    model.autoencoder.head.bias.fill((torch.arange(store.matrix.items) % 50 == 0).float())
    seen = rows_of([50, 1])
    return model.rank(seen, Constraints(seen), 7).items.tolist()


def _everything(group, stores, run, folder):
    store = stores["usual"]
    results = {
        "stopped": _early_stop_with_slow_saves(store, group, folder / "stop"),
        "largest": _largest_tensor(stores["wide"], group, folder / "wide"),
        "tied": _tied_lists(store, group),
    }
    for layout in LAYOUTS:
        results[layout] = found = {"collectives": _collectives(store, group, layout)}
        for name, settings in CASES.items():
            with patch.object(phase, "BUCKET_BYTES", 7000):
                data = stores["narrow" if name.startswith("few") else "usual"]
                trainer = trainer_for(settings | {"parallel.layout": layout}, data, group)
            trainer.fit(folder / layout / name)
            found[name] = {name: tensor.clone() for name, tensor in trainer.model.named_parameters()}
        with patch.dict(ranking._USERS_AT_ONCE, cpu=64):
            model = load_for_ranking(run, layout, group)
            found["metrics"] = [ranking.score_test_split(model, store, group)]
            for k in (7, 500):
                write_lists(run, model, store, folder / layout / f"{k}.parquet", k, group)
        with patch.dict(ranking._USERS_AT_ONCE, cpu=1):
            for few in stores["few users"]:
                model = trainer_for(SMALL | {"parallel.layout": layout}, few, group).model
                found["metrics"].append(ranking.score_test_split(model, few, group))
    return results


@pytest.fixture(scope="module")
def outcomes(store, run, tmp_path_factory):
    def prepared(*shape):
        return dist_iova.prepare(planted_tastes(*shape), tmp_path_factory.mktemp("data"))

    stores = {
        "usual": store,
        "narrow": prepared(101, 70, 1500, 3),
        "wide": prepared(60, 4000, 20_000, 3),
        "few users": [prepared(users, 40, users * 20, 2) for users in (7, 2)],
    }
    folders = {size: tmp_path_factory.mktemp("ranks") for size in (1, 2, 3)}
    results = {size: on_ranks(size, folders[size], _everything, stores, run, folders[size]) for size in (2, 3)}
    return {1: [_everything(ALONE, stores, run, folders[1])], **results, "folders": folders, "stores": stores}


@several
@both_layouts
@pytest.mark.parametrize("case", CASES)
def test_same_weights_and_metrics(outcomes, case, layout, workers):
    tolerance = TOLERANCE[CASES[case].get("train.precision", "fp32")]
    found, wanted = outcomes["folders"][workers] / layout / case, outcomes["folders"][1] / "users" / case
    assert RunFolder.open(found).config.parallel.layout == layout
    assert distance(weights_of(found), weights_of(wanted)) < tolerance
    for record, reference in zip(course(found), course(wanted), strict=True):
        assert record == pytest.approx(reference, rel=tolerance, abs=10 * tolerance)
    leader, *others = (result[layout][case] for result in outcomes[workers])
    assert all(torch.equal(other[name], leader[name]) for other in others for name in leader)


def test_the_tolerance_is_far_below_what_other_noise_would_do(run, store):
    trainer = trainer_for(SMALL, store)
    trainer.fitter._seed += 1
    for _ in range(run.best_epoch):
        run_epoch(trainer)
    assert distance(trainer.model.state_dict(), weights_of(run)) > 5 * TOLERANCE["bf16"]


@several
@both_layouts
def test_each_phase_reduces_its_own_gradients_once(outcomes, layout, workers):
    users, padded_items, bag, head = 48, 256, 40, 12
    for result in outcomes[workers]:
        steps, (autoencoder, discriminator), sent = result[layout]["collectives"]
        if layout == "users":
            wide = [("all_reduce in the background", padded_items * width) for width in (head, 1, bag)]
        else:
            wide = [("all_to_all_single", users * width) for width in (bag, head)]
        assert steps == [("autoencoder", [*wide, ("all_reduce", autoencoder)])] + 3 * [
            ("discriminator", [("all_reduce", discriminator)])
        ]
        # Each all-to-all is answered by an all-gather of its size, so that the two send what an all-reduce would.
        values = sum(size for _, collectives in steps for _, size in collectives)
        assert sent == pytest.approx(2 * 4 * values * (workers - 1) / workers)


def test_one_worker_reduces_nothing(outcomes):
    assert [reduced for _, reduced in outcomes[1][0]["items"]["collectives"][0]] == [[]] * 4


def test_in_the_items_layout_no_worker_ever_holds_a_whole_table(outcomes):
    whole = outcomes["stores"]["wide"].matrix.items * 200
    assert outcomes[1][0]["largest"] >= whole
    for workers in (2, 3):
        assert max(result["largest"] for result in outcomes[workers]) < 1.1 * whole / workers


@several
@both_layouts
def test_sharded_evaluation_counts_each_user_once(outcomes, layout, workers):
    alone, sharded = outcomes[1][0]["users"]["metrics"], outcomes[workers][0][layout]["metrics"]
    assert [metrics["users"] for metrics in sharded[1:]] == [7, 2]
    for found, wanted in zip(sharded, alone, strict=True):
        assert found == pytest.approx(wanted, abs=1e-12)


@several
@both_layouts
@pytest.mark.parametrize("k", [7, 500])
def test_sharded_lists_are_the_same_file(outcomes, k, layout, workers):
    found, wanted = (pq.read_table(outcomes["folders"][size] / layout / f"{k}.parquet") for size in (workers, 1))
    assert found["score"].to_numpy() == pytest.approx(wanted["score"].to_numpy(), abs=1e-5)
    assert found.select(["user", "rank"]) == wanted.select(["user", "rank"])
    # Scores that differ only by rounding may swap.
    assert (found["item"].to_numpy() != wanted["item"].to_numpy()).mean() < 1e-3


@several
def test_ties_between_slices_go_to_the_first_item(outcomes, workers):
    assert [row for result in outcomes[workers] for row in result["tied"]] == [[0, 100, 150, 200, 2, 3, 4]]


def test_all_workers_stop_early_at_the_same_epoch(outcomes):
    (epoch,) = {result["stopped"] for size in (1, 2, 3) for result in outcomes[size]}
    assert epoch < 500
