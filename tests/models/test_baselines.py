"""Each classical model against its definition, in dense float64."""

import re
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch

import dist_iova
from dist_iova.models.factorisation import alternating, enmf
from dist_iova.ops import cpu
from dist_iova.ops.batch import Batch
from dist_iova.ops.fast import FastOps
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.store.matrix import TEST, TRAIN, VALIDATION
from helpers import ALONE, ROOT, events, isolated, rows_of, weights_of

USERS, ITEMS = 90, 70


@pytest.fixture(scope="module")
def ratings():
    touched = planted_tastes(USERS, ITEMS, 2500, 3).toarray()
    return touched * np.random.default_rng(0).uniform(1, 5, touched.shape).astype(np.float32).astype(float)


@pytest.fixture(scope="module")
def whole(ratings, tmp_path_factory):
    return dist_iova.prepare(sp.csr_array(ratings), tmp_path_factory.mktemp("whole"), split="none")


def train(store, out, name, **settings):
    return dist_iova.train(store, out, model=name, settings={"model": settings}, refit=False, quiet=True)


def assert_scores(run, ratings, wanted, tolerance=1e-4):
    """Of every unseen item, for every user, served as a history."""
    table = dist_iova.load(run).recommend(sp.csr_array(ratings), ITEMS)
    user, item, score = (table[column].to_numpy() for column in ("user", "item", "score"))
    assert len(score) == (ratings == 0).sum()
    assert score == pytest.approx(wanted[user, item], abs=tolerance * np.abs(wanted).max())


def test_pop_is_the_exact_count(whole, ratings, tmp_path):
    assert_scores(train(whole, tmp_path, "pop"), ratings, np.tile((ratings > 0).sum(0), (USERS, 1)), 0.0)


def test_ease_is_the_closed_form(whole, ratings, tmp_path):
    x = (ratings > 0).astype(float)
    inverse = np.linalg.inv(x.T @ x + 7 * np.eye(ITEMS))
    assert_scores(
        train(whole, tmp_path, "ease", penalty=7), ratings, x @ (np.eye(ITEMS) - inverse / inverse.diagonal())
    )


@pytest.mark.parametrize("name", ["item-knn", "user-knn"])
@pytest.mark.parametrize(
    "settings",
    [
        {"ratings": "raw", "neighbours": 6, "shrink": 3},
        {"ratings": "centred", "neighbours": 9, "similarity": "pearson"},
        {"neighbours": 500, "threshold": 0.3333, "similarity": "pearson"},
    ],
)
def test_neighbours_are_the_most_similar(name, settings, whole, ratings, tmp_path):
    touched = ratings > 0
    centred = (ratings - ratings.sum(1, keepdims=True) / touched.sum(1, keepdims=True)) * touched
    x = {"raw": ratings, "centred": centred}.get(settings.get("ratings"), touched.astype(float))
    vectors = x.T if name == "item-knn" else x
    if settings.get("similarity") == "pearson":
        similarity = np.corrcoef(vectors)
    else:
        norms = np.linalg.norm(vectors, axis=1)
        similarity = vectors @ vectors.T / (np.outer(norms, norms) + settings["shrink"])
    if name == "item-knn":
        np.fill_diagonal(similarity, 0)
    similarity *= (-similarity).argsort(1).argsort(1) < settings["neighbours"]
    similarity *= similarity > settings.get("threshold", 0)
    assert_scores(
        train(whole, tmp_path, name, **settings), ratings, x @ similarity.T if name == "item-knn" else similarity @ x
    )


def folded_in(items, ratings, system, targets=None):
    """`system` gives a user's matrix from their items' factors."""
    targets = (ratings > 0) if targets is None else targets
    return np.stack(
        [np.linalg.solve(system(items[row > 0]), target @ items) for row, target in zip(ratings, targets, strict=True)]
    )


def test_wmf_reaches_a_point_where_both_sides_are_solved(whole, ratings, tmp_path):
    settings = {"model": {"factors": 6, "penalty": 0.02, "unobserved_weight": 0.3}, "train.epochs": 150}
    run = dist_iova.train(whole, tmp_path, model="wmf", settings=settings, quiet=True)
    users, items = (weights_of(run)[f"{side}.values"].double().numpy() for side in ("users", "items"))

    def solved(others, rows):
        shared = 0.3 * others.T @ others
        return folded_in(
            others, rows, lambda own: shared + own.T @ own + 0.02 * (len(own) + 0.3 * len(others)) * np.eye(6)
        )

    assert items == pytest.approx(solved(users, ratings.T), abs=1e-3)
    assert_scores(run, ratings, solved(items, ratings) @ items.T)


def test_mf_fits_observed_ratings_only(whole, ratings, tmp_path):
    run = train(whole, tmp_path, "mf", factors=5, penalty=2, penalty_per_rating=0, shrink=0)
    items, touched = weights_of(run)["items.values"].double().numpy(), ratings > 0
    means, ridge = ratings.sum(0) / touched.sum(0), 2 * ratings[touched].std() * np.eye(5)
    users = folded_in(items, ratings, lambda own: own.T @ own + ridge, (ratings - means) * touched)
    assert_scores(run, ratings, users @ items.T + means)


def test_mf_is_chosen_and_judged_by_rmse(tmp_path):
    rng = np.random.default_rng(0)
    truth = 3 + rng.normal(size=(300, 2)) @ rng.normal(size=(2, 80)) / 2
    log = sp.csr_array(truth * (rng.random(truth.shape) < 0.5))
    run = train(dist_iova.prepare(log, tmp_path / "data"), tmp_path / "run", "mf", penalty=1, penalty_per_rating=0)
    errors = [record["validation/rmse"] for record in run.metrics()]
    assert run.best_epoch == np.argmin(errors) + 1
    assert dist_iova.evaluate(run)["rmse"] < 0.25 * truth.std()


def test_enmf_has_the_whole_squared_error_and_folds_in_exactly(whole, ratings, tmp_path, monkeypatch):
    run = train(whole, tmp_path, "enmf", factors=6, dropout=0.25, negative_weight=0.4)
    items = weights_of(run)["items.values"].double().numpy()

    def system(own):
        plain = 0.4 * items.T @ items + 0.6 * own.T @ own
        return plain + np.diag(plain.diagonal()) / 3

    assert_scores(run, ratings, folded_in(items, ratings, system) @ items.T, 1e-3)
    model, rows = run.load_model(ALONE), rows_of(*(np.flatnonzero(row).tolist() for row in ratings))
    monkeypatch.setattr(Batch, "dropout", lambda *arguments: 1)
    loss = model.squared_error(Batch(rows, rows, USERS, None, None, 0, model.ops), {})["loss"].item()
    scores = (model.users.values * model.importance).detach().double().numpy() @ items.T
    assert loss == pytest.approx(np.where(ratings > 0, (1 - scores) ** 2, 0.4 * scores**2).sum() / USERS, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "module", "steps"), [("wmf", alternating, "FOLD_IN_STEPS"), ("enmf", enmf, "FOLD_IN_STEPS")]
)
def test_the_fold_in_has_converged_at_the_default_size(name, module, steps, store, tmp_path, monkeypatch):
    run = train(store, tmp_path, name)
    usual = dist_iova.evaluate(run)["ndcg@20"]
    monkeypatch.setattr(module, steps, 80)
    assert usual == pytest.approx(dist_iova.evaluate(run)["ndcg@20"], abs=1e-3)


def test_negatives_are_uniform_over_the_untouched_items():
    histories = [0, 1, 5, 9], [2], [], list(range(1, 10))
    rows = rows_of(*histories)
    row, item = rows.entries()
    drawn = Batch(rows, rows, 4, None, torch.tensor(0), 0, FastOps(cpu)).untouched(row, item, 10, 4000)
    for user in (0, 1, 3):
        shares = drawn[row == user].flatten().bincount(minlength=10) / drawn[row == user].numel()
        wanted = [(item not in histories[user]) / (10 - len(histories[user])) for item in range(10)]
        assert (shares > 0).tolist() == [share > 0 for share in wanted]
        assert shares.tolist() == pytest.approx(wanted, abs=0.02)


@pytest.mark.parametrize(
    ("name", "setting"), [("ease", "penalty"), ("item-knn", "neighbours"), ("user-knn", "neighbours")]
)
def test_validation_chooses_the_main_setting(name, setting, store, tmp_path):
    chosen = train(store, tmp_path / "auto", name)
    tried = {record[f"solve/{setting}"]: record["validation/ndcg@10"] for record in chosen.metrics()}
    fixed = train(store, tmp_path / "fixed", name, **{setting: max(tried, key=tried.get)})
    assert (len(tried) > 2, len(fixed.metrics())) == (True, 1)
    assert dist_iova.evaluate(chosen) == dist_iova.evaluate(fixed)


def test_ease_on_200_000_items_is_refused_with_its_memory(tmp_path):
    store = dist_iova.prepare(
        pa.table({"user": np.arange(200_000) % 50, "item": np.arange(200_000)}), tmp_path / "data"
    )
    with pytest.raises(dist_iova.InputError, match=r"or 160\.0 GB"):
        train(store, tmp_path / "run", "ease")


def test_held_out_users_are_scored_and_never_trained_on(tmp_path):
    log = planted_tastes(400, 90, 9000, 3).tolil()
    log.resize(400, 490)
    log.setdiag(True, 90)  # an item of each user's own
    store = dist_iova.prepare(log.tocsr(), tmp_path / "data", split="held-out-users", held_out_users=60)
    matrix, summary = store.matrix, store.summary
    validation, test = (matrix.lengths(part) > 0 for part in (VALIDATION, TEST))
    assert (summary.training_users, summary.items, summary.dropped["item_of_no_training_user"]) == (
        280,
        370,
        120,
    )
    assert not (validation & test | (validation | test) & matrix.trained).any()
    targets = matrix.lengths(VALIDATION) + matrix.lengths(TEST)
    assert (targets == (targets + matrix.lengths(TRAIN)) // 5)[~matrix.trained].all()

    counts = weights_of(train(store, tmp_path / "pop", "pop"))["counts.values"]
    assert counts.sum() == summary.train == sum(matrix.trained[user] for user, _ in events(store, TRAIN))
    run = train(store, tmp_path / "cdae", "cdae")
    assert (weights_of(run)["users.values"].any(1).numpy() == matrix.trained).all()
    scores = dist_iova.evaluate(run)
    assert (scores["users"], scores["ndcg@10"] > 1.4 * dist_iova.evaluate(tmp_path / "pop")["ndcg@10"]) == (
        test.sum(),
        True,
    )
    assert scores["skipped_users"] == 60 - test.sum()
    with pytest.raises(dist_iova.InputError, match="cannot score users that are held out"):
        train(store, tmp_path / "bpr", "bpr")


def test_the_model_in_the_manual_runs_from_outside_the_package(store, tmp_path):
    source, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "own-models.md").read_text(), re.DOTALL)
    assert len(source.splitlines()) < 40
    (tmp_path / "mine.py").write_text(source)
    command, env = (sys.executable, "-m", "dist_iova"), {"PYTHONPATH": str(tmp_path)}
    isolated(
        *command, "train", store.path, "--out", tmp_path / "run", "--model", "mine:Linear", "model.width=20", env=env
    )
    ndcg = float(re.search(r"ndcg +(\S+)", isolated(*command, "evaluate", tmp_path / "run", env=env).stdout)[1])
    assert ndcg > 1.4 * dist_iova.evaluate(train(store, tmp_path / "pop", "pop"))["ndcg@10"]
    with pytest.raises(dist_iova.InputError, match="PYTHONPATH"):
        dist_iova.load(tmp_path / "run")


def test_a_low_rating_in_a_history_is_low_whoever_else_is_in_the_log(whole, tmp_path):
    loaded = dist_iova.load(train(whole, tmp_path, "mf", penalty=0.5, penalty_per_rating=0))

    def scores(*events):
        log = pa.table(list(zip(*events, strict=True)), ["user", "item", "rating"])
        return pytest.approx(loaded.recommend(log, 3)["score"][:3].to_pylist())

    assert scores((0, 7, 1.0)) == scores((0, 7, 1.0), (1, 8, 5.0)).expected != scores((0, 7, 5.0))
    assert scores((0, 7, None), (1, 8, 2.0)) == loaded.recommend([[7]], 3)["score"].to_pylist()


def test_a_user_is_not_their_own_neighbour(whole, tmp_path):
    dist_iova.recommend(train(whole, tmp_path / "run", "user-knn", neighbours=1), tmp_path / "lists.parquet", 1)
    assert np.median(pq.read_table(tmp_path / "lists.parquet")["score"]) > 0.1
