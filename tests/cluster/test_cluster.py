"""Real Ray and torchrun, through the command line."""

import json
import sys

import pytest

import dist_iova
from dist_iova.cluster.workers import Placement, Workers, place
from dist_iova.runs.folder import RunFolder
from helpers import ROOT, SMALL, as_words, distance, isolated, loopback_only, weights_of

in_namespaces = pytest.mark.skipif(not loopback_only(), reason="needs network and process namespaces")

_WATCH_SOCKETS_THEN_FAIL = """
import sys, dist_iova
from pathlib import Path
from dist_iova.cluster import launch
from dist_iova.training.events import Link

def listening(group, link):
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    link.report([fields[1].partition(":")[0] for fields in map(str.split, tables.splitlines()) if fields[3] == "0A"])
    group.everyones(0)
    if group.rank == 1:
        raise KeyError("a bug on one worker")
    group.everyones(0)

try:
    launch.run(listening, 2, "cpu", Link(lambda addresses: print(*addresses)))
except dist_iova.DistIovaError as error:
    print(error, file=sys.stderr)
# Packets that had no route, which is all that would have left this namespace.
names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
print(dict(zip(names, values))["OutNoRoutes"])
"""

_STOP_AT_THE_SECOND_EPOCH = """
    "$@" & job=$!
    until [ "$(cat run/metrics.jsonl 2>/dev/null | wc -l)" -ge 2 ]; do kill -0 $job || exit 1; sleep 0.05; done
    kill -TERM $job; wait $job; echo "exit $?"
"""
ENDLESS = SMALL | {"train.epochs": 10**6, "train.patience": 10**6}


def assert_saved_where_it_stopped(out):
    epochs = len(RunFolder.open(out).metrics())
    assert epochs >= 2
    assert max(out.glob("checkpoints/*")).name.startswith(f"epoch-{epochs:07}")


def test_sigterm_to_the_driver_makes_ray_workers_save(store, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    command = "dist-iova", "train", store.path, "--out", "run", "--workers", 2, *as_words(ENDLESS)
    done = isolated("sh", "-c", _STOP_AT_THE_SECOND_EPOCH, "-", *command, cwd=tmp_path, env={"HOME": str(home)})
    assert done.stdout == "exit 143\n"
    assert "on 2 × cpu" in done.stderr
    assert "items layout" in done.stderr
    assert done.stderr.endswith("Give --resume to go on.\n")
    assert_saved_where_it_stopped(tmp_path / "run")
    assert not list(home.glob("*ray*"))


@in_namespaces
def test_a_private_cluster_keeps_to_loopback_and_does_not_retry_a_bug():
    done = isolated(sys.executable, "-c", _WATCH_SOCKETS_THEN_FAIL)
    addresses, unroutable = map(str.split, done.stdout.splitlines())
    assert set(addresses) <= {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}
    assert len(addresses) > 5
    assert unroutable == ["0"]
    assert "Worker 1, on " in done.stderr
    assert done.stderr.splitlines()[-1] == "KeyError: 'a bug on one worker'"


def test_killed_workers_and_drivers_change_nothing(tmp_path):
    assert isolated(sys.executable, ROOT / "tests" / "kills.py", tmp_path, "--runs", 2).stdout.count("apart") == 2


@in_namespaces
def test_a_job_submitted_to_two_nodes_survives_the_loss_of_one(store, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata services
    settings, tests = SMALL | {"train.epochs": 12}, ROOT / "tests"
    env = {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": "0" * 64, "RAY_health_check_period_ms": "500"}
    scenario = sys.executable, tests / "on_two_nodes.py", store.path, tmp_path, *as_words(settings)
    messages = json.loads(isolated(tests / "two_nodes.sh", *scenario, env=env).stdout)

    text, status, left_behind = messages["unshared"]
    assert (status, left_behind, "cannot see what this process sees in /mnt/run" in text) == (2, False, True), text
    text, status = messages["submitted"]
    assert status == 0, text
    assert text.index("on 2 × cpu") < text.index("on 1 × cpu") < text.index("Resuming")
    alone = dist_iova.train(store, tmp_path / "alone", settings=settings, quiet=True)
    assert distance(weights_of(tmp_path / "run"), weights_of(alone)) < 1e-4


def test_torchrun_runs_the_same_entry_points(store, run, tmp_path):
    torchrun = "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "-m", "dist_iova"
    first = dist_iova.train(store, tmp_path / "run", settings=SMALL | {"train.epochs": 1}, quiet=True)
    done = isolated(*torchrun, "train", store.path, "--out", first.path, "--resume", *as_words(SMALL))
    assert done.stdout.count("holds epoch") == 1
    assert distance(weights_of(tmp_path / "run"), weights_of(run)) < 1e-4
    done = isolated(*torchrun, "evaluate", run.path, "--json", "--device", "cpu", "--layout", "items")
    assert json.loads(done.stdout) == pytest.approx(dist_iova.evaluate(run, device="cpu"), abs=1e-12)
    done = isolated(*torchrun, "doctor", store.path, "--out", tmp_path / "new", "--json", *as_words(SMALL))
    report = json.loads(done.stdout)
    assert [worker["writes_out"] for worker in report["workers"].values()] == [True, True]
    assert (report["layout"], report["problems"], report["all_reduce"]["gb_per_s"] > 0) == ("items", [], True)


def test_workers_get_as_many_cpus_as_fit_on_the_nodes():
    three, elastic = Workers(3, 3), Workers(2, 20)
    assert place([{"CPU": 6}, {"CPU": 3}], three, "auto") == Placement(three, "cpu", 3)
    assert place([{"CPU": 6}, {"CPU": 3}], elastic, "auto") == Placement(elastic, "cpu", 1)
    assert place([{"CPU": 2}, {"CPU": 16, "GPU": 4}], elastic, "auto").device == "cuda"


@pytest.mark.parametrize(
    ("nodes", "message"), [([{"CPU": 2}], "has CPUs for 2"), ([{"CPU": 8, "GPU": 2}], "need 3 GPU.*but 2")]
)
def test_too_small_a_cluster_is_refused(nodes, message):
    with pytest.raises(dist_iova.InputError, match=message):
        place(nodes, Workers(3, 8), "auto")
