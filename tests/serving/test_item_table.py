import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

import dist_iova
from dist_iova.preparing.histories import write_histories
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.serving.app import create_app
from dist_iova.serving.lists import load_for_ranking, write_lists
from dist_iova.serving.service import Service
from helpers import ALONE, SMALL, on_ranks

CATEGORY = {item: ("Toys", "Games", "Books")[item % 3] for item in range(1, 38)} | {
    38: "Rare",
    39: None,
}  # 0 has no row


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder, items = tmp_path_factory.mktemp("shop"), list(CATEGORY)
    table = {"item": items, "category": list(CATEGORY.values()), "rank": [item % 2 for item in items]}
    table["Product Name"] = [f"={item}" for item in items]
    store = dist_iova.prepare(planted_tastes(60, 40, 900, tastes=2), folder / "data", items=pa.table(table))
    return dist_iova.train(store, folder / "run", settings=SMALL | {"train.epochs": 1}, quiet=True)


def among(*categories, parity=(0, 1)):
    return [item for item, category in CATEGORY.items() if category in categories and item % 2 in parity]


def test_where_is_an_allow_list_in_every_interface(shop, call, tmp_path):
    allow, where = among("Toys", "Games", parity=[1]), {"category": ["Toys", "Games"], "rank": 1}
    words = "--where", "category=Toys", "--where", "category=Games", "--where", "rank=1", "-k", 3
    loaded, client = dist_iova.load(shop), TestClient(create_app(Service(shop.path, dist_iova.load)))
    lists, similar = loaded.recommend(users=range(60), k=3, allow=allow), loaded.similar(k=3, allow=allow)
    assert loaded.recommend(users=range(60), k=3, where=where) == lists
    assert dist_iova.load(shop, where=where).similar(k=3) == similar
    for command, wanted in (("recommend", lists), ("similar", similar)):
        assert call(command, shop.path, "--out", f"{command}.parquet", *words)[0] == 0
        assert pq.read_table(tmp_path / f"{command}.parquet").to_pydict() == wanted.to_pydict()
    for route, who, wanted in (("recommend", "user", lists["item"]), ("similar", "item", similar["similar"])):
        answer = client.post(f"/{route}", json={who: 0, "k": 3, "where": where}).json()
        assert [row["item"] for row in answer["items"]] == wanted[:3].to_pylist()


@pytest.mark.parametrize("k", [2, 10**12])
def test_per_gives_the_list_that_each_category_would_get_alone(shop, k, tmp_path):
    loaded, users, rules = dist_iova.load(shop), [*range(60), -5], {"deny": [3, 4], "exclude": {7: [5, 6]}}
    found = loaded.recommend(users=users, k=k, per="category", **rules)
    wanted = [
        row | {"category": category}
        for category in ("Books", "Games", "Rare", "Toys")
        for row in loaded.recommend(users=users, k=k, allow=among(category), **rules).to_pylist()
    ]
    assert found.to_pylist() == sorted(wanted, key=lambda row: users.index(row["user"]))
    dist_iova.recommend(shop, tmp_path / "lists.parquet", k, per="category", **rules)
    assert pq.read_table(tmp_path / "lists.parquet")["item"].to_pylist() == [
        row["item"] for row in found.to_pylist() if row["user"] != -5
    ]


def write_on_ranks(group, run, store, folder, filters):
    for layout in ("users", "items"):
        model = load_for_ranking(run, layout, group)
        summary = write_lists(run, model, store, folder / f"{layout}-{group.size}.parquet", 2, group, filters)
    return summary


def test_two_workers_write_what_one_does_under_every_rule(shop, tmp_path):
    """Every fourth user likes nothing, and the last block of users is one worker's alone."""
    user, loaded = np.arange(1101).repeat(3), dist_iova.load(shop)
    log = pa.table({"user": user, "item": np.arange(len(user)) * 7 % 40, "rating": np.where(user % 4, 5, 1)})
    store = write_histories(log, tmp_path / "data", shop.data.summary, shop.data.columns, {"min_rating": 3})
    filters = loaded.narrowed(None, [3], None, "category").excluding(shop, loaded.items, {1100: [38]}, store.user_ids)
    arguments = shop.served, store, tmp_path, filters
    alone = write_on_ranks(ALONE, *arguments)
    assert on_ranks(2, tmp_path, write_on_ranks, *arguments) == [alone, alone]
    assert alone["popular_lists"] == 276
    one, *two = (pq.read_table(tmp_path / f"{name}.parquet") for name in ("users-1", "users-2", "items-2"))
    assert [table.drop_columns("score") for table in two] == [one.drop_columns("score")] * 2


def test_titles_follow_their_items_and_are_safe_in_csv(shop, tmp_path):
    history = pa.table({"user": ["ann"], "item": [5]})
    dist_iova.recommend(shop, tmp_path / "item.csv", 40, history=history, titles=True)
    dist_iova.similar(shop, tmp_path / "similar.csv", 40, ids=[5], titles=True)
    for column in ("item", "similar"):
        with (tmp_path / f"{column}.csv").open(newline="") as file:
            titles = {int(row[column]): row["title"] for row in csv.DictReader(file)}
        assert titles == {0: ""} | {item: f"'={item}" for item in CATEGORY if item != 5}
    rows = dist_iova.load(shop).recommend([[5]], 1, per="rank", titles=True).to_pylist()
    assert [(row["rank"], row["item_rank"], row["title"]) for row in rows] == [
        (1, str(parity), f"={row['item']}") for parity, row in zip((0, 1), rows, strict=True)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"colour": "red"}}, "no column 'colour'. Give one of category, rank"),
        ({"per": "colour"}, "no column 'colour'"),
        ({"where": {"category": ["Toys", "games"]}}, "No item has the category 'games'.* 'Games'"),
        ({"where": "category=Toys"}, "Give a mapping"),
        ({"where": {"category": "Rare"}, "deny": [38]}, "allow no item"),
    ],
)
def test_a_wrong_column_or_value_is_refused(shop, options, message, tmp_path):
    with pytest.raises(dist_iova.InputError, match=message):
        dist_iova.recommend(shop, tmp_path / "lists.csv", **options)


def test_a_store_without_a_table_of_items_is_refused(run):
    with pytest.raises(dist_iova.InputError, match="--items FILE"):
        dist_iova.load(run).recommend([[1]], titles=True)
