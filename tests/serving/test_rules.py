"""What a list may never hold, and what a history is, by every way of asking."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_iova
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
