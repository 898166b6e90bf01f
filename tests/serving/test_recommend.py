import csv
import io
import json
import os
import re
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import dist_iova
from dist_iova import cli
from dist_iova.runs.folder import RunFolder
from dist_iova.serving import histories as loading
from dist_iova.serving.id_index import IdIndex
from dist_iova.serving.output import spelt_for, write_tables
from dist_iova.store.matrix import EVERYTHING, TRAIN
from helpers import SMALL, events, isolated, weights_of

UNESCAPE = r"^'(?='*[=+\-@\t\r])"  # as docs/recommending.md gives it
IOVA = SMALL | {"model.name": "iova"}


@pytest.fixture(scope="module")
def run(store, tmp_path_factory):
    return dist_iova.train(store, tmp_path_factory.mktemp("run"), settings=IOVA, refit=False, quiet=True)


def lists_of(table):
    lists = {}
    for row in table.to_pylist():
        lists.setdefault(row["user"], []).append(row)
    return lists


def written(run, out, k, **options):
    summary = dist_iova.recommend(run, out, k, **options)
    return pq.read_table(out), summary


def train_on(users, items, tmp_path):
    store = dist_iova.prepare(pa.table({"user": users, "item": items}), tmp_path / "data", split="none")
    return dist_iova.train(store, tmp_path / "run", settings=IOVA, refit=False, quiet=True)


@pytest.mark.parametrize("k", [1, 10, 10**9])
def test_lists_are_distinct_sorted_and_unseen_in_any_split(store, run, k, tmp_path):
    table, summary = written(run, tmp_path / "lists.parquet", k)
    assert table.column_names == ["user", "item", "rank", "score", "popular"]
    assert summary["rows"] == len(table)
    known, catalogue, lists = events(store, EVERYTHING), store.item_ids.to_pylist(), lists_of(table)
    assert list(lists) == store.user_ids.to_pylist()
    for user, rows in lists.items():
        unseen = {item for item in catalogue if (user, item) not in known}
        assert len({row["item"] for row in rows} & unseen) == len(rows) == min(k, len(unseen))
        assert [row["rank"] for row in rows] == list(range(1, len(rows) + 1))
        assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)


def test_every_way_of_giving_histories_gives_the_same_lists(store, run, tmp_path):
    pairs = sorted(pair for pair in events(store, EVERYTHING) if pair[0] < 5)
    histories = [[item for user, item in pairs if user == wanted] for wanted in range(5)]
    log = pa.table({"user": [user for user, _ in pairs], "item": [item for _, item in pairs]})
    pq.write_table(log, tmp_path / "log.parquet")
    loaded = dist_iova.load(run)
    wanted = written(run, tmp_path / "all.parquet", 5)[0].slice(0, 25)
    for found in (
        written(run, tmp_path / "history.parquet", 5, history=tmp_path / "log.parquet")[0],
        written(run, tmp_path / "data.parquet", 5, data=dist_iova.prepare(log, tmp_path / "other"))[0],
        loaded.recommend(histories, 5),
        loaded.recommend([np.array(history * 2, float) for history in histories], 5),
        loaded.recommend({user: map(str, history) for user, history in enumerate(histories)}, 5),
        loaded.recommend(log.to_pandas(), 5),
        pa.concat_tables(loaded.recommend({user: history}, 5) for user, history in enumerate(histories)),
    ):
        assert found.drop_columns("score") == wanted.drop_columns("score")
        assert found["score"].to_pylist() == pytest.approx(wanted["score"].to_pylist(), abs=1e-5)


def most_popular(store, k, deny=()):
    counts = Counter(item for _, item in events(store, TRAIN) if item not in deny)
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:k]


def scored(rows):
    return [(row["item"], row["score"]) for row in rows]


def test_unknown_items_are_counted_and_a_user_with_no_other_gets_popular_ones(store, run, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\nann,3\nann,mystery\nbob,mystery\n")
    deny = [most_popular(store, 1)[0][0]]
    table, summary = written(run, tmp_path / "lists.parquet", 4, history=tmp_path / "log.csv", deny=deny)
    counts = {"users": 2, "unknown_item_events": 2, "users_with_no_known_item": 1, "popular_lists": 1}
    assert counts.items() <= summary.items()
    assert scored(lists_of(table)["bob"]) == most_popular(store, 4, deny)
    assert table["popular"].to_pylist() == [False] * 4 + [True] * 4
    assert table.to_pydict() == dist_iova.load(run).recommend({"ann": [3], "bob": []}, 4, deny=deny).to_pydict()


def test_a_log_with_no_known_item_is_served_until_it_is_plainly_a_wrong_column(run, tmp_path, caplog):
    log = pa.table({"user": ["ann"] * 100, "item": [f"new-{number}" for number in range(100)]})
    assert written(run, tmp_path / "few.parquet", 2, history=log[:99])[0]["popular"].to_pylist() == [True, True]
    assert "1 of 1 users have no item that the run knows" in caplog.text
    with pytest.raises(dist_iova.InputError, match="Check the item column"):
        dist_iova.recommend(run, tmp_path / "many.parquet", history=log)


def test_a_run_without_counts_takes_them_from_its_store_or_else_asks_the_model(store, run, tmp_path):
    old = shutil.copytree(run.path, tmp_path / "old", ignore=shutil.ignore_patterns("counts.npy"))
    replace(RunFolder.open(old), checksums={})._write_manifest()
    assert scored(dist_iova.load(old).recommend([[]], 3).to_pylist()) == most_popular(store, 3)
    RunFolder.open(old).note_store_moved(tmp_path / "gone")
    assert dist_iova.load(old).recommend([[]], 3)["popular"].to_pylist() == [False] * 3


def test_lists_come_from_the_refit_and_evaluation_does_not(store, tmp_path):
    """bpr would refuse the store if it were taken for another than its own."""
    run = dist_iova.train(store, tmp_path / "run", model="bpr", settings={"train.epochs": 1}, refit=True, quiet=True)
    plain = dist_iova.train(
        store, tmp_path / "plain", model="bpr", settings={"train.epochs": 1}, refit=False, quiet=True
    )
    weights = weights_of(run.path / "refit")
    scores = weights["users.values"] @ weights["head.weight.values"].T + weights["head.bias.values"]
    best = written(run, tmp_path / "lists.parquet", 1, repeats=True)[0]
    assert best["score"].to_pylist() == pytest.approx(scores.amax(1).tolist(), abs=1e-5)
    assert dist_iova.load(run).similar([0], users=True) != dist_iova.load(plain).similar([0], users=True)
    assert dist_iova.evaluate(run) == dist_iova.evaluate(plain)


def test_users_are_served_alike_in_chunks(run, tmp_path, monkeypatch):
    log = pa.table({"user": np.arange(1300).repeat(2), "item": np.arange(2600) * 7 % 300})
    for number, source in enumerate(({}, {"data": dist_iova.prepare(log, tmp_path / "other")})):
        whole = written(run, tmp_path / f"whole-{number}.parquet", 2, **source)
        with monkeypatch.context() as patched:
            patched.setattr(loading, "_USERS_PER_CHUNK", 1)
            assert written(run, tmp_path / f"chunks-{number}.parquet", 2, **source) == whole
    assert 0 < whole[1]["popular_lists"] < 1300


@pytest.fixture(scope="module")
def flat(run):
    """Scores every item by its bias alone."""
    loaded = dist_iova.load(run)
    loaded.model.item_side.weight.values.zero_()
    return loaded


some_items = st.sets(st.integers(0, 210), max_size=12) | st.sets(st.integers(0, 210), min_size=100)


@given(st.randoms(), some_items, st.none() | some_items, some_items, st.booleans(), st.integers(1, 250))
def test_a_list_is_the_stable_sort_of_what_the_filters_leave(flat, random, history, allow, deny, repeats, k):
    bias = np.random.default_rng(random.getrandbits(32)).choice([-1.5, -0.0, 0.0, 2.0], 203)
    flat.model.item_side.bias.fill(torch.from_numpy(bias))
    left = [item for item in range(203) if (allow is None or item in allow) and item not in deny]
    request = {"histories": [history | {0}], "k": k, "allow": allow, "deny": deny, "repeats": repeats}
    if not left:
        with pytest.raises(dist_iova.InputError, match="allow"):
            flat.recommend(**request)
        return
    best = sorted((item for item in left if repeats or item not in history | {0}), key=lambda item: -bias[item])[:k]
    assert scored(flat.recommend(**request).to_pylist()) == [(item, bias[item]) for item in best]


def test_requests_on_several_threads_keep_their_own_filters(run):
    loaded = dist_iova.load(run)
    with ThreadPoolExecutor(4) as pool:
        lists = pool.map(lambda item: loaded.recommend([[0]], allow=[item])["item"].to_pylist(), range(1, 100))
    assert list(lists) == [[item] for item in range(1, 100)]


IDS = IdIndex(pa.array(["0123", "123", "NA", "a,b", '"q" x', " é", "two\nlines"]), "item", "Ware")


@pytest.mark.parametrize(
    ("name", "content", "indices", "unknown"),
    [
        ("a.txt", "0123\nNA\n0123", [0, 2], 0),
        ("a.txt", "mystery\n123\nc,d\n", [1], 2),
        ("a.txt", 'a,b\n"q" x\n é\n', [3, 4, 5], 0),
        ("a.txt", "\n 123 \r\rNA\t\r", [1, 2], 0),
        ("a.csv", "\ufeff0123\r\nNA\r\n\r\n", [0, 2], 0),
        ("a.csv", "\ufeffItem ID\r\n123\r\n", [1], 0),
        ("a.csv", "Ware;;\n123;;\n;;\n", [1], 0),
        ("a.CSV", '"items"\n"a,b",\n"""q"" x"\n"two\nlines"\n""\n', [3, 4, 6], 0),
        ("a.csv", "item,title\n123,Heat\n", [1], 0),
        ("a.csv", '"Heat","123"\n', [1], 0),
        ("a.txt", "123.0\n", [1], 0),
        ("a.csv", "id\n", [], 0),
        ("a.csv", "", [], 0),
    ],
)
def test_a_list_of_ids_is_read_as_people_save_it(name, content, indices, unknown, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    matched = IDS.match(tmp_path / name, "--deny", needed=False)
    assert (matched.indices.tolist(), matched.unknown) == (indices, unknown)


def test_a_list_of_ids_may_be_parquet_or_any_column(tmp_path):
    pd.DataFrame({"x": [123, None, 5]}, index=[9, 2, 4]).to_parquet(tmp_path / "a.parquet")
    columns = (make([123, 5]) for make in (list, set, iter, np.array, pa.array, pd.Series, pl.Series, torch.tensor))
    for ids in (tmp_path / "a.parquet", *columns):
        matched = IDS.match(ids, "--allow", needed=True)
        assert (matched.indices.tolist(), matched.unknown) == ([1], 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"123\n0123;NA\n", "has 2 values"),
        ("a.csv", b'123\n"open\nNA\n', "cannot be read"),
        ("a.txt", "123\n".encode("utf-16"), "not utf-8"),
        ("a.parquet", b"123\n", "cannot be read"),
        ("a.txt", b"456\n", "such as '456', and none is known"),
        ("a.txt", b"00123\n", "unknown id '00123', where the run has"),
        ("a.txt", b"item\n", "has no ids"),
        ("a.txt", None, "is not a file"),
    ],
)
def test_a_list_of_ids_that_could_be_misread_is_refused(name, content, message, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(dist_iova.InputError, match=f"{name} .*{message}"):
        IDS.match(tmp_path / name, "--allow", needed=True)


def test_the_commands_take_filters_and_ids(store, run, tmp_path, monkeypatch):
    def call(*words):
        return CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    (tmp_path / "allow.txt").write_text("9\n4\n2\nmystery\n")
    (tmp_path / "deny.csv").write_text("item\n2\n-1\n")
    (tmp_path / "more.txt").write_text("-2\n")
    words = "--allow", "allow.txt", "--deny", "deny.csv", "--deny", "more.txt", "--repeats", "--json"
    summary = json.loads(call("recommend", run.path, "--out", "lists.parquet", *words))
    assert (summary["unknown_allowed_ids"], summary["unknown_denied_ids"]) == (1, 2)
    assert Counter(pq.read_table("lists.parquet")["item"].to_pylist()) == {4: 601, 9: 601}
    for day in (1, 2):
        (tmp_path / f"day-{day}.jsonl").write_text(json.dumps({"user": day, "item": 3}))
    assert (
        json.loads(call("recommend", run.path, "--history", "day-*.jsonl", "--out", "new.csv", "--json"))["users"] == 2
    )

    loaded = dist_iova.load(run)
    printed = pd.read_csv(io.StringIO(call("similar", run.path, 9, 4, "-k", 3)), dtype={"score": "float32"})
    assert printed.to_dict("list") == loaded.similar([9, 4], 3).to_pydict()
    assert list(printed.item) == [9, 9, 9, 4, 4, 4]
    words = "--users", "--ids", "allow.txt", "-k", 10**9, "--out", "users.parquet", "--json"
    assert json.loads(call("similar", run.path, *words)) == {
        "users": 3,
        "unknown_ids": 1,
        "escaped_ids": 0,
        "rows": 1800,
    }
    assert pq.read_table("users.parquet") == loaded.similar([9, 4, 2], 600, users=True)
    manifest = json.loads(
        call("export", run.path, "--only", "users", "--data", store.path, "--out", "export", "--json")
    )
    assert (manifest["users"], {*os.listdir("export")}) == (601, {"users.parquet", "export.json"})  # noqa: PTH208


def test_a_zero_vector_is_like_nothing(run):
    loaded = dist_iova.load(run)
    loaded.model.item_side.weight.values[5] = 0
    table = loaded.similar(k=1000)
    assert len(table) == 202 * 201
    assert 5 not in table["item"].to_pylist() + table["similar"].to_pylist()


@given(st.lists(st.text("'=+-@\t\r\n\", 7a", min_size=1, max_size=5) | st.text(min_size=1), min_size=1))
def test_any_id_is_safe_in_csv_and_comes_back_from_either_format(tmp_path_factory, ids):
    folder = tmp_path_factory.mktemp("ids")
    for out in (folder / "ids.csv", folder / "ids.parquet"):
        (spelt,), _ = spelt_for(out, pa.array(ids, pa.large_string()))
        write_tables(out, [pa.table({"item": spelt})])
    with (folder / "ids.csv").open(newline="", encoding="utf-8") as file:
        cells = [row["item"] for row in csv.DictReader(file)]
    assert all(cell[0] not in "=+-@\t\r" or re.fullmatch("-[0-9]+", cell) for cell in cells)
    assert [re.sub(UNESCAPE, "", cell) for cell in cells] == ids == pq.read_table(out)["item"].to_pylist()


@pytest.mark.parametrize("content", ["10,1\n11,1\n12,2\n", "item,session,user_id\n10,1,a\n11,1,a\n12,2,a\n"])
def test_a_history_is_read_like_the_training_log(content, tmp_path):
    (tmp_path / "log.csv").write_text(content)
    store = dist_iova.prepare(tmp_path / "log.csv", tmp_path / "data", user=1, item=0)
    run = dist_iova.train(store, tmp_path / "run", settings=IOVA, refit=False, quiet=True)
    table, _ = written(run, tmp_path / "lists.parquet", 5, history=tmp_path / "log.csv")
    assert {(row["user"], row["item"]) for row in table.to_pylist()} == {("1", "12"), ("2", "10"), ("2", "11")}


@pytest.mark.parametrize(
    "ids",
    [
        pa.array(["0123", "123", "034545104X", "NA", ' é,"\n']),
        pa.array([2**63 - 1, -(2**63), 2**53 + 1, 0]),
        pa.array([2**64 - 1, 1, 2], pa.uint64()),
    ],
)
def test_ids_come_back_as_they_went_in(ids, tmp_path):
    run = train_on(ids, ids, tmp_path)
    wanted = {(user, item) for user in ids.to_pylist() for item in ids.to_pylist() if user != item}
    assert {(row["user"], row["item"]) for row in written(run, tmp_path / "lists.parquet", 9)[0].to_pylist()} == wanted
    dist_iova.recommend(run, tmp_path / "lists.csv", 9)
    with (tmp_path / "lists.csv").open(newline="", encoding="utf-8") as file:
        assert {(row["user"], row["item"]) for row in csv.DictReader(file)} == {
            tuple(map(str, pair)) for pair in wanted
        }


def test_a_spreadsheet_runs_no_id_and_the_escape_can_be_undone(tmp_path):
    ids = ["=1+1", "@SUM(A1)", "+1+1", "-1+1", "'=x", "'quoted", "-7", "a=b"]
    run = train_on(ids, ids, tmp_path)
    assert dist_iova.recommend(run, tmp_path / "lists.csv")["escaped_ids"] == 10
    with (tmp_path / "lists.csv").open(newline="") as file:
        cells = {row[column] for row in csv.DictReader(file) for column in ("user", "item")}
    assert {cell for cell in cells if cell[0] in "=+-@"} == {"-7"}
    assert {re.sub(UNESCAPE, "", cell) for cell in cells} == set(ids)
    assert set(written(run, tmp_path / "lists.parquet", 9)[0]["item"].to_pylist()) == set(ids)
    dist_iova.similar(run, tmp_path / "similar.csv")
    with (tmp_path / "similar.csv").open(newline="") as file:
        assert {row[column] for row in csv.DictReader(file) for column in ("item", "similar")} == cells


def test_a_run_serves_the_same_scores_in_a_new_process_without_its_data(store, tmp_path):
    data = shutil.copytree(store.path, tmp_path / "data")
    settings = IOVA | {"model.decoder_layers": [7, 5], "model.encoder_layers": []}
    run = dist_iova.train(data, tmp_path / "run", settings=settings, quiet=True)
    wanted = dist_iova.load(run).recommend([[1, 8]], 5).to_pydict()
    shutil.rmtree(data)
    script = (
        "import dist_iova, json, sys; print(json.dumps(dist_iova.load(sys.argv[1]).recommend([[1, 8]], 5).to_pydict()))"
    )
    assert json.loads(isolated(sys.executable, "-c", script, run.path.rename(tmp_path / "moved")).stdout) == wanted


def test_a_failed_write_leaves_the_old_lists_whole(run, tmp_path, monkeypatch):
    out = tmp_path / "lists.parquet"
    before = written(run, out, 3)[0]
    with monkeypatch.context() as patched:
        patched.setattr(pq.ParquetWriter, "write_table", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dist_iova.recommend(run, out, 5, overwrite=True)
    assert (list(tmp_path.iterdir()), pq.read_table(out)) == ([out], before)
    assert len(written(run, out, 5, overwrite=True)[0]) == 601 * 5


@pytest.mark.parametrize(
    ("histories", "k"), [([1, 2], 3), ({"ann": "123"}, 3), ({}, 3), ([[1]], 0), ([[1]], 2.5), (7, 3)]
)
def test_malformed_requests_are_refused(run, histories, k):
    with pytest.raises(dist_iova.InputError):
        dist_iova.load(run).recommend(histories, k)
