import importlib
import json
import shutil
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from scipy import stats
from typer.testing import CliRunner

import dist_iova
from dist_iova import api, cli
from dist_iova.evaluation.significance import holm, margin, paired_p
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.study import fingerprint
from dist_iova.study.api import compare
from dist_iova.study.folder import locked
from dist_iova.study.plan import NO_RANDOMNESS, read_plan, shipped_studies
from dist_iova.tools.demo import run_demo
from helpers import ROOT, course, distance, weights_of

QUICK = {"train.epochs": 3, "train.batch_size": 60, "model.latent": 8, "model.discriminator_layers": [8]}
IOVA, POP = {"label": "IOVA", "model": "iova", "settings": QUICK}, {"label": "Pop", "model": "pop"}
EASE = {"label": "EASE", "model": "ease", "group": "baseline"}


def write_log(path, seed=0, more=""):
    events = planted_tastes(120, 60, 2000, tastes=3, seed=seed).tocoo()
    rows = (f"0{user},i{item}\n" for user, item in zip(events.row, events.col, strict=True))
    path.write_text("user,item\n" + "".join(rows) + more)


@pytest.fixture
def plan(tmp_path):
    write_log(tmp_path / "log.csv")

    def plan(*models, **fields):
        tree = {"seeds": [0], "data": {"d": {"log": "log.csv"}}, "models": list(models)} | fields
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(tree))
        return tmp_path / "study.yaml"

    return plan


@pytest.fixture
def trained(monkeypatch):
    """The model and seed of each training since the last look."""
    calls, train = [], api.train

    def noting(data, out, settings, **options):
        calls.append((settings["model.name"], settings["train.seed"]))
        return train(data, out, settings=settings, **options)

    monkeypatch.setattr(api, "train", noting)
    return lambda: [calls.pop(0) for _ in list(calls)]


def users_of(run):
    return pq.read_table(Path(run).parent / "users.parquet")


def test_holm_the_interval_and_the_test_against_worked_values():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert (holm([0.9, 0.8]), holm([])) == ([1, 1], [])
    values = np.array([1.0, 2, 3, 4, 5])
    assert margin(values) == pytest.approx(2.7764 * 0.70711, rel=1e-4)
    assert paired_p(2 * values, values) == pytest.approx(0.013236, rel=1e-3)
    assert (paired_p(values, values), paired_p(values[:1], values[1:2]), margin(values[:1])) == (1, 1, None)


def test_the_users_metrics_average_to_evaluates_and_give_the_estimates(plan, tmp_path):
    write_log(tmp_path / "test.csv", seed=1, more="newcomer,i1\n05,novelty\n")
    sweep = IOVA | {"label": "Size", "sweep": {"model.latent": [8]}}
    study = plan(IOVA, POP, EASE, sweep, seeds=[3, 4], data={"d": {"log": "log.csv", "test": "test.csv"}})
    iova, pop, ease, same = compare(study, tmp_path / "out")["scores"]
    for run in (*iova["runs"], *ease["runs"]):
        users, means = users_of(run), dist_iova.evaluate(run)
        assert (len(users), users["user"].null_count, len(users.columns)) == (means["users"], 1, 17)
        for name in users.column_names[1:]:
            assert np.mean(users[name]) == pytest.approx(means[name], abs=1e-12)
        assert not (Path(run) / "checkpoints").exists()
        assert len(list(Path(run).glob("weights/*"))) == 1

    seeds = np.array([users_of(run)["ndcg@10"] for run in iova["runs"]])
    p = [stats.ttest_rel(users_of(row["runs"][0])["ndcg@10"], seeds.mean(0)).pvalue for row in (pop, ease)]
    assert iova["ndcg@10"] == pytest.approx(
        {"mean": seeds.mean(), "margin": margin(seeds.mean(0)), "seed_deviation": seeds.mean(1).std(ddof=1)}
    )
    assert iova["ndcg@10"]["seed_deviation"] > 0
    assert [row["ndcg@10"]["p_holm"] for row in (pop, ease)] == pytest.approx(holm(p))
    assert (same["label"], same["runs"], same["ndcg@10"]) == ("Size latent=8", iova["runs"], iova["ndcg@10"])


def test_a_users_metrics_stand_beside_that_users_own_id(plan, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\n007,a\n7,b\nx,b\nx,c\ny,b\ny,c\ny,a\nz,c\nz,b\n")
    (tmp_path / "test.csv").write_text("user,item\n007,c\n7,c\n")
    data = {"d": {"log": "log.csv", "test": "test.csv", "prepare": {"split": "none"}}}
    users = users_of(compare(plan(POP, data=data), tmp_path / "out")["scores"][0]["runs"][0]).to_pydict()
    assert dict(zip(users["user"], users["ndcg@10"], strict=True)) == pytest.approx({"7": 1, "007": 1 / np.log2(3)})


def test_only_what_is_missing_or_changed_is_run(plan, tmp_path, trained):
    out, other = tmp_path / "out", {"d": {"log": "l*.csv", "prepare": {"seed": 1}}}
    compare(plan(IOVA, POP), out)
    assert trained() == [("iova", 0), ("pop", 0)]
    out = out.rename(tmp_path / "moved")
    compare(plan(IOVA | {"label": "Renamed"}, POP, EASE, seeds=[0, 1]), out)
    assert trained() == [("ease", 0), ("iova", 1)]
    compare(plan(IOVA | {"per_data": {"d": {"settings": {"model.beta": 0.9}}}}, POP), out)
    assert trained() == [("iova", 0)]
    compare(plan(POP, data=other), out)
    write_log(tmp_path / "log.csv", seed=2)
    compare(plan(POP, data=other), out)
    assert trained() == [("pop", 0), ("pop", 0)]


MINE = """
from dist_iova import models

from . import helper

class Mine(models.MODELS["pop"]):
    pass
"""


def test_a_change_to_a_users_model_or_what_it_imports_is_run_again(plan, tmp_path, trained, monkeypatch, caplog):
    (package := tmp_path / "edited").mkdir()
    (package / "model.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    study, out = plan({"label": "Mine", "model": "edited.model:Mine"}, POP), tmp_path / "out"

    def compare_with(helper, reload=True):
        (package / "helper.py").write_text(helper)
        if reload:
            importlib.reload(importlib.import_module("edited.helper"))
        return compare(study, out)["scores"][0]["runs"], [name for name, _ in trained()]

    first, _ = compare_with("SCALE = 1")
    assert compare_with('"""A docstring."""\nSCALE = (1)  # and a comment') == (first, [])
    assert compare_with("SCALE = 2", reload=False) == (first, [])  # the code that would train has not changed
    assert "not reused" not in caplog.text
    assert compare_with("SCALE = 2")[1] == ["edited.model:Mine"]
    assert "On d, the code changed, so earlier results are not reused for: Mine." in caplog.text
    assert compare_with("SCALE = 1") == (first, [])


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("evaluation/metrics.py", {"ease", "iova", "iova-plus"}),
        ("training/loop.py", {"ease", "iova", "iova-plus"}),
        ("ops/cpu/head.py", {"ease", "iova", "iova-plus"}),
        ("models/vae.py", {"iova", "iova-plus"}),
        ("models/neighbourhood/ease.py", {"ease"}),
        ("training/monitoring/tracking.py", set()),
    ],
)
def test_a_change_to_the_package_renames_the_experiments_that_use_it(file, changed, plan, monkeypatch):
    study, home = read_plan(plan(*({"label": name, "model": name} for name in ("ease", "iova", "iova-plus"))))

    def names(edited):
        monkeypatch.setattr(fingerprint, "_loaded", {})
        monkeypatch.setattr(fingerprint, "_code", lambda path: path.read_text() + "edit = 1" * (path == edited))
        monkeypatch.setattr("dist_iova.study.plan.package_digest", fingerprint.package_digest.__wrapped__)
        return {label: each.stored("store").name for label, each in study.experiments("d", home).items()}

    before, after = names(None), names(ROOT / "dist_iova" / file)
    assert {label for label in before if before[label] != after[label]} == changed


def test_a_released_study_is_run_again_and_its_results_can_still_be_reported(tmp_path, trained, caplog):
    out = shutil.copytree(ROOT / "tests/stored/0.2/study", tmp_path / "out")
    before = {path: path.read_bytes() for path in out.glob("*/**/*") if path.is_file()}
    tree = {"data": {"shop": {"store": str(next(out.glob("data/shop/*")))}}, "models": [EASE]}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(tree))
    compare(tmp_path / "study.yaml", out)
    assert (trained(), "the code changed" in caplog.text) == ([("ease", 0)], True)
    assert before == {path: path.read_bytes() for path in before}
    (kept,) = out.glob("study-*.json")
    assert str(kept) in caplog.text
    assert "0.3859" in dist_iova.report(kept, tmp_path / "report").read_text(encoding="utf-8")


@pytest.mark.parametrize(("options", "split"), [({}, "per-user"), ({"split": "next-period"}, "next-period")])
def test_a_log_with_times_is_split_per_user_unless_asked_and_scored_as_evaluate_does(options, split, plan, tmp_path):
    _, *rows = (tmp_path / "log.csv").read_text().splitlines()
    timed = (f"{row},{1_700_000_000 + 3600 * (place * 7919 % len(rows))}\n" for place, row in enumerate(rows))
    (tmp_path / "log.csv").write_text("user,item,timestamp\n" + "".join(timed))
    study = plan(EASE | {"tune": {"trials": 2}}, data={"d": {"log": "log.csv", "prepare": options}})
    (row,) = compare(study, tmp_path / "out")["scores"]
    assert json.loads((tmp_path / "out/study.json").read_text())["data"]["d"]["summary"]["split"] == split
    assert row["ndcg@10"]["mean"] == pytest.approx(dist_iova.evaluate(row["runs"][0])["ndcg@10"])
    assert dist_iova.report(tmp_path / "out", tmp_path / "report").is_file()


def test_a_relative_output_is_refused_in_a_ray_job(plan, store, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    for command in (
        partial(compare, plan(POP)),
        partial(dist_iova.tune, store),
        partial(dist_iova.report, run),
        run_demo,
    ):
        with pytest.raises(dist_iova.InputError, match="relative path"):
            command(Path("out"))


def test_a_store_made_again_at_the_same_path_is_not_taken_for_the_old_one(plan, tmp_path):
    study, means = plan(POP, data={"d": {"store": "store"}}), []
    for seed in (0, 1):
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        dist_iova.prepare(tmp_path / "log.csv", tmp_path / "store", seed=seed)
        means += [compare(study, tmp_path / "out")["scores"][0]["ndcg@10"]]
    assert means[0] != means[1]


def test_a_run_that_was_cut_short_goes_on_to_the_same_result(plan, tmp_path, monkeypatch):
    def dying(run, record, append=RunFolder.append_metrics):
        if record["epoch"] == 3:
            raise KeyboardInterrupt
        append(run, record)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "append_metrics", dying)
        compare(plan(IOVA), tmp_path / "cut")
    assert not list(tmp_path.glob("cut/**/result.json"))
    cut, whole = (compare(plan(IOVA), tmp_path / name)["scores"][0] for name in ("cut", "whole"))
    assert (course(cut["runs"][0]), cut["ndcg@10"]) == (course(whole["runs"][0]), whole["ndcg@10"])


def test_tuning_is_done_once_for_all_seeds(plan, tmp_path):
    entry = IOVA | {"tune": {"trials": 2, "space": {"model.optimizer.learning_rate": [0.05]}}}
    compare(plan(entry), tmp_path / "out")
    (journal,) = tmp_path.glob("out/cells/d/*/trials.log")
    trials = journal.read_bytes()
    runs = compare(plan(entry, seeds=[0, 1]), tmp_path / "out")["scores"][0]["runs"]
    chosen = [RunFolder.open(run).config.model.model_dump() for run in runs]
    assert journal.read_bytes() == trials
    assert [(model["optimizer"]["learning_rate"], model["latent"]) for model in chosen] == [(0.05, 8)] * 2


def test_a_run_that_another_process_has_is_left_for_last(plan, tmp_path, trained):
    taken = Path(compare(plan(POP), tmp_path / "out")["scores"][0]["runs"][0]).parent
    (taken / "result.json").rename(tmp_path / "result.json")
    trained()
    second = threading.Thread(target=compare, args=(plan(POP, EASE), tmp_path / "out"))
    with locked(taken):
        second.start()
        while second.is_alive() and not list(tmp_path.glob("out/cells/d/ease*/*/result.json")):
            second.join(0.05)
        assert second.is_alive()
        (tmp_path / "result.json").rename(taken / "result.json")
    second.join()
    assert trained() == [("ease", 0)]


def test_parts_add_up_and_a_failure_stops_nothing(plan, tmp_path, trained):
    huge = {"label": "Huge", "model": "iova", "settings": {"model.latent": 10**9}, "data": ["b"]}
    study, out = plan(huge, POP, EASE, data={"a": {"log": "log.csv"}, "b": {}}, reference="Pop"), tmp_path / "out"

    def call(*words):
        return CliRunner().invoke(cli.app, ["compare", str(study), "--out", str(out), *words])

    first = call("--only-data", "a", "--only-model", "baseline", "--json")
    assert (first.exit_code, trained()) == (0, [("ease", 0)])
    assert json.loads(first.stdout)["missing"] == [{"data": "a", "label": "Pop", "seed": 0, "problem": None}]
    second = call("--only-data", "b", "--data", f"b={tmp_path / 'log.csv'}")
    assert (second.exception.exit_code, len(trained())) == (1, 3)
    assert "Failed: Huge on b, seed 0. Training needs" in second.stdout
    assert "better" in second.stdout
    assert list(json.loads((out / "study.json").read_text())["data"]) == ["a", "b"]


def test_a_fetched_data_set_is_fetched_and_prepared_once(plan, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("dist_iova.preparing.fetch.fetch", lambda name, **_: asked.append(name) or tmp_path / "log.csv")
    for models in ([POP], [POP, EASE]):
        assert not compare(plan(*models, data={"d": {"fetch": "ml-100k"}}), tmp_path / "out")["failed"]
    assert asked == ["ml-100k"]


@pytest.mark.parametrize("name", NO_RANDOMNESS)
def test_a_model_that_is_trained_once_has_no_randomness(name, store, tmp_path):
    runs = (
        dist_iova.train(store, tmp_path / str(seed), model=name, settings={"train.seed": seed, "train.epochs": 1})
        for seed in (0, 1)
    )
    first, second = ({key: value.double() for key, value in weights_of(run).items()} for run in runs)
    assert distance(first, second) == 0


@pytest.mark.parametrize(
    ("models", "fields", "options", "message"),
    [
        ([POP | {"modle": "x"}], {}, {}, r"models\.0\.modle is not a known key"),
        ([POP, POP], {}, {}, "label 'Pop' 2 times"),
        ([{"label": "x"}], {}, {}, "names no model"),
        ([IOVA | {"sweep": {"model.latnt": [1]}}], {}, {}, "IOVA latnt=1.*Did you mean model.latent"),
        ([POP | {"settings": {"train.seed": 1}}], {}, {}, "List it under seeds"),
        ([POP | {"data": ["e"]}], {}, {}, "is 'e'. Give one of: d"),
        ([POP], {"reference": "pop"}, {}, "reference is 'pop'"),
        ([POP], {"metrics": ["coverage@10"]}, {}, r"metrics\.0 is 'coverage@10'"),
        ([POP], {"data": {"../d": {}}}, {}, r"is '\.\./d'"),
        ([POP], {"data": {"d": {"log": "a", "fetch": "b"}}}, {}, "give one of store, log and fetch"),
        ([POP], {"data": {"d": {}}}, {}, "--data d=PATH"),
        ([POP], {"data": {"d": {"log": "log.csv", "prepare": {"split": "none"}}}}, {}, "no test events"),
        ([POP], {}, {"only_seeds": [5]}, "--only-seed is 5"),
        ([POP], {}, {"data": {"d": "gone.csv"}}, "gone.csv is not a file"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(models, fields, options, message, plan, tmp_path, trained):
    with pytest.raises(dist_iova.InputError, match=message):
        compare(plan(*models, **fields), tmp_path / "out", **options)
    assert not trained()


def test_a_folder_of_other_things_is_not_written_to(plan, tmp_path):
    with pytest.raises(dist_iova.InputError, match="already exists"):
        compare(plan(POP), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"log.csv", "study.yaml"}


def test_the_documented_study_and_the_shipped_ones_are_valid(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "study.md").read_text()
    (tmp_path / "study.yaml").write_text("title:" + page.partition("```yaml\ntitle:")[2].partition("```")[0])
    for name in (tmp_path / "study.yaml", *shipped_studies()):
        plan, home = read_plan(name)
        assert all(plan.experiments(data, home) for data in plan.data)
