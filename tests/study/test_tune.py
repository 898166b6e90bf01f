import json

import pytest
import yaml

import dist_iova
from dist_iova import models
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.storage.output import reserve_output
from dist_iova.study.api import tune
from dist_iova.study.tuning import Search, Tuner
from dist_iova.training.loop import Trainer

QUICK = {"train.epochs": 4, "train.batch_size": 60, "model.latent": 8, "model.discriminator_layers": [8]}
LOG = planted_tastes(120, 60, 2000, tastes=3)
RATE = "model.optimizer.learning_rate"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return dist_iova.prepare(LOG, tmp_path_factory.mktemp("data"))


def trials_of(store, start=QUICK, folder=None, **search):
    tuner = Tuner(store, start, start, Search(**search), folder)
    tuner.run()
    return [(trial.settings, trial.state, trial.scores) for trial in tuner.trials]


@pytest.mark.parametrize("name", models.MODELS)
def test_each_model_has_a_valid_space_or_nothing_to_tune(name):
    has_settings = set(models.MODELS[name].Settings.model_fields) != {"name"}
    assert models.default_space(name) is not None
    assert bool(Search().space_for({"model.name": name}, ())) == has_settings


def test_training_the_recipe_gives_the_best_trials_score(data, tmp_path):
    fixed = QUICK | {"train.epochs": 30, "train.patience": 1, "model.dropout": "0.25"}
    summary = tune(data, tmp_path / "recipe.yaml", model="iova", settings=fixed, trials=3)
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_text())["model"]["dropout"] == 0.25
    for name, how in {
        "best": {"config": tmp_path / "recipe.yaml"},
        "default": {"model": "iova", "settings": fixed},
    }.items():
        run = dist_iova.train(data, tmp_path / name, quiet=True, **how)
        assert run.metrics()[run.best_epoch - 1]["validation/ndcg@10"] == pytest.approx(summary[name])
    assert summary["best"] >= summary["default"]
    assert json.loads(json.dumps(summary))["trials"] == {"complete": 3, "pruned": 0, "failed": 0}


def test_the_default_models_penalty_is_searched_and_its_trials_are_what_train_does(data, tmp_path):
    summary = tune(data, tmp_path / "recipe.yaml", settings=QUICK, trials=2, space={RATE: [0.03]})
    run = dist_iova.train(data, tmp_path / "run", config=tmp_path / "recipe.yaml", quiet=True)
    assert (run.config.model.name, 10 <= run.config.model.penalty <= 1000) == ("iova-plus", True)
    assert run.metrics()[run.best_epoch - 1]["validation/ndcg@10"] == pytest.approx(summary["best"])


def test_the_test_split_decides_nothing_and_the_seed_does(tmp_path):
    stores = [
        dist_iova.prepare(LOG, tmp_path / str(seed), test=planted_tastes(120, 60, 900, tastes=5, seed=seed))
        for seed in (1, 2)
    ]
    first, second = (trials_of(store, {"model.name": "ease"}, trials=3) for store in stores)
    assert stores[0].hash != stores[1].hash
    assert first == second != trials_of(stores[0], {"model.name": "ease"}, trials=3, seed=1)


def test_a_search_that_was_stopped_or_killed_in_a_trial_goes_on_as_the_unbroken_one(data, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    ease = {"model.name": "ease"}
    for count in (4, 7):  # the first trial is killed, and then the fifth
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "fit_in_memory", killed)
            trials_of(data, ease, tmp_path, trials=count)
        trials_of(data, ease, tmp_path, trials=count)
    whole = trials_of(data, ease, trials=9)
    assert trials_of(data, ease, tmp_path, trials=9) == whole
    assert len({str(settings) for settings, *_ in whole}) == 9


def test_hopeless_trials_are_pruned_and_diverged_ones_passed_over(data, tmp_path):
    start = QUICK | {"model.name": "iova", "model.beta": 0.1, "model.dropout": 0.1, "train.epochs": 8}
    for count, rate in enumerate((0.03, 1e30, 0.03, 1e-9), 2):
        trials = trials_of(data, start, tmp_path, trials=count, space={RATE: [rate]})
    assert [state for _, state, _ in trials] == ["complete", "complete", "failed", "complete", "pruned"]
    assert [len(scores) for *_, scores in trials] == [8, 8, 0, 8, 4]


def test_a_spent_clock_leaves_the_whole_first_trial(data):
    assert [(settings, state, len(scores)) for settings, state, scores in trials_of(data, minutes=1e-9)] == [
        ({}, "complete", 4)
    ]


def test_a_search_in_which_nothing_fits_ends_with_the_cause(data, tmp_path):
    with pytest.raises(dist_iova.DistIovaError, match=r"No trial of iova finished\. Training needs"):
        tune(data, tmp_path / "recipe.yaml", model="iova", settings={"model.latent": 10**9}, minutes=60)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials is 0"),
        ({"space": {"model.bta": [1]}}, "Did you mean model.beta"),
        ({"space": {"model.dropout": {"low": 0, "high": 2}}}, "model.dropout is 2"),
        ({"space": {"model.beta": {"low": 1, "high": 0.5}}}, "low must be below high"),
        ({"space": {"train.metric": ["recall@100"]}}, "all trials must share"),
    ],
)
def test_bad_searches_are_refused(options, message, data, tmp_path):
    with pytest.raises(dist_iova.InputError, match=message):
        tune(data, tmp_path / "recipe.yaml", model="iova", **options)


def test_no_recipe_is_overwritten_and_validation_is_needed(data, tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    with pytest.raises(dist_iova.InputError, match="already exists"):
        tune(data, tmp_path / "mine.yaml", model="pop")
    with (
        reserve_output(tmp_path / "busy.yaml", folder=False),
        pytest.raises(dist_iova.InputError, match="another process"),
    ):
        tune(data, tmp_path / "busy.yaml", model="pop")
    with pytest.raises(dist_iova.InputError, match="no validation events"):
        tune(dist_iova.prepare(LOG, tmp_path / "all", split="none"), tmp_path / "recipe.yaml", model="pop")
