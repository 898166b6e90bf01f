"""Real Ray and torchrun, through the command line."""

import json
import sys

import pytest
import torch

import dist_iova
from dist_iova.runs.folder import RunFolder
from helpers import ROOT, SMALL, as_words, distance, isolated, loopback_only, weights_of

in_namespaces = pytest.mark.skipif(not loopback_only(), reason="needs network and process namespaces")

_WATCH_SOCKETS_THEN_FAIL = """
import sys, dist_iova
from pathlib import Path
from dist_iova.cluster import launch
from dist_iova.parallel.link import Link

def listening(group, link):
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    link.report([fields[1].partition(":")[0] for fields in map(str.split, tables.splitlines()) if fields[3] == "0A"])
    group.all_gather_object(0)
    if group.rank == 1:
        raise KeyError("a bug on one worker")
    group.all_gather_object(0)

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
_FAKE_HEAD = "f" * 51 + "00000"
# The provider is named by its class, because Ray's wheel lacks the defaults that its short name loads.
_FAKE_CLUSTER = f"""
cluster_name: fake
provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  head_node_id: {_FAKE_HEAD}
  disable_node_updaters: true
max_workers: 1
head_node_type: ray.head.default
available_node_types:
  ray.head.default: {{resources: {{CPU: 0}}, max_workers: 0, node_config: {{}}}}
  gpu: {{resources: {{CPU: 1, GPU: 1, object_store_memory: 104857600}}, max_workers: 1, node_config: {{}}}}
auth: {{}}
file_mounts: {{}}
cluster_synced_files: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
"""
_ON_AN_AUTOSCALING_CLUSTER = f"""
    set -e; mount -t tmpfs none /mnt; export RAY_TMPDIR=/mnt
    RAY_FAKE_CLUSTER=1 AUTOSCALER_UPDATE_INTERVAL_S=1 RAY_enable_autoscaler_v2=1 RAY_NODE_TYPE_NAME=ray.head.default \\
        RAY_CLOUD_INSTANCE_ID={_FAKE_HEAD} RAY_OVERRIDE_NODE_ID_FOR_TESTING={_FAKE_HEAD} \\
        ray start --head --num-cpus 0 --object-store-memory 104857600 --autoscaling-config cluster.yaml >&2
    RAY_ADDRESS=http://127.0.0.1:8265 "$@"
    ray list actors >actors
    RAY_ADDRESS=127.0.0.1:6379 dist-iova doctor --workers 2 train.device=cpu 2>refusal || test $? = 2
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
    env = {"HOME": str(home), "RAY_ADDRESS": "http://127.0.0.1:9"}  # as it is left after submitting a job
    done = isolated("sh", "-c", _STOP_AT_THE_SECOND_EPOCH, "-", *command, cwd=tmp_path, env=env)
    assert done.stderr.count("RAY_ADDRESS names a dashboard") == 1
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


@in_namespaces
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA does not start")
def test_a_job_with_no_options_gets_a_node_from_the_autoscaler_and_trains_there(store, run, tmp_path):
    """Ray's fake provider starts the node, whose GPU is only declared: as with an old driver, CUDA does not start."""
    (tmp_path / "cluster.yaml").write_text(_FAKE_CLUSTER)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata services
    env = {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": "0" * 64}
    settings = as_words(SMALL | {"train.device": "auto"})
    submit = ROOT / "launch" / "submit.sh", "train", store.path, "--out", tmp_path / "run", *settings
    log = isolated("sh", "-c", _ON_AN_AUTOSCALING_CLUSTER, "-", *submit, env=env, cwd=tmp_path).stdout
    assert log.index("autoscaler for 1 × cuda") < log.index("so this job runs on the CPU") < log.index("Training iova")
    assert distance(weights_of(tmp_path / "run"), weights_of(run)) < 1e-4
    assert "RayTrainWorker" in (tmp_path / "actors").read_text()
    refusal = (tmp_path / "refusal").read_text()
    assert "The autoscaler cannot add them" in refusal
    assert "has CPUs for 1" in refusal
