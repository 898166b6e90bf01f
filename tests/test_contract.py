"""What every model must do."""

import json
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch

import dist_iova
from dist_iova import models
from dist_iova.data.matrix import EVERYTHING, Matrix
from dist_iova.data.store import Store
from dist_iova.data.synthetic import planted_tastes
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from helpers import CPU, LargestTensor, course, events, isolated, on_ranks, rows_of, run_epoch, trainer_for, weights_of

USERS, ITEMS, TASTES = 301, 140, 5
NARROW = {"recvae": {"model.width": 48, "model.latent": 16}, "macridvae": {"model.latent": 16, "model.concepts": 3}}

every_model = pytest.mark.parametrize("name", models.MODELS)


def short(name, **more):
    """300 of the users fill five batches, and the last has one."""
    settings = {"model.name": name, "train.epochs": 2, "train.batch_size": 60, "train.device": "cpu"}
    return settings | NARROW.get(name, {}) | {f"train.{key}": value for key, value in more.items()}


def train(store, out, settings, resume=False):
    return dist_iova.train(store, out, settings=settings, resume=resume, quiet=True)


def rated(matrix):
    """High for the user's own taste."""
    entries = matrix.tocoo()
    ratings = np.where(entries.row % TASTES == entries.col % TASTES, 4 + entries.row % 2, 1 + entries.col % 2)
    return pa.table({"user": entries.row, "item": entries.col, "rating": ratings})


@pytest.fixture(scope="module")
def tastes(tmp_path_factory):
    return dist_iova.prepare(rated(planted_tastes(USERS, ITEMS, 8000, TASTES)), tmp_path_factory.mktemp("tastes"))


@pytest.fixture(scope="module")
def runs(tastes, tmp_path_factory):
    return {name: train(tastes, tmp_path_factory.mktemp("run"), short(name)) for name in models.MODELS}


def lists_of(run, out, k):
    dist_iova.recommend(run, out, k)
    return pq.read_table(out)


def assert_same_weights(found, wanted, tolerance):
    found, wanted = weights_of(found), weights_of(wanted)
    assert found.keys() == wanted.keys()
    for key in wanted:
        assert (found[key] - wanted[key]).double().norm() <= tolerance * wanted[key].double().norm(), key


@pytest.mark.parametrize("name", [name for name in models.MODELS if name != "pop"])
def test_it_learns_planted_tastes(name, tastes, tmp_path):
    run = train(tastes, tmp_path / "run", short(name, epochs=30, batch_size=32))
    rows = lists_of(run, tmp_path / "lists.parquet", 3).to_pylist()
    assert Counter(row["item"] % TASTES == row["user"] % TASTES for row in rows)[True] > 0.6 * len(rows)  # chance: 0.2


@every_model
@pytest.mark.parametrize("k", [3, 1000])
def test_lists_are_distinct_sorted_unseen_and_as_long_as_they_can_be(name, k, tastes, runs, tmp_path):
    table = lists_of(runs[name], tmp_path / "lists.parquet", k).to_pandas()
    known = events(tastes, EVERYTHING)
    assert not known & set(zip(table.user, table.item, strict=True))
    assert not table.duplicated(["user", "item"]).any()
    assert np.isfinite(table.score).all()
    assert (table.groupby("user").score.diff().dropna() <= 0).all()
    seen = Counter(user for user, _ in known)
    assert Counter(table.user) == +Counter({user: min(k, ITEMS - count) for user, count in seen.items()})


@every_model
def test_the_same_seed_gives_the_same_run_even_if_it_is_resumed(name, tastes, runs, tmp_path):
    train(tastes, tmp_path, short(name, epochs=1))
    again = train(tastes, tmp_path, short(name), resume=True)
    assert_same_weights(again, runs[name], 0)
    assert course(again) == course(runs[name])


@every_model
def test_the_fast_path_matches_the_plain_one(name, tastes, runs, tmp_path):
    plain = train(tastes, tmp_path, short(name, kernels="plain"))
    assert course(plain)[-1] == pytest.approx(course(runs[name])[-1], rel=1e-3, abs=2e-3)


def _train_all(group, store, folder):
    for name in models.MODELS:
        layout = {"parallel.layout": "users" if group.size == 3 else "auto"}
        trainer_for(short(name) | layout, store, group).fit(folder / name)


@pytest.fixture(scope="module", params=[2, 3])
def on_several_workers(request, tastes, tmp_path_factory):
    """Two take the items layout where the model has it, and three the users layout."""
    folder = tmp_path_factory.mktemp("several")
    on_ranks(request.param, folder, _train_all, tastes, folder)
    return folder


@every_model
def test_several_workers_equal_one(name, runs, on_several_workers):
    assert RunFolder.open(on_several_workers / name).execution["workers"] > 1
    assert_same_weights(on_several_workers / name, runs[name], 1e-3)
    for found, wanted in zip(course(on_several_workers / name), course(runs[name]), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4, abs=2e-3)


def test_every_run_reloads_in_a_new_process_with_the_scores_that_it_trained_to(tastes, runs):
    script = """
import json, sys, numpy as np, torch
from dist_iova.data.feed import Feed
from dist_iova.data.matrix import VALIDATION
from dist_iova.evaluation.ranking import tally_lists
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder

alone = Group(torch.device("cpu"))
for run in map(RunFolder.open, sys.argv[1:]):
    matrix, model = run.training_store().matrix, run.load_model(alone)
    users, feed = np.flatnonzero(matrix.lengths(VALIDATION)), Feed(matrix, alone.device, ratings=model.reads_ratings)
    print(json.dumps(tally_lists(model, feed, users, VALIDATION, alone).means(len(users), alone)))
"""
    printed = isolated(sys.executable, "-c", script, *(run.path for run in runs.values())).stdout.splitlines()
    for run, line in zip(runs.values(), printed, strict=True):
        best = run.metrics()[run.best_epoch - 1]
        assert {f"validation/{key}": value for key, value in json.loads(line).items()}.items() <= best.items()


@every_model
def test_an_empty_history_gets_finite_scores(name, runs):
    nothing = rows_of([], [3])
    ranking = runs[name].load_model(Group(CPU)).rank(nothing, nothing, 5)
    assert ranking.scores.isfinite().all()
    assert ranking.items.min() >= 0


@every_model
def test_a_history_is_served_from_itself_alone_or_clearly_refused(name, runs, tmp_path):
    loaded, history = dist_iova.load(runs[name]), [0, 5, 10, 15]
    if name in ("bpr", "neumf"):
        with pytest.raises(dist_iova.InputError, match="cannot rank from a history"):
            loaded.recommend([history])
        with pytest.raises(dist_iova.InputError, match="cannot rank from a history"):
            dist_iova.recommend(runs[name], tmp_path / "out.csv", history=pa.table({"user": [1], "item": [2]}))
        return
    alone, in_company = loaded.recommend([history], 5), loaded.recommend([[1, 2], [7], history], 5).slice(10)
    assert alone["item"] == in_company["item"]
    assert alone["score"].to_pylist() == pytest.approx(in_company["score"].to_pylist(), rel=1e-4, abs=1e-5)


@every_model
def test_test_events_change_nothing_that_is_learned(name, tastes, runs, tmp_path):
    matrix, indices, ratings = tastes.matrix, tastes.matrix.indices.copy(), tastes.matrix.ratings.copy()
    for start, stop in matrix.bounds(np.arange(matrix.users))[:, 2:]:
        indices[start:stop], ratings[start:stop] = np.arange(stop - start), 1
    other = Store.write(
        tmp_path / "data", Matrix(matrix.offsets, indices, ITEMS, ratings), tastes.user_ids, tastes.item_ids, {}, {}
    )
    assert_same_weights(train(other, tmp_path / "run", short(name)), runs[name], 0)


@every_model
def test_a_tiny_diagonal_log_with_64_bit_indices_gives_finite_weights(name, tmp_path):
    order = np.arange(11, dtype=np.int64)
    log = sp.csr_array((1.0 + order[:10] % 5, order[:10], order), shape=(10, 10))
    run = train(dist_iova.prepare(log, tmp_path / "data", split="none"), tmp_path / "run", short(name))
    assert all(torch.isfinite(tensor).all() for tensor in weights_of(run).values())
    assert len(lists_of(run, tmp_path / "lists.parquet", 100)) == 10 * 9


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    user, item = np.r_[np.arange(1, 4001), np.zeros(1500, int)], np.r_[np.arange(4000) % 1500, np.arange(1500)]
    log = pa.table({"user": user, "item": item, "rating": item % 5})
    return dist_iova.prepare(log, tmp_path_factory.mktemp("lopsided"), split="none")


@every_model
def test_no_tensor_grows_as_users_times_the_longest_row(name, lopsided):
    with LargestTensor() as largest:
        run_epoch(trainer_for(short(name, batch_size=500), lopsided))
    assert 1500 <= largest.values < 4001 * 1500 / 2
