"""Real Ray and torchrun, through the command line."""

import json
import sys

import pytest

import dist_iova
from dist_iova.cluster.ray_train import Placement, place
from helpers import ROOT, SMALL, as_words, distance, isolated, loopback_only, weights_of

_WATCH_SOCKETS = """
import sys, dist_iova
from pathlib import Path
from dist_iova.cluster import launch

def listening(group, report):
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    report([fields[1].partition(":")[0] for fields in map(str.split, tables.splitlines()) if fields[3] == "0A"])
    group.sum(__import__("torch").ones(1))
    raise dist_iova.InputError("from a worker")

try:
    launch.run(listening, 3, "cpu", lambda addresses: print(*addresses))
except dist_iova.InputError as error:
    print(error, file=sys.stderr)
"""


def test_two_ray_workers_train_and_evaluate_as_one_does(store, run, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    command = "dist-iova", "train", store.path, "--out", "run", "--workers", 2, *as_words(SMALL)
    done = isolated(*command, cwd=tmp_path, env={"HOME": str(home)})
    assert "on 2 × cpu" in done.stderr
    assert "epoch 3" in done.stderr
    assert distance(weights_of(tmp_path / "run"), weights_of(run)) < 1e-4
    assert not list(home.glob("*ray*"))
    done = isolated("dist-iova", "evaluate", run.path, "--workers", 2, "--json", "--device", "cpu")
    assert json.loads(done.stdout) == pytest.approx(dist_iova.evaluate(run, device="cpu"), abs=1e-12)


@pytest.mark.skipif(not loopback_only(), reason="needs a network namespace, to see only its own sockets")
def test_a_private_cluster_listens_on_loopback_and_passes_on_a_workers_message():
    done = isolated(sys.executable, "-c", _WATCH_SOCKETS)
    assert set(done.stdout.split()) <= {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}
    assert len(done.stdout.split()) > 5
    assert done.stderr.splitlines()[-1] == "from a worker"


@pytest.mark.skipif(not loopback_only(), reason="needs a process namespace, which ends the cluster with the test")
def test_a_submitted_job_trains_on_the_cluster_that_it_is_in(store, run, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata services
    script = """
        set -e
        mount -t tmpfs none /mnt
        ray start --head --num-cpus 2 --object-store-memory 104857600
        RAY_ADDRESS=http://127.0.0.1:8265 "$@"
    """
    command = ROOT / "launch" / "submit.sh", "train", store.path, "--out", tmp_path / "run", "--workers", 2
    env = {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": "0" * 64, "RAY_TMPDIR": "/mnt", "GLOO_SOCKET_IFNAME": "lo"}
    done = isolated("sh", "-c", script, "-", *command, *as_words(SMALL), env=env)
    assert "on 2 × cpu" in done.stdout
    assert distance(weights_of(tmp_path / "run"), weights_of(run)) < 1e-4


def test_torchrun_runs_the_same_entry_point(store, run, tmp_path):
    torchrun = "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "-m", "dist_iova"
    done = isolated(*torchrun, "train", store.path, "--out", tmp_path / "run", *as_words(SMALL))
    assert done.stdout.count("holds epoch") == 1
    assert distance(weights_of(tmp_path / "run"), weights_of(run)) < 1e-4


def test_workers_get_as_many_cpus_as_fit_on_the_nodes():
    assert place([{"CPU": 6}, {"CPU": 3}], 3, "auto") == Placement("cpu", 3)
    assert place([{"CPU": 2}, {"CPU": 16, "GPU": 4}], 4, "auto").device == "cuda"


@pytest.mark.parametrize(
    ("nodes", "message"), [([{"CPU": 2}], "has CPUs for 2"), ([{"CPU": 8, "GPU": 2}], "need 3 GPU.*but 2")]
)
def test_too_small_a_cluster_is_refused(nodes, message):
    with pytest.raises(dist_iova.InputError, match=message):
        place(nodes, 3, "auto")
