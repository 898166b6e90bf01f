"""Where workers go and when a job gives up on them, without starting Ray."""

import itertools
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from dist_iova import DistIovaError, InputError
from dist_iova.cluster import connect, driver, launch, workers
from dist_iova.cluster.ray_train import is_lost_peer
from dist_iova.cluster.workers import Placement, Workers, in_this_process, place
from dist_iova.parallel.link import Link


def test_workers_get_as_many_cpus_as_fit_on_the_nodes():
    three, elastic = Workers(3, 3), Workers(2, 20)
    assert place([{"CPU": 6}, {"CPU": 3}], three, "auto") == Placement(three, "cpu", 3)
    assert place([{"CPU": 6}, {"CPU": 3}], elastic, "auto") == Placement(elastic, "cpu", 1)


@pytest.mark.parametrize("wanted", [Workers(1, 1), Workers(2, 20)])
def test_a_gpu_worker_leaves_the_other_gpus_their_share_of_cpus(wanted):
    assert place([{"CPU": 2}, {"CPU": 16, "GPU": 4}], wanted, "auto") == Placement(wanted, "cuda", 4)


@pytest.mark.parametrize(
    ("nodes", "message"), [([{"CPU": 2}], "has CPUs for 2"), ([{"CPU": 8, "GPU": 2}], "need 3 GPU.*but 2")]
)
def test_too_small_a_cluster_is_refused(nodes, message):
    with pytest.raises(InputError, match=message):
        place(nodes, Workers(3, 8), "auto")


def test_one_worker_leaves_the_process_only_in_a_ray_job_that_reserved_nothing(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    assert in_this_process(Workers(1, 1))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert in_this_process(Workers(1, 1))
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    assert not in_this_process(Workers(1, 1))


def test_an_address_that_ray_cannot_read_is_bad_input(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "no-port")
    with pytest.raises(InputError, match="RAY_ADDRESS is 'no-port'"):
        launch.run(lambda group, link: None, 2, "cpu")


@pytest.mark.parametrize(
    ("reports", "stop_signal", "message"),
    [(1, 0, "did not add nodes for 2 × cuda in 1200 s"), (1, 15, "Stopped"), (0, 0, "need 2 GPU")],
    ids=["slow", "stopped", "no autoscaler"],
)
def test_the_wait_for_nodes_ends_and_withdraws_its_request(reports, stop_signal, message, monkeypatch):
    state = SimpleNamespace(last_seen_cluster_resource_state_version=reports, infeasible_gang_resource_requests=[])
    monkeypatch.setattr(connect, "time", SimpleNamespace(monotonic=itertools.count().__next__, sleep=lambda _: None))
    monkeypatch.setattr(connect, "_autoscaler_state", lambda: state)
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 4}}])
    monkeypatch.setattr("ray.autoscaler.v2.utils.is_autoscaler_v2", lambda fetch_from_server: True)
    monkeypatch.setattr("ray.util.placement_group", request := Mock())
    monkeypatch.setattr("ray.util.remove_placement_group", withdraw := Mock())
    with pytest.raises(DistIovaError, match=message):
        launch.run(lambda group, _: None, "2:8", "cuda", Link(stop_signal=lambda: stop_signal))
    request.assert_called_once_with(2 * [{"CPU": 1, "GPU": 1}])
    withdraw.assert_called_once_with(request.return_value)


def test_too_old_a_driver_means_the_cpu_unless_cuda_was_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old.", stacklevel=1))
    monkeypatch.setattr(workers, "cuda_problem", workers.cuda_problem.__wrapped__)
    assert launch.local_device("auto").type == "cpu"
    assert launch.on_this_machine(4, "auto") == (4, "cpu")
    assert caplog.messages == ["The GPUs cannot be used, so this job runs on the CPU: The driver is too old."]
    with pytest.raises(InputError, match="driver is too old"):
        launch.local_device("cuda")


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), True),
        (RuntimeError("NCCL Async Error: remote process exited or there was a network error"), True),
        (RuntimeError("NCCL communicator was aborted after a previous error"), True),
        (RuntimeError("Operation timed out after 600000 ms"), True),
        (dist.DistBackendError("aborted"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (torch.OutOfMemoryError("CUDA out of memory, with NCCL's buffers"), False),
    ],
)
def test_a_lost_peer_is_retried_and_a_bug_is_not(error, retried):
    assert is_lost_peer(error) == retried


def test_a_stopping_job_may_wait_for_an_upload_but_not_for_lost_or_stuck_workers(monkeypatch):
    def after(seconds, heartbeats, stop_signal):
        now = 0
        monkeypatch.setattr(driver, "time", SimpleNamespace(monotonic=lambda: now))
        watchdog = driver.Watchdog(1200)
        watchdog.note({True})
        now = seconds
        watchdog.note(heartbeats)
        watchdog.check(stop_signal)

    after(200, {False}, 15)
    after(200, set(), 0)
    after(1300, {False, True}, 0)
    with pytest.raises(DistIovaError, match="no worker was running"):
        after(200, set(), 15)
    with pytest.raises(DistIovaError, match="they are stuck"):
        after(1300, {False}, 15)
