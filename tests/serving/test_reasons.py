"""The default model taken apart, with and without times: reasons, similar items and candidates from an index."""

import csv
import runpy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch

import dist_iova
from dist_iova.preparing.synthetic import timed_log
from dist_iova.serving import reasons
from dist_iova.serving.histories import short_histories
from dist_iova.serving.lists import load_for_ranking, write_lists
from dist_iova.serving.terms import UserTerms
from helpers import ALONE, ROOT, on_ranks, shares_outdone

SMALL = {"train.epochs": 3, "train.device": "cpu", "model.latent": 12, "model.neighbours": 16}
USERS, ITEMS = 300, 150
LOG = timed_log(USERS, ITEMS, 9000).to_pandas().sort_values("time")
EVENTS = [list(zip(own.item, own.time, strict=True)) for _, own in LOG.groupby("user")]
NAMED = "because_1", "because_2", "because_3"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("runs"), {}
    table = pa.table({"item": range(ITEMS), "title": [f"={item}" for item in range(ITEMS)]})
    table = table.append_column("reason", pa.array(np.arange(ITEMS) % 3))
    for split in ("next-period", "per-user"):
        store = dist_iova.prepare(LOG, folder / f"{split}-data", split=split, items=table)
        runs[split] = dist_iova.train(store, folder / split, settings=SMALL, refit=False, quiet=True)
    return runs


@pytest.fixture(scope="module", params=["next-period", "per-user"])
def run(request, runs):
    return runs[request.param]


def test_removing_the_named_item_lowers_the_score_more_than_removing_another(run):
    shares = shares_outdone(dist_iova.load(run), EVENTS[:20])
    assert len(shares) > 100
    assert np.mean(shares) > 0.85  # by chance it would be 0.5


def test_a_row_is_a_repeat_a_trend_or_due_to_items_of_the_history(run, monkeypatch):
    loaded, histories = dist_iova.load(run), [*EVENTS[:20], []]
    table = loaded.recommend(histories, 30, repeats=True, explain=True)
    assert table.drop_columns(["reason", *NAMED]) == loaded.recommend(histories, 30, repeats=True)
    usual = {row["item"]: row["score"] for row in loaded.recommend([[]], ITEMS).to_pylist()}
    trend = "trend" if run.data.summary.periods else "popular"
    for row in table.to_pylist():
        own, named = (
            {item for item, _ in histories[row["user"]]},
            [row[name] for name in NAMED if row[name] is not None],
        )
        if row["item"] in own:
            assert (row["reason"], named) == ("repeat", [])
        elif usual[row["item"]] >= list(usual.values())[row["rank"] - 1] or not named:
            assert (row["reason"], named) == (trend, [])
        else:
            assert (row["reason"], len(own.intersection(named))) == ("history", len(named))
    assert set(table["reason"].to_pylist()) == {"history", "repeat", trend}
    monkeypatch.setattr(reasons, "_VALUES_AT_ONCE", 1)
    assert loaded.recommend(histories, 30, repeats=True, explain=True) == table


def test_the_command_names_the_reasons_safely_under_any_rule(run, call, tmp_path):
    assert (
        call("recommend", run.path, "--out", "lists.csv", "--explain", "--titles", "--per", "reason", "-k", 2)[0] == 0
    )
    with (tmp_path / "lists.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["user"] == "7" and row["item_reason"] == "1"]
    alone = dist_iova.load(run).recommend(users=[7], k=2, where={"reason": 1}, explain=True).to_pylist()
    assert [row["because_1"] for row in rows] == [str(row["because_1"]) for row in alone]
    assert [row["because_1_title"] for row in rows] == [f"'={row['because_1']}" for row in alone]


def write_on_ranks(group, runs, folder):
    for name, run in runs.items():
        for layout in ("users", "items"):
            model, out = load_for_ranking(run, layout, group), folder / f"{name}-{layout}-{group.size}.parquet"
            write_lists(run, model, run.training_store(), out, 5, group, explain=True)


def test_two_workers_give_the_reasons_that_one_does(runs, tmp_path):
    write_on_ranks(ALONE, runs, tmp_path)
    on_ranks(2, tmp_path, write_on_ranks, runs, tmp_path)
    for name in runs:
        one, *two = (pq.read_table(tmp_path / f"{name}-{how}.parquet") for how in ("users-1", "users-2", "items-2"))
        assert [table.drop_columns("score") for table in two] == [one.drop_columns("score")] * 2


def test_similar_items_are_the_list_of_a_history_with_that_item_alone(run):
    loaded = dist_iova.load(run)
    found, wanted = loaded.similar([4, 9], 8, deny=[14, 19]), loaded.recommend({4: [4], 9: [9]}, 8, deny=[14, 19])
    assert found.columns == wanted.columns[:4]


def test_a_caller_may_be_in_inference_mode(run):
    wanted = dist_iova.load(run).recommend([[4]], explain=True)
    with torch.inference_mode():
        loaded = dist_iova.load(run)
        assert loaded.recommend([[4]], explain=True) == wanted
    assert loaded.recommend([[4]], explain=True) == wanted


def test_a_one_item_history_gets_no_taste_in_trends_beyond_those_of_real_users(runs):
    loaded = dist_iova.load(runs["next-period"], device="cpu")
    model = loaded.model
    (histories,) = loaded.look_up(range(USERS)).batches(model, [np.arange(USERS)])
    alone, bounds = short_histories(torch.arange(model.catalogue.items)), model.temporal.blend.taste_bounds
    kept, (least, most) = UserTerms.of(model, alone).blend.tastes[:, 1:], bounds.clone()
    bounds.copy_(torch.tensor([[-torch.inf], [torch.inf]]))
    free, real = (UserTerms.of(model, rows).blend.tastes[:, 1:] for rows in (alone, histories))
    assert kept.equal(free.clamp(least, most))
    assert not kept.equal(free)
    assert (most - least < 6 * real.std(0)).all()


def test_the_dense_and_the_sparse_products_make_up_the_score(run, tmp_path):
    manifest = dist_iova.export(run, tmp_path, only=["items", "users"])

    def vectors(side):
        table = pq.read_table(tmp_path / f"{side}.parquet")
        indices, values = (table[name].combine_chunks() for name in ("sparse_indices", "sparse_values"))
        sparse = sp.csr_array(
            (values.values, indices.values, indices.offsets), (len(table), manifest["sparse_dimensions"])
        )
        return np.stack(table["vector"].to_numpy()).reshape(-1, manifest["dimensions"]), sparse.toarray()

    dense, sparse = (users[7] @ items.T for users, items in zip(vectors("users"), vectors("items"), strict=True))
    lists = dist_iova.load(run).recommend(users=[7], k=ITEMS)
    dense, sparse, scores = dense[lists["item"]], sparse[lists["item"]], lists["score"].to_numpy()
    if run.data.summary.periods:
        terms, scores = np.log1p(sparse.clip(min=0))[:, None], scores - dense
    else:
        terms = np.c_[sparse, (1 + np.exp(-dense)) ** -run.config.model.power]
    np.testing.assert_allclose(terms @ np.linalg.lstsq(terms, scores)[0], scores, atol=1e-3)


def test_the_recipe_for_a_vector_index_finds_the_top_ten(run):
    ((share, candidates),) = runpy.run_path(ROOT / "benchmarks/candidates.py")["shares_found"](run.path, (15,))
    assert share > 0.95
    assert candidates <= 30
