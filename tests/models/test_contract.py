"""What every model must do."""

import json
import sys
from collections import Counter

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch

import dist_iova
from dist_iova import models
from dist_iova.exporting.tracing import Scorer
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.parallel.group import Group
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.serving import vectors
from dist_iova.serving.filters import Filters
from dist_iova.serving.lists import load_for_ranking, write_lists
from dist_iova.store.folder import Store
from dist_iova.store.matrix import EVERYTHING, Matrix
from helpers import (
    CPU,
    LargestTensor,
    course,
    events,
    isolated,
    on_ranks,
    rows_of,
    run_epoch,
    shares_outdone,
    trainer_for,
    weights_of,
)

USERS, ITEMS, TASTES = 301, 140, 5
NARROW = {
    "iova-plus": {"model.neighbours": 24},
    "item-ridge": {"model.neighbours": 24},
    "recvae": {"model.width": 48, "model.latent": 16},
    "macridvae": {"model.latent": 16, "model.concepts": 3},
}

NOT_PERSONAL = "pop", "recent-pop", "buy-again"  # in what is new to a user
WITHOUT_COLD_USERS = "bpr", "neumf"
WITHOUT_VECTORS = "macridvae", "neumf", *NOT_PERSONAL, "item-knn", "user-knn", "ease", "item-ridge"
WITHOUT_ONNX = *WITHOUT_COLD_USERS, "macridvae", "mf", "user-knn"
BEYOND_VECTORS = ("iova-plus",)
ALLOW, DENY = range(1, ITEMS, 3), range(0, ITEMS, 7)  # both reach into every worker's slice
HISTORIES = [[0, 5, 10, 5, 139], [7], list(range(0, ITEMS, 2))]

every_model = pytest.mark.parametrize("name", models.MODELS)


def short(name, **more):
    """300 of the users fill five batches, and the last has one."""
    settings = {"model.name": name, "train.epochs": 2, "train.batch_size": 60, "train.device": "cpu"}
    return settings | NARROW.get(name, {}) | {f"train.{key}": value for key, value in more.items()}


def train(store, out, settings, resume=False):
    return dist_iova.train(store, out, settings=settings, resume=resume, refit=False, quiet=True)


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


def lists_of(run, out, k, **options):
    dist_iova.recommend(run, out, k, **options)
    return pq.read_table(out)


def scores_of(table):
    """Users × items, from whole lists. The ids here are the indices."""
    user, item, score = (column.to_numpy() for column in table.select([0, 1, 3]))
    scores = np.full((user.max() + 1, ITEMS), np.nan, np.float32)
    scores[user, item] = score
    return scores


def assert_best_of(table, scores, k):
    """Each list is exactly its row's k greatest scores that are not NaN, with ties in order of item."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    user, place = np.nonzero(~np.isnan(np.take_along_axis(scores, order, 1)))
    wanted = user, order[user, place], place + 1, scores[user, order[user, place]]
    for found, column in zip(table.columns, wanted, strict=False):
        np.testing.assert_array_equal(found, column)


def only(scores, items):
    return np.where(np.isin(np.arange(ITEMS), list(items)), scores, np.nan)


def assert_same_weights(found, wanted, tolerance):
    found, wanted = weights_of(found), weights_of(wanted)
    assert found.keys() == wanted.keys()
    for key in wanted:
        assert (found[key] - wanted[key]).double().norm() <= tolerance * wanted[key].double().norm(), key


@pytest.mark.parametrize("name", [name for name in models.MODELS if name not in NOT_PERSONAL])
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
    torch.distributed.barrier()
    filters = Filters(~np.isin(np.arange(ITEMS), list({*ALLOW} - {*DENY})))
    for name, kind in models.MODELS.items():
        run = RunFolder.open(folder / name)
        model = load_for_ranking(run, "items" if kind.fused and group.size == 2 else "users", group)
        write_lists(run, model, store, folder / f"{name}.parquet", 5, group, filters)


@pytest.fixture(scope="module", params=[2, 3])
def on_several_workers(request, tastes, tmp_path_factory):
    """Two take the items layout where the model has it, and three the users layout."""
    folder = tmp_path_factory.mktemp("several")
    on_ranks(request.param, folder, _train_all, tastes, folder)
    return folder


@every_model
def test_several_workers_equal_one(name, runs, on_several_workers):
    assert RunFolder.open(on_several_workers / name).execution.workers > 1
    assert_same_weights(on_several_workers / name, runs[name], 1e-3)
    for found, wanted in zip(course(on_several_workers / name), course(runs[name]), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4, abs=2e-3)


@every_model
def test_filters_hold_on_several_workers(name, on_several_workers, tmp_path):
    found = pq.read_table(on_several_workers / f"{name}.parquet")
    wanted = lists_of(on_several_workers / name, tmp_path / "lists.parquet", 5, allow=ALLOW, deny=DENY)
    assert found.drop_columns(["item", "score"]) == wanted.drop_columns(["item", "score"])
    assert set(found["item"].to_pylist()) <= {*ALLOW} - {*DENY}
    np.testing.assert_allclose(found["score"], wanted["score"], rtol=1e-4, atol=1e-5)


@every_model
def test_a_filter_removes_items_and_changes_no_score(name, tastes, runs, tmp_path):
    def lists(k, **filters):
        return lists_of(runs[name], tmp_path / "lists.parquet", k, overwrite=True, **filters)

    scores = scores_of(lists(1000, repeats=True))
    assert scores.shape == (USERS, ITEMS)  # the last, short block is there, and padding is not
    assert np.isfinite(scores).all()
    unseen = scores.copy()
    unseen[*zip(*events(tastes, EVERYTHING), strict=True)] = np.nan
    assert_best_of(lists(3, deny=DENY), only(unseen, {*range(ITEMS)} - {*DENY}), 3)
    assert_best_of(lists(10, allow=[0, 1]), only(unseen, [0, 1]), 10)
    assert_best_of(lists(5, allow=ALLOW, deny=DENY, repeats=True), only(scores, {*ALLOW} - {*DENY}), 5)


@pytest.mark.parametrize("name", [name for name in models.MODELS if name not in WITHOUT_COLD_USERS])
def test_filters_hold_for_histories_and_end_with_the_request(name, runs, tmp_path):
    loaded = dist_iova.load(runs[name])
    filtered = loaded.recommend(HISTORIES, 5, allow=ALLOW, deny=DENY, repeats=True)  # first, so that it fills any cache
    assert_best_of(filtered, only(scores_of(loaded.recommend(HISTORIES, 1000, repeats=True)), {*ALLOW} - {*DENY}), 5)
    popular = np.argsort(-runs[name].item_counts[[3, 4]], kind="stable") + 3
    log = pa.table({"user": [0, 1], "item": [3, ITEMS]})
    for table in (
        loaded.recommend([[3], [ITEMS]], 10, allow=[3, 4]),
        lists_of(runs[name], tmp_path / "lists.parquet", 10, history=log, allow=[3, 4]),
    ):
        wanted = {"user": [0, 1, 1], "item": [4, *popular], "popular": [False, True, True]}
        assert table.select(list(wanted)).to_pydict() == wanted


@every_model
def test_similar_items_and_users_are_the_nearest_or_are_clearly_refused(name, tastes, runs):
    loaded = dist_iova.load(runs[name])
    assert vectors.has_vectors(runs[name]) == (name not in WITHOUT_VECTORS)
    if name in WITHOUT_VECTORS:
        for users in (True,) if name in ("ease", "item-knn", "item-ridge") else (True, False):
            with pytest.raises(dist_iova.InputError, match=f"{name} has n.* vector"):
                loaded.similar(users=users)
        return
    sides = vectors.run_vectors(runs[name], tastes, np.arange(USERS))
    for users, side in enumerate(sides):
        if name in BEYOND_VECTORS and not users:
            assert loaded.similar(k=4)["similar"] == loaded.recommend([[item] for item in range(ITEMS)], 4)["item"]
            continue
        unit = side / np.linalg.norm(side, axis=1, keepdims=True)
        cosines = unit @ unit.T - 3 * np.eye(len(unit))
        one, other, _, score = (column.to_numpy() for column in loaded.similar(k=4, users=bool(users)).columns)
        np.testing.assert_allclose(score, -np.sort(-cosines)[:, :4].flatten(), atol=1e-5)
        np.testing.assert_allclose(score, cosines[one, other], atol=1e-5)


@every_model
def test_the_item_named_as_a_reason_is_among_those_whose_removal_costs_most(name, tastes, runs):
    loaded = dist_iova.load(runs[name])
    if name in (*WITHOUT_COLD_USERS, "mf"):
        with pytest.raises(dist_iova.InputError, match="do not explain"):
            loaded.recommend(users=[0], explain=True)
        return
    histories = [[item for user, item in events(tastes, EVERYTHING) if user == wanted] for wanted in range(8)]
    if name in NOT_PERSONAL:
        assert set(loaded.recommend(histories, explain=True)["reason"].to_pylist()) == {"popular"}
    else:
        assert np.mean(shares_outdone(loaded, histories)) > 0.7  # by chance it would be 0.5


@pytest.mark.parametrize("name", ["ease", "item-knn", "item-ridge"])
def test_similar_items_follow_the_weights_between_items(name, runs):
    weights = weights_of(runs[name])
    if name == "ease":
        table = weights["weight.values"][:, :ITEMS]
    elif name == "item-ridge":
        source, target, values = dist_iova.load(runs[name]).model.item_item.by_source.valued_entries()
        table = torch.zeros(ITEMS, ITEMS).index_put_((source, target), values)
    else:
        table = torch.zeros(ITEMS, ITEMS).scatter_add(1, weights["neighbours"].long(), weights["similarities"])
    assert_best_of(dist_iova.load(runs[name]).similar(k=1000), np.where(table > 0, table, np.nan), 1000)


@every_model
def test_exported_vectors_give_the_scores_or_say_that_they_do_not(name, runs, tmp_path):
    out = tmp_path / "export"
    if name in WITHOUT_VECTORS:
        with pytest.raises(dist_iova.InputError, match=f"{name} has no vectors"):
            dist_iova.export(runs[name], out, only="items")
        return
    manifest = dist_iova.export(runs[name], out, only=["items", "users"])
    users, items = (pq.read_table(out / f"{side}.parquet") for side in ("users", "items"))
    assert (users["user"].to_pylist(), items["item"].to_pylist()) == ([*range(USERS)], [*range(ITEMS)])
    assert users["vector"].type == items["vector"].type == pa.list_(pa.float32(), manifest["dimensions"])
    products = np.stack(users["vector"].to_numpy()) @ np.stack(items["vector"].to_numpy()).T
    scores = scores_of(lists_of(runs[name], tmp_path / "lists.parquet", ITEMS, repeats=True))
    assert np.allclose(products, scores, atol=1e-4) == manifest["vectors_give_the_ranking"]
    assert manifest["vectors_give_the_ranking"] == (name not in BEYOND_VECTORS)


def padded(histories):
    return np.array([[*history, *[-1] * (ITEMS - len(history))] for history in histories])


@every_model
def test_the_traced_model_gives_the_scores_or_onnx_is_clearly_refused(name, runs, tmp_path):
    if name in WITHOUT_ONNX:
        with pytest.raises(dist_iova.InputError, match=f"{name} .*cannot .*ONNX"):
            dist_iova.export(runs[name], tmp_path / "export", only="onnx")
        assert not list(tmp_path.iterdir())
        return
    wanted = scores_of(dist_iova.load(runs[name]).recommend(HISTORIES, ITEMS, repeats=True))
    np.testing.assert_allclose(Scorer(runs[name])(torch.from_numpy(padded(HISTORIES))), wanted, atol=1e-4)


@pytest.mark.parametrize("name", ["iova-plus", "enmf"])  # every traced operation; an export takes seconds
def test_onnxruntime_gives_the_scores(name, runs, tmp_path):
    dist_iova.export(runs[name], tmp_path)
    session, loaded = onnxruntime.InferenceSession(tmp_path / "model.onnx"), dist_iova.load(runs[name])
    assert json.loads((tmp_path / "item_ids.json").read_text()) == [str(item) for item in range(ITEMS)]
    assert b"dist_iova/" not in (tmp_path / "model.onnx").read_bytes()  # no path of this machine
    nothing = rows_of([])
    items, scores = loaded.model.rank(nothing, Constraints(nothing), ITEMS)
    wanted = np.r_[scores_of(loaded.recommend(HISTORIES, ITEMS, repeats=True)), scores[:, items[0].argsort()]]
    batch = padded([*HISTORIES, [ITEMS, -7]])
    for history, rows in ((batch, wanted), (batch[1:2, :1], wanted[1:2]), (batch[:1, :0], wanted[3:])):
        np.testing.assert_allclose(session.run(None, {"history": history})[0], rows, atol=1e-4, equal_nan=False)


def test_a_model_that_escapes_the_filters_or_the_tracer_is_refused(runs, tmp_path, monkeypatch):
    def lists(self, history, seen, k):
        own_bias = torch.where(torch.arange(len(self.head.bias.padded)) < ITEMS, 0, -torch.inf)
        items, scores = self.ops.top_k(self.embed(history), self.head.weight.padded, own_bias, seen.excluded, k)
        return Ranking(items, scores - scores[:, :1])

    monkeypatch.setattr(models.MODELS["mult-dae"], "lists", lists, raising=False)
    with pytest.raises(dist_iova.InputError, match="--deny cannot hold"):
        dist_iova.recommend(runs["mult-dae"], tmp_path / "lists.csv", ITEMS, deny=[0])
    with pytest.raises(dist_iova.InputError, match="traced scores differ"):
        dist_iova.export(runs["mult-dae"], tmp_path / "export")
    assert not list(tmp_path.iterdir())


def test_every_run_reloads_in_a_new_process_with_the_scores_that_it_trained_to(tastes, runs):
    script = """
import json, sys, numpy as np, torch
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import VALIDATION
from dist_iova.evaluation.ranking import tally_lists
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder

alone = Group(torch.device("cpu"))
for run in map(RunFolder.open, sys.argv[1:]):
    matrix, model = run.training_store().matrix, run.load_model(alone)
    users = np.flatnonzero(matrix.lengths(VALIDATION))
    loader = BatchLoader(matrix, alone.device, ratings=model.reads_ratings)
    tally = tally_lists(model, loader, users, VALIDATION, alone, repeats=model.validates_with_repeats)
    print(json.dumps(tally.means(len(users), alone)))
"""
    printed = isolated(sys.executable, "-c", script, *(run.path for run in runs.values())).stdout.splitlines()
    for run, line in zip(runs.values(), printed, strict=True):
        best = run.metrics()[run.best_epoch - 1]
        assert {f"validation/{key}": value for key, value in json.loads(line).items()}.items() <= best.items()


@every_model
def test_an_empty_history_gets_finite_scores(name, runs):
    nothing = rows_of([], [3])
    ranking = runs[name].load_model(Group(CPU)).rank(nothing, Constraints(nothing), 5)
    assert ranking.scores.isfinite().all()
    assert ranking.items.min() >= 0


@every_model
def test_a_history_is_served_from_itself_alone_or_clearly_refused(name, runs, tmp_path):
    loaded, history = dist_iova.load(runs[name]), [0, 5, 10, 15]
    if name in WITHOUT_COLD_USERS:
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
