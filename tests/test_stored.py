"""`stored/RELEASE` was written by that release, from synthetic data. It is never written again."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import dist_iova
from helpers import ROOT

EXPECTED = json.loads((ROOT / "tests/stored/0.1/expected.json").read_text())
EXPECTED_02 = json.loads((ROOT / "tests/stored/0.2/expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/0.1", tmp_path / "stored")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_run_gives_the_scores_that_it_gave(name, stored):
    lists = dist_iova.load(stored / name).recommend([["item-0", "item-3"]], 3)
    assert lists["item"].to_pylist() == EXPECTED[name]["item"]
    assert lists["score"].to_pylist() == pytest.approx(EXPECTED[name]["score"], rel=1e-4)
    metrics = dist_iova.evaluate(stored / name, data=stored / "store")
    assert metrics["ndcg@10"] == pytest.approx(EXPECTED[name]["ndcg@10"])


def test_a_released_checkpoint_goes_on_as_it_did(stored):
    run = dist_iova.train(stored / "store", stored / "iova", settings={"train.epochs": 3}, resume=True, quiet=True)
    assert run.metrics()[2]["autoencoder/loss"] == pytest.approx(EXPECTED["iova"]["third_loss"], rel=1e-4)


@pytest.mark.parametrize("manifest", ["store/store.json", "ease/run.json", "ease/weights/epoch-0000001/snapshot.json"])
def test_a_newer_format_is_refused_by_name(manifest, stored):
    path = stored / manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(dist_iova.InputError, match=f"{path.name} has format version 99"):
        dist_iova.evaluate(stored / "ease", data=stored / "store")


@pytest.fixture
def stored_02(tmp_path):
    """A copy in which the paths that the manifests name are the copy's own."""
    copy = shutil.copytree(ROOT / "tests/stored/0.2", tmp_path / "stored")
    for name in ("run.json", "current.json", "study.json"):
        for manifest in copy.rglob(name):
            manifest.write_text(manifest.read_text().replace("/tmp/stored", str(copy)))
    return copy


@pytest.mark.parametrize("name", EXPECTED_02)
def test_a_released_refit_and_warm_start_give_the_lists_that_they_gave(name, stored_02, tmp_path):
    lists = dist_iova.load(stored_02 / name).recommend([["item-0", "item-3"]], 3)
    assert lists["item"].to_pylist() == EXPECTED_02[name]["item"]
    assert lists["score"].to_pylist() == pytest.approx(EXPECTED_02[name]["score"], rel=1e-4)
    assert dist_iova.evaluate(stored_02 / name)["ndcg@10"] == pytest.approx(EXPECTED_02[name]["ndcg@10"])
    dist_iova.recommend(stored_02 / name, tmp_path / "lists.parquet", 3)
    found, wanted = pq.read_table(tmp_path / "lists.parquet"), pq.read_table(stored_02 / f"{name}-lists.parquet")
    assert found.select(["user", "item", "rank"]).to_pylist() == wanted.select(["user", "item", "rank"]).to_pylist()


def test_a_released_run_starts_a_new_one(stored_02, tmp_path):
    store = dist_iova.prepare(
        stored_02 / "tuesday.csv", tmp_path / "data", continues=stored_02 / "tuesday", min_rating=2
    )
    run = dist_iova.train(store, tmp_path / "run", warm_start=stored_02 / "warm", quiet=True)
    assert dist_iova.evaluate(run)["clean"]
    assert dist_iova.evaluate(run)["ndcg@10"] > 0.8 * EXPECTED_02["warm"]["ndcg@10"]


def test_a_released_study_gives_its_report(stored_02, tmp_path):
    dist_iova.report(stored_02 / "study", tmp_path / "report")
    (page,) = (tmp_path / "report").glob("*.html")
    assert all(score in page.read_text() for score in ("0.3859", "0.3592"))


def test_an_export_holds_what_the_released_one_held(stored_02, tmp_path):
    released = stored_02 / "export"
    manifest = dist_iova.export(stored_02 / "refit", tmp_path / "export")
    assert json.loads((released / "export.json").read_text()).keys() - {"version"} <= manifest.keys()
    for file in released.glob("*.parquet"):
        found, wanted = pq.read_table(tmp_path / "export" / file.name), pq.read_table(file)
        assert found.select(wanted.column_names).schema == wanted.schema
        assert found[0].equals(wanted[0])


@pytest.mark.parametrize("split", ["next-period", "per-user"])
def test_runs_with_a_blend_with_ease_and_with_rows_left_out_give_the_lists_that_they_gave(split):
    stored = ROOT / "tests/stored/0.3"
    wanted = json.loads((stored / "expected.json").read_text())[split]
    loaded = dist_iova.load(stored / split, data=stored / f"{split}-store")
    lists = loaded.recommend([[3, 10]], 3)
    assert lists["item"].to_pylist() == wanted["item"]
    assert lists["score"].to_pylist() == pytest.approx(wanted["score"], rel=1e-4)
    assert loaded.recommend(users=[1], k=3)["item"].to_pylist() == wanted["of_user"]
