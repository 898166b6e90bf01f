"""Public data sets, which are not part of the repository: these skip where they are absent."""

import pytest

import dist_iova
from dist_iova.store.matrix import TEST
from dist_iova.store.views import until_test
from helpers import real_data

TEN_CORE = {"user": 0, "item": 1, "rating": 2, "min_rating": 3, "min_user": 10, "min_item": 10}


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("ml-1m/ratings.csv.gz", TEN_CORE, (834_449, 6_033, 3_123)),
        ("ml-100k/u.data", TEN_CORE, (80_393, 939, 1_016)),
        ("book-crossing/BX-Book-Ratings.csv.gz", TEN_CORE, (41_282, 1_807, 2_038)),
        ("amazon-electronics/interactions.parquet", {}, (347_393, 20_247, 11_589)),
    ],
)
def test_counts_after_filtering(name, options, counts, tmp_path):
    summary = dist_iova.prepare(real_data(name), tmp_path, **options).summary
    assert (summary.interactions, summary.users, summary.items) == counts


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BX-Book-Ratings.slice.csv", {"encoding": "latin-1"}),
        ("amazon2014_ratings_Electronics.slice.csv", {}),
        ("amazon2018_Magazine_Subscriptions.slice.csv", {}),
        ("ml1m_ratings.slice.dat", {"sep": "::"}),
    ],
)
def test_every_row_of_a_publishers_file_is_accounted_for(name, options, tmp_path):
    path = real_data(f"raw/{name}")
    summary = dist_iova.prepare(path, tmp_path, user=0, item=1, **options).summary
    assert summary.interactions + summary.dropped["duplicate"] == len(path.read_bytes().splitlines())


def test_gowallas_lists_with_their_own_test_file(tmp_path):
    summary = dist_iova.prepare(real_data("gowalla/train.txt"), tmp_path, test=real_data("gowalla/test.txt")).summary
    assert (summary.train + summary.validation, summary.test, summary.users) == (810_128, 217_242, 29_858)


@pytest.mark.parametrize(("model", "floor"), [("iova-plus", 0.299), ("iova", 0.275), ("mult-vae", 0.247)])
def test_default_quality_on_movielens_1m(model, floor, tmp_path):
    store = dist_iova.prepare(real_data("ml-1m/ratings.csv.gz"), tmp_path / "data", **TEN_CORE)
    assert (
        dist_iova.evaluate(dist_iova.train(store, tmp_path / "run", model=model, refit=False, quiet=True))["ndcg@10"]
        >= floor
    )


@pytest.mark.parametrize(("model", "published"), [("ease", 0.2865), ("cdae", 0.2500), ("mult-dae", 0.2425)])
def test_the_quick_recipes_reach_their_published_scores(model, published, tmp_path):
    """benchmarks/models.py runs the others."""
    store = dist_iova.prepare(real_data("ml-1m/ratings.csv.gz"), tmp_path / "data", **TEN_CORE)
    run = dist_iova.train(store, tmp_path / "run", config=f"ml-1m-{model}", refit=False, quiet=True)
    assert dist_iova.evaluate(run)["ndcg@10"] >= 0.98 * published


@pytest.mark.parametrize("model", ["wmf", "bpr", "enmf", "item-knn", "user-knn"])
def test_defaults_are_well_above_popularity_on_movielens_100k(model, tmp_path):
    store = dist_iova.prepare(real_data("ml-100k/u.data"), tmp_path / "data", **TEN_CORE)
    found, pop = (
        dist_iova.train(store, tmp_path / name, model=name, refit=False, quiet=True) for name in (model, "pop")
    )
    assert dist_iova.evaluate(found)["ndcg@10"] >= 1.4 * dist_iova.evaluate(pop)["ndcg@10"]


@pytest.mark.parametrize(("name", "returning"), [("online-retail", 649), ("movietweetings", 2_522)])
def test_the_users_who_come_back_in_the_last_twentieth(name, returning, tmp_path):
    view = until_test(dist_iova.prepare(real_data(f"{name}/log.parquet"), tmp_path))
    scored = view.matrix.with_repeats().lengths(TEST) + view.unreachable
    assert (scored > 0).sum() == pytest.approx(returning, rel=0.01)
