"""The default model on a log with times: its blend, its refit, and `evaluate` beside the baselines."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import dist_iova
from dist_iova.cli.common import show_metrics
from dist_iova.errors import InputError
from dist_iova.ops.constraints import Constraints
from dist_iova.preparing.synthetic import timed_log
from dist_iova.runs.folder import RunFolder
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import TRAIN
from dist_iova.store.views import until_validation
from dist_iova.training.backtest import at_test_cut, backtest
from helpers import ALONE, CPU, distance, on_ranks, trainer_for, weights_of

SMALL = {"train.epochs": 3, "train.device": "cpu", "model.latent": 12, "model.neighbours": 16}
LOG = timed_log(300, 150, 9000).to_pandas()
LOG["quantity"] = 1 + LOG.index % 4
OPTIONS = {"window": "10d", "weight": "quantity"}


def train(store, out, **options):
    return dist_iova.train(store, out, **{"settings": SMALL, "quiet": True} | options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return dist_iova.prepare(LOG, tmp_path_factory.mktemp("store"), **OPTIONS)


@pytest.fixture(scope="module")
def run(store, tmp_path_factory):
    return train(store, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def with_repeats(run):
    return dist_iova.evaluate(run, repeats=True)


def lists_of(run, out, k=10, **options):
    dist_iova.recommend(run, out, k, overwrite=True, **options)
    return pd.read_parquet(out)


def assert_same_lists(found, wanted):
    columns = ["user", "item", "score"]
    found, wanted = (table[columns].sort_values(columns[:2], ignore_index=True) for table in (found, wanted))
    pd.testing.assert_frame_equal(found, wanted, check_dtype=False, atol=1e-3)


def test_it_beats_the_baselines_on_new_items_and_with_repeats(run, with_repeats, capsys):
    new = dist_iova.evaluate(run)
    assert new["recent-pop/lead"] > new["recent-pop/margin"] > 0
    assert new["ndcg@10"] - new["recent-pop/ndcg@10"] == pytest.approx(new["recent-pop/lead"])
    assert with_repeats["buy-again/lead"] > with_repeats["buy-again/margin"] > 0
    assert with_repeats["buy-again/ndcg@10"] > with_repeats["recent-pop/ndcg@10"]
    by_length = [new[f"{kind}/users"] * new[f"{kind}/ndcg@10"] for kind in ("short", "long")]
    assert sum(by_length) == pytest.approx(new["users"] * new["ndcg@10"])
    assert run.best_record()["validation/ndcg@10"] > 1.5 * run.metrics()[-2]["validation/ndcg@10"]
    show_metrics(with_repeats)
    assert f"{with_repeats['buy-again/lead']:+.4f} ± {with_repeats['buy-again/margin']:.4f}" in capsys.readouterr().out


def test_buy_again_is_scored_as_its_definition_says(store, tmp_path):
    periods = store.summary.periods
    past, truth = LOG[LOG.time < periods.test], LOG[LOG.time >= periods.test].groupby("user").item.agg(set)
    ages = (past.time.max() - past.time) / store.summary.period
    own, popular = (0.5 ** (ages / 4)).groupby([past.user, past.item]).sum(), (0.5**ages).groupby(past.item).sum()
    gains, scores = 1 / np.log2(np.arange(2, 12)), []
    for user, wanted in truth[truth.index.isin(past.user)].items():
        best = (popular / popular.max() * 1e-4).add(own[user] + 1, fill_value=0).nlargest(10).index
        scores.append(gains[best.isin(wanted)].sum() / gains[: len(wanted)].sum())
    run = train(store, tmp_path, model="buy-again", settings={"model.half_life": 4})
    found = dist_iova.evaluate(run, repeats=True)
    assert (found["users"], found["ndcg@10"]) == (len(scores), pytest.approx(np.mean(scores), abs=1e-4))


def test_noise_after_the_cut_changes_no_scored_list(store, run, tmp_path):
    def scored_lists(run, store):
        model, view = at_test_cut(run, store, ALONE)
        rows = next(BatchLoader(view.matrix, CPU, events=True).blocks([np.arange(view.matrix.users)])).rows(TRAIN)
        items, scores = model.rank(rows, Constraints(rows), 20)
        return view.user_ids.to_pylist(), view.item_ids.to_pylist(), items.tolist(), scores.tolist()

    later, rng, noisy = LOG.time >= store.summary.periods.test, np.random.default_rng(0), LOG.copy()
    for column, most in {"user": 400, "item": 1000, "quantity": 50}.items():
        noisy.loc[later, column] = rng.integers(1, most, later.sum())
    other = dist_iova.prepare(noisy, tmp_path / "store", **OPTIONS)
    assert (other.summary.periods, other.summary.items > store.summary.items) == (store.summary.periods, True)
    assert scored_lists(train(other, tmp_path / "run", refit=False), other) == scored_lists(run, store)


def test_what_is_served_has_seen_the_last_event_and_keeps_the_blend(store, run, tmp_path):
    first, served = weights_of(run), weights_of(run.served)
    assert first["temporal.trends.now"] < store.summary.periods.validation
    assert served["temporal.trends.now"] == LOG.time.max()
    assert all((served[name] == first[name]).all() for name in first if name.startswith("temporal.blend"))
    assert (len(run.metrics()), len(run.served.metrics())) == (3, 1)
    newest = set(LOG.item) - set(LOG.item[LOG.time < store.summary.periods.validation])
    assert len(newest & set(lists_of(run, tmp_path / "lists.parquet").item)) > 5


def test_a_user_with_no_history_gets_what_is_popular_now(store, run):
    counts = (0.5 ** (4 * (LOG.time.max() - LOG.time) / store.summary.period)).groupby(LOG.item).sum()
    found = dist_iova.load(run).recommend([[]], 5)["item"].to_pylist()
    assert found == list(counts.nlargest(5).index) != list(LOG.item.value_counts().index[:5])


@pytest.mark.parametrize("repeats", [False, True])
def test_a_score_depends_on_no_filter_and_no_source_of_histories(run, repeats, tmp_path):
    out = tmp_path / "lists.parquet"
    whole, allow = lists_of(run, out, 1000, repeats=repeats), [3, 70, 120]
    assert len(whole) == LOG.user.nunique() * LOG.item.nunique() - (
        0 if repeats else len(LOG.groupby(["user", "item"]))
    )
    assert_same_lists(lists_of(run, out, allow=allow, repeats=repeats), whole[whole.item.isin(allow)])
    some = LOG[LOG.user < 20].sample(frac=1, random_state=0)
    assert_same_lists(lists_of(run, out, 1000, history=some, repeats=repeats), whole[whole.user < 20])
    assert_same_lists(dist_iova.load(run).recommend(some, 1000, repeats=repeats).to_pandas(), whole[whole.user < 20])


def test_a_history_with_no_times_is_read_in_its_order(run, tmp_path):
    lists = dist_iova.load(run).recommend([[90, 100, 110], [110, 100, 90]], 150).to_pandas()
    log = pd.DataFrame({"user": [0, 1] * 3, "item": [90, 110, 100, 100, 110, 90]})
    assert_same_lists(lists_of(run, tmp_path / "lists.parquet", 150, history=log), lists)
    scores = lists.pivot(index="user", columns="item", values="score")
    assert scores.loc[0, 111] > scores.loc[1, 111]
    assert scores.loc[1, 91] > scores.loc[0, 91]


def test_onnx_takes_times_and_weights_and_agrees_with_recommend(run, tmp_path):
    dist_iova.export(run, tmp_path, only="onnx")
    session, loaded = onnxruntime.InferenceSession(tmp_path / "model.onnx"), dist_iova.load(run)
    ids = pd.Index(map(int, json.loads((tmp_path / "item_ids.json").read_text())))
    some = LOG[LOG.user < 5].sample(frac=1, random_state=0)
    some = some.assign(place=some.groupby("user").cumcount(), index=ids.get_indexer(some.item))
    columns = {"history": ("index", np.int64), "times": ("time", np.float64), "weights": ("quantity", np.float32)}
    inputs = {
        name: some.pivot(index="user", columns="place", values=column).fillna(-1).to_numpy(dtype)
        for name, (column, dtype) in columns.items()
    }
    for given, histories in (
        (inputs, some),
        ({"history": inputs["history"]}, some.groupby("user").item.agg(list).tolist()),
    ):
        wanted = (
            loaded.recommend(histories, 1000, repeats=True)
            .to_pandas()
            .pivot(index="user", columns="item", values="score")
        )
        np.testing.assert_allclose(session.run(None, given)[0], wanted[ids], atol=1e-3)
    assert np.isfinite(session.run(None, {"history": np.array([[-1]])})[0]).all()


def test_the_report_shows_the_baselines(run, with_repeats, tmp_path):
    assert "on new items" in dist_iova.report(run, tmp_path).read_text(encoding="utf-8")
    table = pd.read_csv(tmp_path / "baselines-repeats.csv")
    assert table["buy-again"][0] == pytest.approx(with_repeats["buy-again/ndcg@10"], abs=1e-4)


def test_a_resumed_run_is_the_uninterrupted_one(store, run, tmp_path):
    train(store, tmp_path, settings=SMALL | {"train.epochs": 1})
    again = train(store, tmp_path, resume=True)
    assert (
        distance(weights_of(again), weights_of(run)) == distance(weights_of(again.served), weights_of(run.served)) == 0
    )


def test_a_warm_start_may_come_from_a_run_that_read_no_times(store, tmp_path):
    old = LOG[LOG.time < store.summary.periods.validation]
    start = train(dist_iova.prepare(old, tmp_path / "old", split="per-user"), tmp_path / "start", refit=False)
    assert not any(name.startswith("temporal") for name in weights_of(start))
    found = dist_iova.evaluate(train(store, tmp_path / "run", warm_start=start, refit=False))
    assert found["recent-pop/lead"] > found["recent-pop/margin"]
    with pytest.raises(InputError, match="has no periods"):
        dist_iova.evaluate(start, repeats=True)


def test_an_earlier_period_is_scored_as_if_the_log_had_ended_there(store, run):
    found = dist_iova.evaluate(run, periods=2)
    past, period = LOG[LOG.time < store.summary.periods.validation], store.summary.periods
    new = LOG[LOG.time.between(period.validation, period.test, "left") & LOG.user.isin(past.user)]
    new = new.merge(past, "left_anti", on=["user", "item"])
    assert found["earlier-1/users"] == new.user.nunique()
    assert found["earlier-1/recent-pop/lead"] > found["earlier-1/recent-pop/margin"]
    assert not list(run.path.parent.glob(".*.partial"))
    with pytest.raises(InputError, match="fewer --periods"):
        dist_iova.evaluate(run, periods=50)


def _on_workers(group, store, run, folder):
    for layout in ("users", "items"):
        trainer_for(SMALL | {"parallel.layout": layout}, until_validation(store), group).fit(folder / layout)
    return backtest(RunFolder.open(run), store, group, "items", True, 1, None)


def test_the_number_of_workers_changes_neither_the_blend_nor_the_scores(store, run, with_repeats, tmp_path):
    found = on_ranks(2, tmp_path, _on_workers, store, run.path, tmp_path)
    assert found[0] == found[1] == pytest.approx(with_repeats, abs=2e-3)
    for layout in ("users", "items"):
        assert distance(weights_of(tmp_path / layout), weights_of(run)) < 1e-3
