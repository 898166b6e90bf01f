import json
import sys

import pytest
import yaml

from dist_iova.study.api import compare
from helpers import isolated


def test_two_ray_workers_give_one_processs_results(store, tmp_path):
    models = [
        {"label": "EASE", "model": "ease", "settings": {"model.penalty": 50}},
        {"label": "Huge", "model": "wmf", "settings": {"model.factors": 10**9}},
        {"label": "Pop", "model": "pop"},
    ]
    study = tmp_path / "study.yaml"
    plan = {"seeds": [0], "settings": {"train.device": "cpu"}, "data": {"d": {"store": str(store.path)}}}
    study.write_text(yaml.safe_dump(plan | {"models": models}))
    command = "compare", study, "--out", tmp_path / "spread", "--workers", 2, "--json"
    done = isolated(sys.executable, "-m", "dist_iova", *command, check=False)
    assert done.returncode == 1, done.stderr
    assert ": training" not in done.stderr  # as this process would have said, had it done the work
    spread, alone = json.loads(done.stdout), compare(study, tmp_path / "alone")
    assert [(run["label"], "Training needs" in run["problem"]) for run in spread["missing"]] == [("Huge", True)]
    assert len(spread["scores"]) == 2
    for found, wanted in zip(spread["scores"], alone["scores"], strict=True):
        assert found["ndcg@10"] == pytest.approx(wanted["ndcg@10"])
