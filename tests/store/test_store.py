"""What a store keeps beside its pairs, and how it reaches a device."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import dist_iova
from dist_iova.preparing.histories import read_histories, write_histories
from dist_iova.preparing.synthetic import timed_log
from dist_iova.store import loader, views
from dist_iova.store.folder import Store
from dist_iova.store.matrix import EVERYTHING, Matrix

RATED = pa.table(
    {
        "user": ["ann", "ann", "ann", "ann", "ann", "bob", "bob", "cat"],
        "item": ["hat", "hat", "cap", "bag", "bag", "cap", "hat", "cap"],
        "stars": [5, 4, 1, 2, 5, 4, 3, 1],
    }
)


def rows(matrix, users, items):
    bounds = matrix.bounds(np.arange(matrix.users))
    found = (items.take(matrix.indices[at[0] : at[-1]]).to_pylist() for at in bounds)
    return dict(zip(users.to_pylist(), found, strict=True))


def test_low_ratings_are_kept_apart_and_repeats_are_counted(tmp_path):
    store = dist_iova.prepare(RATED, tmp_path, min_rating=4, split="none")
    assert rows(views.histories(store), store.user_ids, store.item_ids) == {"ann": ["bag", "hat"], "bob": ["cap"]}
    assert rows(store.disliked, store.user_ids, store.item_ids) == {"ann": ["cap"], "bob": ["hat"]}
    assert (store.matrix.weights.tolist(), store.matrix.events) == ([1, 2, 1], None)


def test_a_later_log_is_read_by_the_stored_rules_and_keeps_every_user(tmp_path):
    store = dist_iova.prepare(RATED, tmp_path / "data", min_rating=4)
    found = read_histories(RATED, store.summary, store.columns)
    written = write_histories(RATED, tmp_path / "histories", store.summary, store.columns)
    for each in (found, written):
        assert rows(each.matrix, each.user_ids, each.item_ids) == {"ann": ["bag", "hat"], "bob": ["cap"], "cat": []}
        assert rows(each.disliked, each.user_ids, each.item_ids) == {"ann": ["cap"], "bob": ["hat"], "cat": ["cap"]}
    assert read_histories(RATED, store.summary, store.columns, {"min_rating": 1}).disliked is None
    assert read_histories(RATED.drop_columns("stars"), store.summary, store.columns).disliked is None
    nothing = write_histories(
        RATED[-1:].append_column("time", [[10**9]]), tmp_path / "no", store.summary, store.columns
    )
    assert views.histories(nothing).lengths(EVERYTHING).tolist() == [0]


@pytest.mark.parametrize(
    ("kinds", "liked"),
    [("buy return", 0), ("buy buy return", 0), ("buy return buy", 1), ("return buy", 1), ("buy buy buy", 3)],
)
def test_a_return_takes_back_what_came_before_it(kinds, liked, tmp_path):
    log = [{"user": 1, "item": 1, "event": kind, "time": 10**9 + at} for at, kind in enumerate(kinds.split())]
    log += [{"user": user, "item": 3 - user, "event": "buy", "time": 10**9} for user in (1, 2)]
    store = dist_iova.prepare(pa.Table.from_pylist(log), tmp_path, split="none")
    assert len(store.matrix.events.indices) == 2 + liked
    assert views.hidden(store, repeats=True).indices.tolist() == ([] if liked else [0])


@pytest.mark.parametrize(("old", "new"), [('"users": 2', '"users": 3'), ("4.0", "3.0"), ('"stars"', '"stats"')])
def test_a_changed_summary_or_column_is_noticed(old, new, tmp_path):
    manifest = dist_iova.prepare(RATED, tmp_path, min_rating=4).path / "store.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(dist_iova.InputError, match="checksum"):
        Store.open(tmp_path)


def test_a_table_of_items_follows_the_store_and_its_views(tmp_path, caplog):
    titles = pa.table({"item": range(400, 0, -1), "title": [f"No. {item}" for item in range(400, 0, -1)]})
    store = dist_iova.prepare(timed_log(400, 300, 4000), tmp_path / "data", items=titles, min_item=2)
    for view in (store, views.until_validation(store)):
        wanted = [f"No. {item}" if item else None for item in view.item_ids.to_pylist()]
        assert view.item_table["title"].to_pylist() == wanted
    assert "no row for 1 of" in caplog.text
    with pytest.raises(dist_iova.InputError, match="none of the log's items"):
        dist_iova.prepare(RATED, tmp_path / "other", items=titles)


def test_events_in_any_order_become_pairs():
    columns = {"times": np.array([3.0, 1, 2, 9]), "weights": np.array([1, 2, 4, 8], np.float32)}
    pairs = Matrix.of_events(Matrix.from_lengths(np.array([[3], [0], [1]]), np.array([5, 5, 2, 5]), 6, **columns))
    assert (pairs.indices.tolist(), pairs.weights.tolist()) == ([2, 5, 5], [4, 3, 8])
    assert (pairs.events.indices.tolist(), pairs.events.weights.tolist()) == ([5, 2, 5, 5], [2, 4, 1, 8])


@pytest.mark.parametrize("stream", [False, True])
def test_batches_carry_events_and_weights_if_asked(stream, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "WINDOW_ENTRIES", 200)
    log = timed_log(100, 50, 1500)
    matrix = dist_iova.prepare(log.append_column("units", [np.arange(1, 1501)]), tmp_path, weight="units").matrix
    batches = np.array_split(np.random.default_rng(0).permutation(matrix.users), 20)
    blocks = loader.BatchLoader(matrix, torch.device("cpu"), stream, events=True).blocks(batches)
    for users, block in zip(batches, blocks, strict=True):
        wanted, given = matrix.take(users[1:]), block.rows(EVERYTHING).take(slice(1, None)).as_cold_users()
        for found, table in ((given, wanted), (given.events, wanted.events)):
            places = found.places()[1]
            assert found.lengths.tolist() == table.lengths(EVERYTHING).tolist()
            for name, column in table.columns.items():
                assert getattr(found, "items" if name == "indices" else name)[places].tolist() == column.tolist()
    plain = next(loader.BatchLoader(matrix, torch.device("cpu"), stream).blocks(batches))
    assert (plain.events, plain.weights) == (None, None)
