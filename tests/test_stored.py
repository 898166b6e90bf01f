"""`stored/N` was written, from synthetic data, by the release that brought format N. It is never written again."""

import json
import shutil

import pytest

import dist_iova
from helpers import ROOT

EXPECTED = json.loads((ROOT / "tests/stored/1/expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/1", tmp_path / "stored")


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
