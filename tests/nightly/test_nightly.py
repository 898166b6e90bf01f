"""The nightly job."""

import json
import runpy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import dist_iova
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from helpers import ROOT

QUICK = {"model.latent": 8, "train.epochs": 2, "train.batch_size": 50, "train.device": "cpu"}


def day(number):
    """Each day retires the lowest user and item, which shifts every index, and brings new ones and more events."""
    entries = planted_tastes(220, 150, 6000, tastes=5).tocoo()
    born = np.random.default_rng(0).integers(-20, 4, entries.nnz)
    live = (born <= number) & (entries.row >= number) & (entries.col >= number)
    live &= (entries.row < 200 + 5 * number) & (entries.col < 135 + 5 * number)
    return pa.table({"user": entries.row[live], "item": entries.col[live], "rating": 1 + entries.col[live] % 5})


def train(store, out, settings=QUICK, **options):
    return dist_iova.train(store, out, settings=settings, quiet=True, **options)


def test_three_nights_of_which_the_bad_one_publishes_nothing(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "launch/nightly.py"))["main"]
    root, log = tmp_path / "root", tmp_path / "log.parquet"
    job = yaml.safe_load((ROOT / "launch/nightly.yaml").read_text())
    job |= {"log": str(log), "root": str(root), "keep": 1, "prepare": {}, "gate": {"score": 0.3}}
    job["train"] |= {"settings": QUICK, "quiet": True}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))

    def night(table):
        pq.write_table(table, log)
        return main([str(tmp_path / "job.yaml")]), json.loads((root / "current.json").read_text())

    status, first = night(day(0))
    lists = pq.read_table(first["lists"])
    assert (status, set(lists["user"].to_pylist())) == (0, set(day(0)["user"].to_pylist()))

    noise = pa.array(np.random.default_rng(0).integers(140, size=len(day(1))))
    for bad, cause in ((day(1).set_column(1, "item", noise), "validation ndcg@10"), (day(1)[:999], "number of events")):
        assert night(bad) == (1, first)
        assert f"The gate failed: the {cause}" in capsys.readouterr().err
    assert night(day(1).drop_columns("item")) == (2, first)
    assert pq.read_table(first["lists"]) == lists

    status, third = night(day(2))
    assert status == 0
    start = RunFolder.open(third["run"]).data.warm_start.model_dump()
    assert (start["path"], start["moved_events"]) == (first["run"], 0)
    assert set(pq.read_table(third["lists"])["user"].to_pylist()) == set(day(2)["user"].to_pylist())
    assert {path.name for path in (root / "nights").iterdir()} == {first["night"], third["night"]}
