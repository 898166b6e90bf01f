"""What a list may never hold, and what a history is, by every way of asking."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from itertools import product

import numba
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import dist_iova
from dist_iova.models.base import Model
from dist_iova.preparing.synthetic import timed_log
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.id_index import IdIndex
from dist_iova.storage.files import sha256
from dist_iova.storage.output import reserve_output
from dist_iova.store.matrix import EVERYTHING
from helpers import SMALL, events


def pairs(table):
    return list(zip(table["user"].to_pylist(), table["item"].to_pylist(), strict=True))


def log_of(rows):
    return pa.table(dict(zip(("user", "item"), zip(*rows, strict=True), strict=True)))


@pytest.fixture
def listed(tmp_path):
    def listed(run, k, **options):
        dist_iova.recommend(run, tmp_path / "lists.parquet", k, overwrite=True, **options)
        return pq.read_table(tmp_path / "lists.parquet")

    return listed


def test_a_test_file_is_neither_read_nor_hidden(store, listed, tmp_path):
    rows = sorted(pair for pair in events(store, EVERYTHING) if pair[0] < 200)
    log, future = log_of(rows[::2]), log_of(rows[1::2])
    data = dist_iova.prepare(log, tmp_path / "data", test=future)
    run = dist_iova.train(data, tmp_path / "run", settings=SMALL | {"train.epochs": 1}, quiet=True)
    for repeats in (False, True):
        lists = listed(run, 20, repeats=repeats)
        assert pairs(lists) == pairs(listed(run, 20, history=log, repeats=repeats))
        assert pairs(lists) == pairs(dist_iova.load(run).recommend(users=data.user_ids, k=20, repeats=repeats))
        assert set(pairs(lists)) & set(pairs(future))
    dist_iova.export(run, tmp_path / "own", only="users")
    dist_iova.export(run, tmp_path / "log", only="users", data=dist_iova.prepare(log, tmp_path / "other", split="none"))
    assert pq.read_table(tmp_path / "own/users.parquet") == pq.read_table(tmp_path / "log/users.parquet")


@pytest.fixture(scope="module", params=[True, False], ids=["refit", "no-refit"])
def shop(request, tmp_path_factory):
    """A log with times, quantities and ratings, its store and its run. User 100 likes nothing."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    log = timed_log(100, 60, 3000).to_pandas()
    log = log.assign(rating=1 + (log.user * 7 + log.item) % 5, units=rng.integers(1, 4, len(log)))
    returned = log[log.rating == 5].sample(30, random_state=0).assign(units=-1, time=log.time.max())
    log = pd.concat([log, returned, log[:40].assign(user=100, rating=1)]).rename(columns={"units": "how many"})
    store = dist_iova.prepare(log, folder / "data", min_rating=3, weight="how many")
    run = dist_iova.train(store, folder / "run", settings=SMALL | {"train.epochs": 1}, refit=request.param, quiet=True)
    return log, store, run


@pytest.mark.parametrize("repeats", [False, True])
def test_a_history_means_the_same_everywhere_and_what_was_disliked_is_never_listed(shop, listed, repeats):
    log, store, run = shop
    loaded, own = dist_iova.load(run), listed(run, 60, repeats=repeats)
    given = listed(run, 60, history=log, repeats=repeats)
    assert given.to_pydict() == loaded.recommend(log, 60, repeats=repeats).to_pydict()
    assert own == loaded.recommend(users=store.user_ids, k=60, repeats=repeats)
    assert pairs(own) == [pair for pair in pairs(given) if pair[0] in set(store.user_ids.to_pylist())]
    disliked = pa.table(log[(log.rating < 3) | (log["how many"] < 0)])
    assert not set(pairs(disliked)) & set(pairs(given))
    assert bool(set(pairs(pa.table(log))) & set(pairs(given))) == repeats


def test_a_user_whom_a_filter_dropped_is_not_given_their_own_items(shop, tmp_path):
    log, _, run = shop
    store = dist_iova.prepare(log, tmp_path / "data", min_rating=3, min_user=10, min_item=5, split="held-out-users")
    assert 1 < len(store.user_ids) < 100
    for each in (run, dist_iova.train(store, tmp_path / "run", model="pop", quiet=True)):
        lists = pairs(dist_iova.load(each).recommend(users=range(102), k=60))
        assert {100, 101} <= {user for user, _ in lists}
        assert not set(lists) & set(pairs(pa.table(log)))


def test_an_export_says_what_each_user_disliked(shop, listed, tmp_path):
    _, store, run = shop
    assert dist_iova.export(run, tmp_path / "export", only="users")["reading"]["min_rating"] == 3
    rows = pq.read_table(tmp_path / "export/users.parquet").to_pylist()
    every = set(product(store.user_ids.to_pylist(), run.served.item_ids.to_pylist()))
    hidden = every - set(pairs(listed(run, 60, repeats=True)))
    assert {(row["user"], item) for row in rows for item in row["disliked"]} == hidden != set()


def test_a_user_whose_rows_are_all_dropped_gets_popular_items_and_is_counted(shop, tmp_path):
    log, _, run = shop
    rows, popular = log[log.user == 100], dist_iova.load(run).recommend([[]], 60)["item"].to_pylist()
    summary = dist_iova.recommend(run, tmp_path / "lists.parquet", 60, history=rows)
    assert (summary["users"], summary["users_with_no_known_item"], summary["popular_lists"]) == (1, 1, 1)
    found = pq.read_table(tmp_path / "lists.parquet")["item"].to_pylist()
    assert found == [item for item in popular if item not in set(rows["item"])]
    assert not dist_iova.recommend(run, tmp_path / "all.parquet", history=rows, min_rating=1)["popular_lists"]


def test_times_and_weights_reach_the_model_from_every_source(shop, listed, monkeypatch):
    def rank(model, history, *arguments, rank=Model.rank):
        for rows in (history, history.events):
            columns = [column for column in (rows.items, rows.weights, rows.times) if column is not None]
            read.append([[column[start:stop].tolist() for column in columns] for _, start, stop in rows.spans])
        return rank(model, history, *arguments)

    (log, store, run), read = shop, []
    monkeypatch.setattr(Model, "rank", rank)
    log, users = log[log.user.isin(store.user_ids.to_pylist())], store.user_ids.to_pylist()
    listed(run, 1)
    listed(run, 1, history=log)
    dist_iova.load(run).recommend(log)
    dist_iova.load(run).recommend(users=users)
    assert read == read[:2] * 4
    _, weights, times = read[1][users.index(7)]
    assert set(zip(weights, times, strict=True)) <= set(
        log[log.user == 7][["how many", "time"]].itertuples(False, None)
    )
    assert max(weights) > 1

    loaded, (items, weights, times) = dist_iova.load(run), read[1][users.index(7)]
    ids = loaded.items.ids.take(items).to_pylist()
    dates = [datetime.fromtimestamp(time, UTC).replace(tzinfo=None) for time in times]
    loaded.recommend([list(zip(ids, dates, weights, strict=True))[::-1], ids[::-1]])
    (timed, untimed), (timed_events, untimed_events) = read[-2:]
    assert (timed, timed_events) == (read[0][users.index(7)], [items, weights, times])
    assert (untimed[0], untimed_events[0]) == (sorted(set(items)), items[::-1])
    assert np.isnan(untimed_events[-1]).all()
    loaded.recommend(log[["user", "item"]])
    assert np.isnan(read[-1][0][-1]).all()


@pytest.mark.parametrize("entry", [(1, "monday"), (1, 1.7e12), (1, 5, -1), {"item": 1, "rating": 2}, (1, 5), [1, 5]])
def test_a_malformed_event_is_refused(run, entry):
    with pytest.raises(dist_iova.InputError, match=r"is not an|every event a time"):
        dist_iova.load(run).recommend([[2, entry]])


def test_lists_in_csv_are_read_back_with_their_ids(listed, tmp_path):
    ids = ["+4915", "=1+1", "'=x", "'quoted", "-7", "@a"]
    store = dist_iova.prepare(pa.table({"user": ids, "item": ids}), tmp_path / "data", split="none")
    run, out = dist_iova.train(store, tmp_path / "run", model="pop", quiet=True), tmp_path / "lists.csv"
    dist_iova.recommend(run, out, 3)
    everything, written = set(pairs(listed(run, 6, repeats=True))), set(pairs(listed(run, 3)))
    assert events(dist_iova.prepare(out, tmp_path / "again", split="none"), EVERYTHING) == written
    assert set(pairs(listed(run, 6, repeats=True, exclude=out))) == everything - written
    assert set(listed(run, 6, repeats=True, allow=out)["item"].to_pylist()) == {item for _, item in written}


def test_an_exclusion_file_may_have_no_rows(run, listed, tmp_path):
    (tmp_path / "pairs.csv").write_text("user,item\n")
    assert listed(run, 2, exclude=tmp_path / "pairs.csv") == listed(run, 2)


def test_a_loaded_run_looks_users_up(run, listed):
    everyone, loaded = pairs(listed(run, 3)), dist_iova.load(run)
    found = loaded.recommend(users=["nobody", "7", "nemo", "2"], k=3)
    popular = loaded.recommend([[]], 3)["item"].to_pylist()
    seven, two = ([item for user, item in everyone if user == wanted] for wanted in (7, 2))
    assert found["item"].to_pylist() == popular + seven + popular + two
    assert found["user"].to_pylist()[::3] == ["nobody", "7", "nemo", "2"]
    assert found["popular"].to_pylist()[::3] == [True, False, True, False]


@pytest.mark.parametrize("repeats", [False, True])
def test_excluded_pairs_leave_only_their_own_users_lists(run, listed, repeats, tmp_path):
    before = pairs(listed(run, 6, repeats=repeats))
    banned = [pair for place, pair in enumerate(before) if pair[0] in (3, 600) and place % 2]
    left = [pair for pair in before if pair not in banned]
    wanted = [pair for user in range(601) for pair in [each for each in left if each[0] == user][:3]]
    (tmp_path / "pairs.csv").write_text("user,item\n3,mystery\n" + "".join(f"{u},{i}\n" for u, i in banned))
    by_user = {user: [item for each, item in banned if each == user] for user in (3, 600)}
    for exclude in (tmp_path / "pairs.csv", by_user):
        assert pairs(listed(run, 3, exclude=exclude, repeats=repeats)) == wanted
        assert pairs(dist_iova.load(run).recommend(users=range(601), k=3, exclude=exclude, repeats=repeats)) == wanted


def test_popular_lists_obey_exclusions(run):
    loaded = dist_iova.load(run)
    one, two, three = loaded.recommend([[]], 3)["item"].to_pylist()
    found = loaded.recommend([[], [], []], 2, allow=[one, two, three], exclude={1: [one], 2: [one, three]})
    assert pairs(found) == [(0, one), (0, two), (1, two), (1, three), (2, two)]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"deny": ["50.0"]}, "'50.0', where the run has the item '50'"),
        ({"deny": [7, "050"]}, "'050', where the run has the item '50'"),
        ({"allow": [7, " 50"]}, "' 50', where the run has the item '50'"),
        ({"deny": [f"sku-{number}" for number in range(10)]}, "10 ids, such as 'sku-0', and none is known"),
        ({"deny": {47: ["23"]}}, "Give that as exclude="),
        ({"allow": {47: ["23"]}}, "is a dict"),
        ({"deny": [(47, "23")]}, "is not an id"),
        ({"exclude": {7: ["50.0"]}}, "where the run has the item '50'"),
        ({"exclude": {"7.0": [50]}}, "where the run has the user '7'"),
        ({"exclude": {7: "50"}}, "Give a list of item ids"),
    ],
)
def test_a_filter_that_is_plainly_a_mistake_is_refused(run, filters, message, tmp_path):
    with pytest.raises(dist_iova.InputError, match=message):
        dist_iova.recommend(run, tmp_path / "lists.csv", **filters)
    with pytest.raises(dist_iova.InputError, match=message):
        dist_iova.load(run).recommend({7: [1]}, **filters)
    assert not list(tmp_path.iterdir())


def test_unknown_ids_that_may_be_new_items_are_only_counted():
    index, new = IdIndex(pa.array(["85A", "85a", "71B"]), "item"), [f"new-{number}" for number in range(50)]
    assert index.match(new[:9], "--deny", needed=False).unknown == 9
    assert index.match(["85A", *new], "--deny", needed=False).unknown == 50
    assert index.match(["85A", "71b"], "--deny", needed=False).unknown == 1  # case tells this run's items apart


def test_standing_filters_hold_for_every_call_and_a_call_can_only_narrow_them(run):
    loaded = dist_iova.load(run, allow=[1, 2, 3, 4], deny=[4])
    assert set(loaded.recommend([[9], []])["item"].to_pylist()) == {1, 2, 3}
    assert set(loaded.recommend([[9]], allow=[2, 3, 4, 5], deny=[3])["item"].to_pylist()) == {2}
    assert set(loaded.recommend([[9]])["item"].to_pylist()) == {1, 2, 3}
    assert set(loaded.similar([9])["similar"].to_pylist()) == {1, 2, 3}


@pytest.mark.parametrize("model", ["iova", "item-knn"])
def test_similar_filters_before_it_chooses(store, run, model, tmp_path):
    if model != "iova":
        run = dist_iova.train(store, tmp_path / "run", model=model, settings={"train.epochs": 1}, quiet=True)
    nearest = dist_iova.load(run).similar([9], 5)["similar"].to_pylist()
    dist_iova.similar(run, tmp_path / "similar.parquet", 3, ids=[9], deny=nearest[:2])
    assert pq.read_table(tmp_path / "similar.parquet")["similar"].to_pylist() == nearest[2:]


def test_calls_on_a_loaded_run_do_not_take_turns(run, monkeypatch):
    loaded, both_ranking = dist_iova.load(run, device="cpu"), threading.Barrier(2, timeout=30)
    rank = loaded.model.rank
    monkeypatch.setattr(loaded.model, "rank", lambda *arguments: (both_ranking.wait(), rank(*arguments))[1])
    with ThreadPoolExecutor(2) as pool:
        lists = list(pool.map(lambda item: loaded.recommend([[0]], allow=[item])["item"].to_pylist(), (1, 2)))
    assert lists == [[1], [2]]


def test_a_call_on_a_new_thread_keeps_to_torchs_thread_count(run, monkeypatch):
    loaded = dist_iova.load(run, device="cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loaded.recommend, [[0]]).result()
        assert pool.submit(numba.get_num_threads).result() == 1


WRITERS = {
    "lists.csv": dist_iova.recommend,
    "similar.csv": dist_iova.similar,
    "export": lambda run, out, **options: dist_iova.export(run, out, only="items", **options),
}


@pytest.mark.parametrize("name", [*WRITERS, "load"])
def test_an_unfinished_run_is_served_only_when_it_is_asked_for(run, name, tmp_path):
    killed = shutil.copytree(run.path, tmp_path / "killed")
    replace(RunFolder.open(killed), finished=False)._write_manifest()
    use = WRITERS.get(name, lambda run, out, **options: dist_iova.load(run, **options))
    with pytest.raises(dist_iova.InputError, match="did not finish"):
        use(killed, tmp_path / name)
    assert list(tmp_path.iterdir()) == [killed]
    assert use(killed, tmp_path / name, unfinished=True)


@pytest.mark.parametrize("name", WRITERS)
def test_a_second_writer_is_refused(run, name, tmp_path):
    with reserve_output(tmp_path / name, folder=name == "export"), pytest.raises(dist_iova.InputError, match=name):
        WRITERS[name](run, tmp_path / name)


def test_an_exports_manifest_has_the_checksum_of_every_file(run, tmp_path):
    dist_iova.export(run, tmp_path / "export", only=["items", "users"])
    listed = json.loads((tmp_path / "export/export.json").read_text())["sha256"]
    assert listed == {name: sha256(tmp_path / "export" / name) for name in ("items.parquet", "users.parquet")}


def test_excluded_pairs_may_be_written_as_a_data_frame_writes_numbers(run, tmp_path):
    loaded = dist_iova.load(run)
    first, second = loaded.recommend(users=[7], k=2)["item"].to_pylist()
    (tmp_path / "pairs.csv").write_text(f"user,item\n7.0,{first}.0\n")
    assert loaded.recommend(users=[7], k=1, exclude=tmp_path / "pairs.csv")["item"].to_pylist() == [second]
