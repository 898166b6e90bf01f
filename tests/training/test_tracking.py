import json
import sys
from unittest.mock import MagicMock

import pytest

import dist_iova
from dist_iova.config import TrackingSettings
from dist_iova.runs.folder import RunFolder
from dist_iova.tools import dashboard
from dist_iova.training.events import EpochEnded, Started
from dist_iova.training.monitoring.tracking import WandbMirror
from helpers import SMALL, as_words, distance, isolated, weights_of


def read_back(out):
    """The ids and the logged rows of a run's offline segments."""
    ids, rows = [], []
    for segment in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        ids.append(segment.stem.removeprefix("run-"))
        records = map(json.loads, isolated("wandb", "leet", "inspect", "--json", segment).stdout.splitlines())
        rows += [record["history"]["item"] for record in records if "history" in record]
    return ids, [{key: row[key] for key in row if not key.startswith("_")} for row in rows]


@pytest.fixture(scope="module")
def tracked(store, tmp_path_factory):
    """Two epochs that ask for the online mode with no key, then a third, resumed offline."""
    home = tmp_path_factory.mktemp("home")
    command = "dist-iova", "train", store.path, "--out", home / "run", "--resume", *as_words(SMALL)
    attempts = [("train.epochs=2", "tracking.wandb=online"), ("tracking.wandb=offline",)]
    return home / "run", [isolated(*command, *words, env={"HOME": str(home)}).stderr for words in attempts]


def test_wandb_gets_every_epoch_under_one_id_and_never_asks_for_a_key(tracked):
    run, messages = RunFolder.open(tracked[0]), tracked[1]
    assert ["No W&B key" in text for text in messages] == [True, False]
    assert read_back(run.path) == ([run.id] * 2, run.metrics())
    assert len(run.metrics()) == 3


_AFTER_A_FAILED_START = """
import http.server, os, pathlib, sys, threading
from dist_iova.config import TrackingSettings
from dist_iova.runs.folder import RunFolder
from dist_iova.training.events import EpochEnded, Started
from dist_iova.training.monitoring import tracking

server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)  # answers 501 to everything
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
run, tracking.PATIENCE_SECONDS = RunFolder.open(sys.argv[1]), 3
with tracking.WandbMirror(TrackingSettings(wandb="online"), pathlib.Path(sys.argv[2])) as mirror:
    mirror(Started("id", run.config, run.execution, 9, 0, 0, 0, run.lineage))
    for epoch, ndcg, rmse in ((1, 0.125, 1.5), (2, 0.5, 0.75), (3, 0.25, 1.25)):
        record = {"epoch": epoch, "loss": 1 / epoch, "validation/ndcg@10": ndcg, "validation/rmse": rmse}
        mirror(EpochEnded(record, min(epoch, 2)))
"""


def test_a_run_whose_server_fails_is_kept_offline_and_its_summary_has_the_best_scores(run, tmp_path):
    env = {"HOME": str(tmp_path), "WANDB_API_KEY": "0" * 40}
    done = isolated(sys.executable, "-c", _AFTER_A_FAILED_START, run.path, tmp_path, env=env)
    assert "kept offline" in done.stderr
    assert [row["epoch"] for row in read_back(tmp_path)[1]] == [1, 2, 3]
    (segment,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    summary = json.loads(isolated("wandb", "leet", "inspect", "--summary", "--json", segment).stdout)["summary"]
    assert (summary["validation/ndcg@10"], summary["validation/rmse"]) == ({"max": 0.5}, {"min": 0.75})
    assert (summary["best_epoch"], summary["loss"]) == (2, 1 / 3)


def test_every_key_of_the_dashboard_is_logged(tracked):
    sections = dashboard.workspace("team", "project")._to_model().spec.section.panel_bank_config.sections
    plots = [panel.config for section in sections for panel in section.panels]
    keys = {key for plot in plots for key in (plot.x_axis, *plot.metrics)}
    assert len(keys) > 25
    assert all(keys <= row.keys() for row in read_back(tracked[0])[1])


def test_the_dashboard_command_wants_a_key_and_does_not_ask(tmp_path):
    done = isolated("dist-iova", "dashboard", "--entity", "team", env={"HOME": str(tmp_path)}, check=False)
    assert (done.returncode, "No W&B key" in done.stderr) == (2, True)


def test_restarted_workers_add_to_the_same_run_and_repeat_no_epoch(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    with WandbMirror(TrackingSettings(wandb="offline"), tmp_path) as mirror:
        for epochs in ((1, 2, 3), (2, 3, 4)):
            mirror(Started("id", run.config, run.execution, 9, epochs[0] - 1, 0, 0, run.lineage))
            for epoch in epochs:
                mirror(EpochEnded({"epoch": epoch}, epoch))
    assert wandb.init.call_count == 1
    assert [call.args[0]["epoch"] for call in wandb.init.return_value.log.call_args_list] == [1, 2, 3, 4]


@pytest.mark.parametrize("broken", ["init", "log", "finish"])
def test_a_wandb_failure_never_ends_a_run(store, run, broken, tmp_path, monkeypatch, caplog):
    wandb = MagicMock()
    getattr(wandb if broken == "init" else wandb.init.return_value, broken).side_effect = RuntimeError("server down")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    tracked = dist_iova.train(store, tmp_path / "run", settings=SMALL | {"tracking.wandb": "online"}, quiet=True)
    assert tracked.finished
    assert distance(weights_of(tracked), weights_of(run)) == 0
    assert caplog.text.count("server down") == 1 + (broken == "init")  # online, and then offline
