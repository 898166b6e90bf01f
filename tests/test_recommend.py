import csv
import json
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_iova
from dist_iova.data.matrix import EVERYTHING
from helpers import SMALL, events, isolated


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
    return dist_iova.train(store, tmp_path / "run", settings=SMALL, quiet=True)


@pytest.mark.parametrize("k", [1, 10, 10**9])
def test_lists_are_distinct_sorted_and_unseen_in_any_split(store, run, k, tmp_path):
    table, summary = written(run, tmp_path / "lists.parquet", k)
    assert table.column_names == ["user", "item", "rank", "score"]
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


def test_unknown_items_are_counted_and_an_empty_history_is_served(run, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\nann,3\nann,mystery\nbob,mystery\n")
    table, summary = written(run, tmp_path / "lists.parquet", 4, history=tmp_path / "log.csv")
    assert (summary["users"], summary["unknown_item_events"], summary["users_with_no_known_item"]) == (2, 2, 1)
    assert table["item"] == dist_iova.load(run).recommend([[3], []], 4)["item"]
    assert np.isfinite(table["score"]).all()


@pytest.mark.parametrize("content", ["10,1\n11,1\n12,2\n", "item,session,user_id\n10,1,a\n11,1,a\n12,2,a\n"])
def test_a_history_is_read_like_the_training_log(content, tmp_path):
    (tmp_path / "log.csv").write_text(content)
    store = dist_iova.prepare(tmp_path / "log.csv", tmp_path / "data", user=1, item=0)
    run = dist_iova.train(store, tmp_path / "run", settings=SMALL, quiet=True)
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
    assert {re.sub(r"^'(?='*[=+\-@\t\r])", "", cell) for cell in cells} == set(ids)
    assert set(written(run, tmp_path / "lists.parquet", 9)[0]["item"].to_pylist()) == set(ids)


def test_a_run_serves_the_same_scores_in_a_new_process_without_its_data(store, tmp_path):
    data = shutil.copytree(store.path, tmp_path / "data")
    settings = SMALL | {"model.decoder_layers": [7, 5], "model.encoder_layers": []}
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
